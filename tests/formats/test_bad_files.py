import io
import pickle
import random
import struct
import zipfile

import pytest
from formats.damage import (
    EXECUTORCH_FILES,
    edited,
    executorch_file,
    first_graph,
    mutated,
    open_container,
)
from formats.sample_methods import F32, chain, exotic_method, from_bytes, step_method, to_bytes

from delegate.loading import read_program
from delegate.schema.binary.container import pack_graph
from delegate.schema.binary.flat import PTE, VK
from delegate.schema.errors import DelegateError, FormatError, MissingData, UnsupportedError
from delegate.schema.graph import Block, Node, Ref
from delegate.schema.limits import MAX_NODES

OURS = to_bytes(step_method())


def zip_archive():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("model/data.pkl", "")
    return content.getvalue()


MISTAKES = {
    "empty": b"",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:0a\nsize 12\n",
    "HTML": b"\n<!DOCTYPE html><title>404</title>",
    r"\.pt or \.pt2": zip_archive(),
    "pickle": pickle.dumps({}, protocol=2),
    "ONNX": b"\x08\x08\x12\x07pytorch\x1a\x032.1",
    "safetensors": struct.pack("<Q", 2) + b"{}",
    "GGUF": b"GGUF\x03\0\0\0",
    r"\.ptd": (EXECUTORCH_FILES / "weights_in_a_data_file.ptd").read_bytes(),
    "ET13.*upgrade": OURS[:4] + b"ET13" + OURS[8:],
    r"not a \.pte": b"hello, world",
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_file_passed_by_mistake_is_named(message):
    with pytest.raises(FormatError, match=message):
        from_bytes(MISTAKES[message])


@pytest.mark.parametrize("content", [OURS, executorch_file("convolutions")], ids=["ours", "theirs"])
def test_a_truncated_file_is_refused(content):
    for size in [*range(64), *range(64, len(content), 97), len(content) - 1]:
        with pytest.raises(FormatError):
            from_bytes(content[:size])


def test_any_changed_byte_of_the_graph_or_of_a_weight_is_noticed():
    container = open_container(OURS)
    base, segments = container.segment_base, container.program.segments
    checksum = segments[container.named["delegate.checksum"]]
    weights = [base + s.offset + s.size - 1 for s in segments if s.offset > checksum.offset]
    assert len(weights) == 2
    for at in [*range(0, base + checksum.offset + 32, 7), *weights]:
        damaged = OURS[:at] + bytes([OURS[at] ^ 0x10]) + OURS[at + 1 :]
        with pytest.raises(FormatError):
            from_bytes(damaged, verify_weights=at in weights)
    assert from_bytes(damaged)  # weights are checked only on request


def test_a_newer_version_is_refused_but_new_keys_are_not():
    with pytest.raises(FormatError, match=r"format version 2.*upgrade"):
        from_bytes(edited(OURS, entries=lambda record: record.update(version=2)))
    assert from_bytes(edited(OURS, entries=lambda record: record["methods"][0].update(more=1)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"guards": [["exec", "rows"]]}, "applies 'exec'"),
        ({"guards": [["lt", "rows"]]}, "to 1 operands"),
        ({"guards": ["columns"]}, "unknown symbol"),
        ({"symbols": {"rows": {"low": 3, "high": 2, "example": 2}}}, "is empty"),
        ({"inputs": ["x"]}, "numbers of inputs"),
        ({"precision": "fp8"}, "precision"),
        ({"mutated_inputs": 4}, "mutated inputs"),
        ({"output_tree": {"kind": "leaf"}}, "nesting of the outputs"),
        ({"output_tree": {"kind": "dict", "keys": ["a"]}}, "keys and children"),
        ({"arguments": ["mode", "x"]}, "names of the arguments"),
        ({"arguments": ["mode", "mode"]}, "names of the arguments"),
        ({"states": [{"name": "s", "value": 99, "update": 0}]}, "no value 99"),
        ({"values": {"0": {"sizes": ["rows"]}}}, "1 sizes for the shape"),
        ({"values": {"0": {"block": 0}}}, "used twice"),
        ({"graphs": 3}, "should be of type list"),
    ],
)
def test_an_inconsistent_record_is_refused(change, message):
    with pytest.raises(FormatError, match=message):
        from_bytes(edited(OURS, entries=lambda record: record["methods"][0].update(change)))


