"""The conformance command's own verdicts, and the list of ops."""

import functools
import math

import op_list
import pytest
import torch
from borrowed import Case
from harness import Function
from judge import difference, judge
from torch._decomp import decomposition_table
from torch._export.utils import _is_cia_op
from workers import run_jobs

from delegate.export.names import is_native

# Export works these out from shapes, or removes them with the rest of mutation.
NEVER_IN_A_GRAPH = {"sym_is_contiguous", "sym_storage_offset", "sym_stride", "resize_"}


def test_the_list_of_ops_is_current():
    assert op_list.PAGE.read_text(encoding="utf-8") == op_list.page(), (
        "run python tests/conformance/op_list.py"
    )


def test_every_core_aten_op_is_registered_or_decomposes():
    names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::")]
    parts = [name.removeprefix("aten::").partition(".") for name in names]
    overloads = [
        getattr(getattr(torch.ops.aten, base), overload or "default")
        for base, _, overload in parts
        if base not in NEVER_IN_A_GRAPH and overload != "out"
    ]
    core = [op for op in overloads if torch.Tag.core in op.tags]
    assert len(core) > 150
    lacking = [
        op for op in core if not (is_native(op) or op in decomposition_table or _is_cia_op(op))
    ]
    assert not lacking


@pytest.mark.filterwarnings("ignore:these ops will run in torch")
def test_each_case_of_a_batch_gets_its_own_verdict():
    def differs_when_exported(x):
        return x + (2 if torch.compiler.is_exporting() else 1)

    functions = [
        torch.sin,
        torch.linalg.svdvals,
        differs_when_exported,
        lambda x: x[9],
        lambda x: torch.rand(2),
    ]
    cases = [Case(Function(function), (torch.eye(2),), "") for function in functions]
    assert judge(cases[2:3])[0][0].outcome == "refused"
    verdicts = judge(cases, check=False)
    assert [(verdict.outcome, verdict.core) for (verdict,) in verdicts] == [
        ("pass", True),
        ("fallback", False),
        ("WRONG", True),
        ("skipped", False),
        ("pass", True),
    ]


def test_a_tie_may_have_any_index_that_points_at_the_value():
    def smallest(indices):
        """Exports with `indices`, where eager mode gives 0 and 2."""
        return lambda x: (
            x[::2],
            torch.tensor(indices if torch.compiler.is_exporting() else [0, 2]),
        )

    x = torch.tensor([1, 5, 1, 1])
    choices = [[3, 0], [0, 1], [2, 2], [0, -1]]
    verdicts = judge(
        [Case(Function(smallest(i)), (x,), "", ties_along=0) for i in choices], check=False
    )
    assert [verdict.outcome for (verdict,) in verdicts] == ["pass", "WRONG", "WRONG", "WRONG"]


def test_dtypes_shapes_and_nan_count_as_differences():
    wanted = torch.tensor([1.0, torch.nan])
    assert not difference([wanted.numpy() + 1e-5], [wanted])
    for found in (wanted.double(), wanted[None], wanted.nan_to_num(), wanted + 1e-3):
        assert difference([found.numpy()], [wanted])


def test_a_worker_that_dies_costs_one_job():
    jobs = {"dies": functools.partial(math.sqrt, -1), "lives": functools.partial(math.sqrt, 9)}
    dead, alive = run_jobs(functools.partial(dict, jobs), 1, math.inf, math.inf)
    assert "code 1" in dead[1].reason
    assert "ValueError" in dead[1].reason
    assert alive == ("lives", 3, 2)
