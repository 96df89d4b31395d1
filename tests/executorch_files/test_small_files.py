"""Files from ExecuTorch's exporter, made by make_small_files.py, against PyTorch's answers."""

import math
import shutil

import numpy as np
import pytest
from formats.damage import EXECUTORCH_FILES as FILES
from formats.damage import edited, executorch_file, first_blob, first_graph
from harness import dispatches
from run_corpus import read_cases, run_case

import delegate
from delegate.schema.binary.flat import VK

CASES = {case["name"]: case for case in read_cases(FILES)}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("error:.*alias_buffer_mutations")
def test_file_gives_pytorchs_answers(name):
    if name.endswith("buffer_update_lost"):
        with pytest.warns(UserWarning, match="alias_buffer_mutations"):
            run_case(FILES, CASES[name])
    else:
        run_case(FILES, CASES[name])


@pytest.mark.parametrize("number", [1.5, math.nan, math.inf, -math.inf, 2.0**63])
def test_a_double_that_is_no_integer_is_refused(number):
    def change(graph):
        select = next(call for call in graph.chain if call.name == "aten.select_copy.int")
        assert graph.values[select.args[1]].value.kind == "Double"
        graph.values[select.args[1]] = VK.Value(VK.Double(number))

    with pytest.raises(delegate.FormatError, match=r"select_copy.*'dim'") as error:
        delegate.load(edited(executorch_file("doubles_as_integers"), graph=change))
    assert repr(number) in str(error.value)


@pytest.mark.parametrize(("name", "width", "count"), [("swiglu", 6, 2), ("swiglu_4bit", 64, 1)])
def test_swiglu_fuses_into_its_products(name, width, count):
    content = executorch_file(f"v16_{name}")
    assert "et_vk.swiglu.default" in [call.name for call in first_graph(content).chain]
    with delegate.load(content) as program:
        assert len(dispatches(program, [np.ones((4, width), np.float32)])) == count


def test_nesting_and_getters():
    a, b = np.ones((2, 2, 3), np.float32)
    with delegate.load(FILES / "nested_values_and_getters.pte") as program:
        result = program([a, 3 * b], 2.5)
        np.testing.assert_equal(result, {"sum": 4 * a, "rest": [2.5 * a, 7]})
        getters = {name: delegate.run(program, [], name) for name in program.methods if "_" in name}
        expected = {"get_size": [12], "get_ids": [1, 2], "get_table": [[0, 1, 2]], "is_on": [True]}
        np.testing.assert_equal(getters, expected)
        with pytest.raises(delegate.InputError, match=r"2\.5"):
            program([a, b], 3.5)


def test_reset_restores_a_buffer():
    x = np.ones((4, 6), np.float32)
    with delegate.load(FILES / "buffer_aliased_in_delegate.pte") as program:
        first, second = program(x), program(x)
        np.testing.assert_allclose(second, first + 2, atol=1e-5)
        program.reset()
        np.testing.assert_array_equal(program(x), first)


def test_a_data_file_is_found_beside_the_program_or_named(tmp_path):
    name = "weights_in_a_data_file"
    for suffix in ("pte", "npz"):
        shutil.copy(FILES / f"{name}.{suffix}", tmp_path)
    with pytest.raises(delegate.FormatError, match=r"\.ptd"):
        delegate.load(tmp_path / f"{name}.pte")
    shutil.copy(FILES / f"{name}.ptd", tmp_path / "_default_external_constant.ptd")
    run_case(tmp_path, CASES[name] | {"data_file": None})


@pytest.mark.parametrize("with_header", [True, False])
def test_a_bare_graph_runs(with_header):
    content = executorch_file("doubles_as_integers")
    blob = first_blob(content) if with_header else bytes(VK.encode(first_graph(content)))
    x = np.linspace(-3, 3, 36, dtype=np.float32).reshape(3, 6, 2)
    (output,) = delegate.run(blob, [x])
    np.testing.assert_array_equal(output, x.clip(-2, 1)[1:, 1])


def test_a_position_past_the_cache_is_refused():
    q, k = np.ones((1, 2, 4, 8), np.float32), np.ones((1, 2, 2, 8), np.float32)
    with delegate.load(FILES / "cached_attention.pte") as program:
        for position in (15, -1):
            with pytest.raises(delegate.InputError):
                program(q, k, k, np.array([position]))
        np.testing.assert_allclose(program(q, k, k, np.array([0])), q, atol=1e-6)