@pytest.mark.parametrize("message", ["empty", "Git LFS", "HTML"])
def test_a_data_file_that_never_arrived_is_named(tmp_path, message):
    (tmp_path / "a.pte").write_bytes(executorch_file("weights_in_a_data_file"))
    (tmp_path / "a.ptd").write_bytes(MISTAKES[message])
    for data in (None, tmp_path / "a.ptd"):
        with pytest.raises(FormatError, match=f"is (an? )?{message}"):
            read_program(tmp_path / "a.pte", data)


def test_data_files_that_disagree_are_refused(tmp_path):
    own, path = (EXECUTORCH_FILES / "weights_in_a_data_file.ptd").read_bytes(), tmp_path / "a.pte"
    path.write_bytes(executorch_file("weights_in_a_data_file"))
    for name in ("a.ptd", "b.ptd"):
        (tmp_path / name).write_bytes(own)
    assert read_program(path).methods == ["forward"]
    (tmp_path / "b.ptd").write_bytes(own[:-1] + bytes([own[-1] ^ 1]))
    with pytest.raises(FormatError, match=r"different weights.*found a\.ptd, b\.ptd"):
        read_program(path)
    assert read_program(path, tmp_path / "a.ptd").methods == ["forward"]


@pytest.mark.parametrize(
    ("backend", "name"),
    [("XnnpackBackend", "XNNPACK"), ("CoreMLBackend", "Core ML"), ("QnnBackend", "QNN")],
)
def test_another_backend_is_refused_by_name(backend, name):
    def rename(plan):
        plan.delegates[0] = plan.delegates[0]._replace(backend=backend)

    with pytest.raises(UnsupportedError, match=f"{name}.*Export the model again"):
        from_bytes(edited(executorch_file("convolutions"), plan=rename))


def test_missing_weights_are_their_own_error():
    with pytest.raises(MissingData, match=r"weight.*\.ptd"):
        from_bytes(executorch_file("weights_in_a_data_file"))


def bare_graph(*values, args=(0, 1), constants=()):
    tensor = VK.Tensor(5, (2, 3), -1)
    values = [VK.Value(value or tensor) for value in (None, *values)]
    chain = [VK.Call(0, "aten.neg.default", args)]
    return pack_graph(VK.Graph("0", chain, values, [0], [1], constants))


CONSTANT = VK.Tensor(5, (2,), 0)
DOUBLING = [VK.ValueList([index + 1] * 2) for index in range(2, 30)]
BAD_GRAPHS = {
    r"call 0 \(aten.neg.default\): there is no value 7": bare_graph(None, args=(7, 1)),
    "no value -1": bare_graph(None, args=(-1, 1)),
    "has no output": bare_graph(None, args=()),
    "has the tag Int": bare_graph(VK.Int(1)),
    "before it is written": bare_graph(None, None, args=(2, 1)),
    "output 0 is never written": bare_graph(None, None, args=(0, 2)),
    "unknown datatype 9": bare_graph(VK.Tensor(9, (2,), -1)),
    "rank is 17": bare_graph(VK.Tensor(5, (1,) * 17, -1)),
    "past the limit of .* elements": bare_graph(VK.Tensor(5, (2**19, 2**19), -1)),
    "no constant 0": bare_graph(CONSTANT),
    r"has 4 bytes, but its shape \[2\] needs 8": bare_graph(CONSTANT, constants=[VK.Bytes(0, 4)]),
    "needs bytes 0 to 8": bare_graph(CONSTANT, constants=[VK.Bytes(0, 8)]),
    "writes to a constant": bare_graph(CONSTANT, constants=[VK.Bytes(0, 8)]) + bytes(8),
    "lists are nested": bare_graph(None, VK.ValueList([2]), args=(2, 1)),
    "reused past the limit": bare_graph(None, *DOUBLING, None, args=(2, 1)),
}


