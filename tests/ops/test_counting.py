import torch
from harness import Dyn, check, rand


def test_histograms():
    def counts(x, values):
        return (
            x.bincount(),
            x.bincount(values, 30),
            values.histc(7, -1, 2),
            x.float().histc(9, 0, 8),
        )

    count = Dyn(2, 300)
    check(counts, rand(count, dtype=torch.int64, low=0), rand(count), wide=False)


def test_unique():
    def distinct(x):
        both = {"return_inverse": True, "return_counts": True}
        return x.unique(**both), (x > 0).unique_consecutive(**both), x.float().unique()

    check(distinct, rand(Dyn(1, 30), 5, dtype=torch.int64), unfused=False)
