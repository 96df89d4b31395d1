import math
import os

import numpy as np
import pytest
from formats.damage import first_graph, open_container
from formats.sample_methods import (
    canonical,
    chain,
    constant,
    exotic_method,
    from_bytes,
    step_method,
    to_bytes,
)

from delegate.schema.atomic import write_atomically
from delegate.schema.dtypes import DType
from delegate.schema.errors import UnsupportedError
from delegate.schema.graph import Node, Ref, State


def arguments_after_saving(method):
    return [repr(node.args[1:]) for node in from_bytes(to_bytes(method))["forward"].nodes]


def test_everything_in_a_method_survives():
    methods = [step_method(), exotic_method()]
    loaded = from_bytes(to_bytes(*methods), verify_weights=True)
    assert list(loaded) == ["forward", "exotic"]
    assert [canonical(m) for m in loaded.values()] == [canonical(m) for m in methods]


def test_the_same_methods_give_the_same_bytes():
    content = to_bytes(step_method(), exotic_method())
    assert to_bytes(step_method(), exotic_method()) == content
    assert to_bytes(*from_bytes(content).values()) == content


def test_runs_of_nodes_become_delegates():
    instructions = open_container(to_bytes(step_method())).program.plans[0].chains[0].instructions
    assert [item.value.kind for item in instructions] == ["DelegateCall", "KernelCall"] * 2


def test_an_integer_argument_shares_a_double():
    graph = first_graph(
        to_bytes(chain(("aten.clamp.default", 0.0, 1.0), ("aten.select.int", 1, 1)))
    )
    clamp, select = graph.chain
    assert select.args[1] == select.args[2] == clamp.args[2]
    assert graph.values[select.args[1]].value.kind == "Double"


def test_a_float_argument_shares_an_int():
    method = chain(("aten.select.int", 0, 1), ("aten.clamp.default", 0.0, 1.0))
    assert arguments_after_saving(method) == ["(0, 1)", "(0, 1)"]


@pytest.mark.parametrize(
    ("a", "b"),
    [(0.0, -0.0), (0, -0.0), (1, True), (0.0, False), (2.0**53, 2**53 + 1), (2.0**63, 2**63 - 1)],
)
def test_numbers_that_behave_differently_stay_apart(a, b):
    for first, second in ((a, b), (b, a)):
        method = chain(("aten.mul.Scalar", first), ("aten.mul.Scalar", second))
        assert arguments_after_saving(method) == [repr((first,)), repr((second,))]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("aten.add.Scalar", DType.INT64), ("aten.add.Scalar", DType.BOOL), ("my.op", DType.FLOAT32)],
)
def test_one_keeps_its_tag_where_it_may_decide_a_dtype(name, dtype):
    method = chain((name, 1.0), (name, 1), (name, 2), (name, 2.0), dtype=dtype)
    assert arguments_after_saving(method) == ["(1.0,)", "(1,)", "(2,)", "(2.0,)"]


def test_equal_weights_are_stored_once_and_read_as_one_view():
    weight = np.random.default_rng(0).random(6000, np.float32)
    method = chain(("a", Ref(3)), ("b", Ref(4)))
    method.values += [constant(weight), constant(weight.reshape(2, -1))]
    method.nodes.append(Node("c", (Ref(3),), (), kernel_call=True))
    content = to_bytes(method)
    assert len(content) < 1.2 * weight.nbytes
    views = [info.data for info in from_bytes(content)["forward"].values if info.data]
    assert len(views) == 3
    assert all(view is views[0] and view.obj is content for view in views)


def test_a_state_of_zeros_is_not_stored():
    method = chain(("a", Ref(2)))
    method.values.append(constant(np.zeros(100_000, np.float32)))
    method.states.append(State("cache", Ref(2), Ref(2)))
    content = to_bytes(method)
    loaded = from_bytes(content)["forward"]
    assert len(content) < 2000
    assert loaded.values[loaded.states[0].value.id].data is None


def test_an_integer_past_64_bits_is_refused():
    with pytest.raises(UnsupportedError, match="64 bits"):
        to_bytes(chain(("aten.add.Scalar", 2**63)))


def test_nan_keeps_apart_from_infinity():
    method = chain(("a", math.nan, math.inf), ("b", -math.inf, math.nan))
    assert arguments_after_saving(method) == ["(nan, inf)", "(-inf, nan)"]


def test_a_failed_save_leaves_the_old_file_whole(tmp_path):
    def pieces():
        yield b"new"
        raise OSError("disk full")

    path = tmp_path / "model.pte"
    write_atomically(path, [b"o", memoryview(b"ld")])
    with pytest.raises(OSError, match="disk full"):
        write_atomically(path, pieces())
    assert path.read_bytes() == b"old"
    assert os.listdir(tmp_path) == ["model.pte"]


def test_saving_keeps_links_modes_and_open_files(tmp_path):
    path, link = tmp_path / "model.pte", tmp_path / "link.pte"
    path.write_bytes(b"old")
    path.chmod(0o640)
    link.symlink_to(path)
    with path.open("rb") as opened:
        write_atomically(link, [b"new"])
        assert opened.read() == b"old"
    assert link.is_symlink()
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o640)


def test_saving_into_a_missing_folder_names_the_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing/model\.pte'"):
        write_atomically(tmp_path / "missing" / "model.pte", [b""])