@pytest.mark.parametrize("message", BAD_GRAPHS)
def test_an_inconsistent_graph_is_refused(message):
    with pytest.raises(FormatError, match=message):
        from_bytes(BAD_GRAPHS[message])


def test_too_many_nodes_are_refused_before_any_is_read():
    content = VK.encode(VK.Graph("0", [VK.Call(0, "x", [0])] * 11))
    at = content.index(struct.pack("<I", 11))
    content[at : at + 4] = struct.pack("<I", MAX_NODES + 1)
    with pytest.raises(FormatError, match=f"past the limit of {MAX_NODES}"):
        from_bytes(content + bytes(5 * MAX_NODES))


def test_blocks_nested_without_end_are_refused():
    method = chain(("aten.neg.default",))
    for _ in range(40):
        block = Block((Ref(0),), tuple(method.nodes), (Ref(1),))
        method.nodes = [Node("cond", (True, block, (Ref(0),)), (Ref(1),))]
    with pytest.raises(FormatError, match="nested past the limit"):
        from_bytes(to_bytes(method))


def with_instructions(name, change):
    return edited(executorch_file(name), plan=lambda plan: change(plan.chains[0].instructions))


def test_instructions_out_of_order_are_refused():
    with pytest.raises(FormatError, match="before it is written"):
        from_bytes(with_instructions("delegates_around_kernels", list.reverse))


def test_a_jump_without_end_is_refused():
    def loop(plan):
        plan.values.append(PTE.Value(PTE.Bool(False)))
        plan.chains[0].instructions.append(PTE.Instruction(PTE.JumpFalse(len(plan.values) - 1, 0)))

    with pytest.raises(FormatError, match="does not form a map or a scan"):
        from_bytes(edited(executorch_file("views_by_address"), plan=loop))


def test_a_graph_that_disagrees_with_its_call_is_refused():
    def reshape(graph):
        graph.values[graph.inputs[0]] = VK.Value(VK.Tensor(5, (1, 4, 7, 7), -1))

    with pytest.raises(FormatError, match=r"\[1, 4, 7, 7\].*do not fit.*\[1, 4, 7, 6\]"):
        from_bytes(edited(executorch_file("convolutions"), graph=reshape))


def test_outputs_that_cannot_be_told_apart_are_refused():
    content = executorch_file("merged_outputs")
    graph = first_graph(content)

    def same_shapes(table):
        table.values[graph.outputs[1]] = table.values[graph.outputs[0]]

    def same_shapes_outside(plan):
        plan.values[plan.outputs[2]] = plan.values[plan.outputs[0]]

    with pytest.raises(FormatError, match="merged equal outputs"):
        from_bytes(edited(content, graph=same_shapes, plan=same_shapes_outside))


def test_a_state_with_two_types_is_refused():
    other = step_method()
    other.name = "other"
    other.values[2] = type(other.values[2])(F32, (3,))
    with pytest.raises(FormatError, match="two shapes"):
        from_bytes(to_bytes(step_method(), other))


@pytest.mark.filterwarnings("ignore:.*alias_buffer_mutations")
def test_random_damage_raises_only_our_errors():
    generator = random.Random(0)
    theirs = [path.read_bytes() for path in sorted(EXECUTORCH_FILES.glob("*.pte"))]
    refused = 0
    for content in [to_bytes(step_method(), exotic_method())] * 20 + theirs:
        for _ in range(25):
            try:
                from_bytes(mutated(content, generator))
            except DelegateError:
                refused += 1
    assert refused > 500
