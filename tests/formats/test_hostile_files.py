"""Files that are made to do harm, from loading to running."""

import math

import numpy as np
import pytest
from formats.amplifiers import AMPLIFIERS, amplifier
from formats.damage import open_container
from formats.sample_methods import F32, chain, constant, step_method, to_bytes
from fuzz_files import damaged_file, random_call, try_each

import delegate
from delegate.compiler.ir import host
from delegate.schema.dtypes import DType
from delegate.schema.graph import Block, Input, Method, Node, NumberInfo, Ref, TensorInfo


@pytest.mark.filterwarnings("ignore:.*alias_buffer_mutations")
@pytest.mark.parametrize("attempt, count", [(damaged_file, 80), (random_call, 800)])
def test_a_seeded_run_of_the_fuzzer_finds_nothing(attempt, count, tmp_path):
    outcomes = try_each(attempt, range(count), tmp_path)
    assert not outcomes["findings"] and min(outcomes["passed"], outcomes["refused"]) > count / 10


@pytest.mark.parametrize("name", AMPLIFIERS)
def test_a_small_file_that_asks_for_too_much_is_refused_before_any_allocation(name, device):
    content, inputs, message = amplifier(name)
    created = device.gpu.objects_created
    with pytest.raises(delegate.DelegateError, match=message):
        delegate.run(content, inputs)
    assert name == "endless loop" or device.gpu.objects_created == created


@pytest.mark.parametrize("alpha", [math.nan, math.inf])
def test_an_argument_that_python_cannot_convert_is_a_format_error(alpha):
    method = chain(("aten.addmm.default", Ref(0), Ref(0), 1, alpha), dtype=DType.INT32)
    method.values = [TensorInfo(DType.INT32, (2, 2))] * 2
    with pytest.raises(delegate.FormatError, match=r"aten\.addmm"):
        delegate.load(to_bytes(method))


def test_nested_loops_share_the_limit_on_iterations(monkeypatch):
    def count_to_ten(first, inner):
        start, more, following, result = (Ref(first + n) for n in range(4))
        test = Block((start,), (Node("lt", (start, 10), (more,)),), (more,))
        body = Block((start,), (*inner, Node("add", (start, 1), (following,))), (following,))
        return Node("while_loop", (test, body, (0,), ()), (result,))

    values = [NumberInfo(), NumberInfo("bool"), NumberInfo(), NumberInfo()] * 2
    nodes = [count_to_ten(0, [count_to_ten(4, [])])]
    program = delegate.load(to_bytes(Method("forward", values, nodes, [], [Ref(3)])))
    monkeypatch.setattr(host, "MOST_LOOP_ITERATIONS", 110)
    assert program() == program() == 10
    monkeypatch.setattr(host, "MOST_LOOP_ITERATIONS", 109)
    with pytest.raises(delegate.InputError, match="within 109 iterations"):
        program()


@pytest.mark.parametrize(
    "name", ["aten.from_file.default", "aten.save.default", "aten.add_.Tensor", "os.system.default"]
)
def test_an_impure_op_is_refused(name):
    method = chain((name,))
    method.nodes = [Node(name, ("some file",), (Ref(1),), kernel_call=True)]
    with pytest.raises(delegate.UnsupportedError, match=name):
        delegate.load(to_bytes(method))


def test_no_text_of_a_file_reaches_a_shader():
    text = "*/ {{ 7 * 7 }} {0.real} intruder"
    table = constant(np.ones((3, 2), np.float32))
    values = [TensorInfo(DType.INT64, (1,)), table, TensorInfo(F32, (1, 2))]
    node = Node("aten.embedding.default", (Ref(1), Ref(0), -1, False, False), (Ref(2),))
    program = delegate.load(to_bytes(Method(text, values, [node], [Input(text, Ref(0))], [Ref(2)])))
    with pytest.raises(delegate.InputError) as refusal:
        delegate.run(program, [[3]], text)
    assert text in str(refusal.value)
    shaders = [
        linked.shader.code for linked in program._executor(text).workspace.linker._linked.values()
    ]
    assert shaders and "intruder" not in "".join(shaders)


def test_the_weights_are_verified_on_request():
    content = bytearray(to_bytes(step_method()))
    container = open_container(bytes(content))
    content[container.segment_base + container.program.segments[-1].offset] ^= 1
    for source in (content, delegate.load(content)):
        with pytest.raises(delegate.FormatError, match="checksum"):
            delegate.load(source, verify_weights=True)
