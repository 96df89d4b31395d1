import torch
from harness import Dyn, check, rand

ROUTES = ["scan/serial", "scan/tiled"]


def test_cumsum_on_each_route():
    check(
        lambda x: (x.cumsum(1), x.permute(2, 1, 0).cumsum(-1)),
        rand(2, Dyn(1, 513), 3),
        routes=ROUTES,
    )


def test_lines_are_cut_into_chunks():
    check(
        lambda x: x.cumsum(1), rand(2, Dyn(4096, 8193), dtype=torch.int64, low=-(2**40), high=2**40)
    )


def test_a_row_of_millions():
    check(
        lambda x: (x.cumsum(0), (x > 0.5).cumsum(0)), rand(2_000_003, low=0, high=1), unfused=False
    )


def test_dtypes():
    def scans(mask, small, half):
        return (
            mask.cumsum(1),
            small.cumprod(1),
            small.cumsum(1, dtype=torch.int8),
            small.cumsum(0, dtype=torch.float32),
            half.cumsum(1),
            half.float().cumprod(1),
        )

    specs = (
        rand(3, 41, dtype=torch.int8, low=1),
        rand(3, 41, dtype=torch.float16, low=0.5, high=1.5),
    )
    check(scans, rand(3, 41, dtype=torch.bool), *specs, unfused=False)


def test_extrema_report_their_last_holder():
    special = torch.tensor([-torch.inf, -torch.inf, 1.0, 1.0, torch.inf, torch.nan, 2.0, torch.nan])

    def scans(x, special):
        return (
            x.cummax(1),
            x.cummin(0),
            special.cummax(0),
            special.cummin(0),
            special.logcumsumexp(0),
        )

    check(scans, rand(3, 70, dtype=torch.int64), special, routes=ROUTES, unfused=False)


def test_scalars_and_empty_tensors():
    check(lambda x, e: (x.cumsum(0), x.cummax(-1), e.cumsum(0), e.cumprod(1)), rand(), rand(0, 3))
