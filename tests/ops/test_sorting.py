import numpy as np
import pytest
import torch
from harness import Dyn, check, exported, load, rand

SPECIAL = torch.tensor(
    [1.0, torch.nan, -0.0, torch.inf, 0.0, -torch.nan, -torch.inf, 1e-42, -0.0, 1.0]
)


def both_ways(*xs, dim=-1):
    return [x.sort(dim=dim, descending=down, stable=True) for x in xs for down in (False, True)]


def test_sort_is_stable_across_runs():
    check(both_ways, rand(2, Dyn(1, 1100), dtype=torch.int32))


@pytest.mark.parametrize("length", [64, 65, 512, 513])
def test_sort_at_the_edges_of_runs(length):
    check(lambda x: x.sort(0), rand(length, 3), unfused=False)


def test_sort_orders_every_dtype():
    wide = rand(70, dtype=torch.int64, low=-(2**33), high=2**33)
    narrow = [rand(9, dtype=dtype) for dtype in (torch.bool, torch.uint8, torch.float16)]
    check(both_ways, SPECIAL, SPECIAL.double(), wide, *narrow, unfused=False, wide=False)


def test_long_rows():
    distinct = torch.randperm(70_000, generator=torch.Generator().manual_seed(0)).float()
    check(lambda x: (x.sort(), x.topk(50)), distinct, unfused=False)


def test_topk():
    def selects(x):
        return x.topk(1), x.topk(3, 0, largest=False), x.topk(70), x.topk(0), x.kthvalue(5)

    check(selects, rand(4, Dyn(70, 600)), unfused=False)
    check(lambda x: x.topk(x.shape[0] - 1, 1), rand(Dyn(3, 9), 80))


def test_topk_takes_nan_for_the_highest():
    check(lambda x: [x.topk(k, largest=up)[0] for k in (1, 4) for up in (True, False)], SPECIAL)


def test_scalars_and_empty_tensors():
    check(lambda x, e: (x.sort(), x.topk(1), e.sort(0), e.sort(1), e.topk(2)), rand(), rand(0, 3))


def test_searchsorted():
    def searches(rows, values):
        ordered, order = rows.sort(stable=True)
        return (
            torch.searchsorted(ordered, values),
            torch.searchsorted(rows, values, side="right", sorter=order),
            torch.searchsorted(ordered[0], 2.5),
            torch.bucketize(values.float(), ordered[1], out_int32=True, right=True),
            torch.bucketize(values, ordered[0, :0]),
        )

    check(
        searches,
        rand(2, Dyn(2, 40), dtype=torch.int64),
        rand(2, 9, dtype=torch.int64),
        unfused=False,
    )
    edges = torch.tensor([-torch.inf, 0.0, 0.0, 1.0, torch.inf])
    check(
        lambda x, e: [torch.bucketize(x, e, right=side) for side in (False, True)], SPECIAL, edges
    )


def test_randperm_is_uniform():
    with load(exported(lambda x: torch.randperm(x.shape[0]), torch.zeros(5))) as program:
        draws = np.stack([program(np.zeros(5, np.float32)) for _ in range(300)])
    assert (np.sort(draws) == np.arange(5)).all()
    counts = (draws[:, :, None] == np.arange(5)).sum(0)
    assert np.abs(counts - 60).max() < 42  # six standard deviations


def test_median():
    def medians(x):
        holed = x.where(x < 1.5, torch.nan)
        return x.median(), holed.median(1), holed.nanmedian(1, keepdim=True), holed.nanmedian()

    check(medians, rand(6, Dyn(8, 20)), unfused=False)
