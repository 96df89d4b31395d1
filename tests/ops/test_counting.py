import pytest
import torch
from harness import Dyn, Function, check, rand

from delegate import UnsupportedError
from delegate.export import export


def test_histograms():
    def counts(x, values):
        return (
            x.bincount(),
            x.bincount(values, 30),
            values.histc(7, -1, 2),
            x.float().histc(9, 0, 8),
            x.float().histc(1),
        )

    count = Dyn(2, 300)
    check(counts, rand(count, dtype=torch.int64, low=0), rand(count), wide=False)


def test_unique():
    def distinct(x):
        both = {"return_inverse": True, "return_counts": True}
        runs = (x > 0).unique_consecutive(**both), x[:, 0].unique_consecutive(dim=0)
        return x.unique(**both), runs, x.float().unique()

    check(distinct, rand(Dyn(1, 30), 5, dtype=torch.int64), unfused=False)


@pytest.mark.filterwarnings("ignore:these ops will run in torch")
def test_unique_slices_along_a_negative_dim():
    def distinct(x):
        both = {"return_inverse": True, "return_counts": True, "dim": -1}
        return x.unique(**both), x.unique_consecutive(**both)

    check(distinct, rand(2, 9, dtype=torch.bool), unfused=False, fallback=True)


def test_a_program_with_a_wrongly_inferred_dtype_is_refused():
    inputs = torch.tensor([0, 2]), torch.ones(2)
    program = torch.export.export(Function(torch.bincount), inputs)
    (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.bincount.default)
    node.meta["val"] = torch.empty(3, dtype=torch.int64)  # as torch 2.11 has it
    with pytest.raises(UnsupportedError, match=r"bincount.*wrong dtype"):
        export(program)
