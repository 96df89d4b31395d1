import pytest
import torch
import torch.nn.functional as F
from harness import Dyn, check, rand


def test_unused_indices_cost_nothing():
    check(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True)[0], rand(1, 8, 9, 9), count=1)


def test_max_pool():
    def pools(x):
        return (
            F.max_pool2d(x, (3, 2), (2, 1), (1, 0), (1, 2), ceil_mode=True, return_indices=True),
            F.max_pool2d(x, 2, padding=1, ceil_mode=True),
            F.max_pool2d(x[0], [2]),
            F.max_pool1d(x[0], 3, 2, 1, return_indices=True),
            F.max_pool3d(x, (2, 3, 2), 1, (1, 1, 0), return_indices=True),
        )

    check(pools, rand(Dyn(1, 2), 3, 7, 9, low=-2, high=-1), unfused=False)


def test_max_pool_ties_and_special_values():
    x = torch.full((1, 6, 6), -torch.inf)
    x[0, 3, 3] = x[0, 4, 4] = torch.nan
    x[0, 0, 4:] = 1.0

    def pools(*xs):
        return [F.max_pool2d(x, 3, 1, 1, return_indices=True) for x in xs]

    others = [rand(2, 5, 5, dtype=dtype) for dtype in (torch.int64, torch.uint8, torch.float16)]
    check(pools, x, *others, unfused=False)


def test_indices_are_exact_in_half_precision():
    def pools(x):
        values, indices = F.max_pool2d(x, 2, return_indices=True)
        return values.sum(), indices

    check(pools, rand(1, 4, 4, 4), precision="fp16", tolerance=1e-2)


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_avg_pool(ceil_mode):
    def pools(x, whole):
        return (
            F.avg_pool2d(x, (3, 4), (2, 3), (1, 2), ceil_mode),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode, count_include_pad=False),
            F.avg_pool2d(x[0], 2, ceil_mode=ceil_mode, divisor_override=-3),
            F.avg_pool1d(x[0], 4, 3, 1, ceil_mode),
            F.avg_pool3d(x, 2, 2, 1, ceil_mode, count_include_pad=False),
            F.avg_pool2d(whole, 2, 2, 1, ceil_mode),
        )

    check(pools, rand(2, 3, 8, 9), rand(1, 5, 5, dtype=torch.int64), unfused=False)


def test_sizes_vary():
    def pools(x):
        return (
            F.max_pool2d(x, 3, 1, 1, return_indices=True),
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            F.adaptive_avg_pool2d(x, 1),
            F.adaptive_avg_pool2d(x, (3, 7)),
            F.adaptive_max_pool2d(x, (4, 2), return_indices=True),
        )

    check(pools, rand(2, 4, Dyn(5, 12), Dyn(5, 17)), unfused=False)


def test_adaptive_pooling():
    def pools(x, empty):
        return (
            F.adaptive_avg_pool2d(x, (3, 5)),
            F.adaptive_avg_pool2d(x.half(), (None, 13)),
            F.adaptive_avg_pool1d(x[0], 4),
            F.adaptive_avg_pool3d(x, (2, 4, 3)),
            F.adaptive_max_pool3d(x, (2, 3, 4), return_indices=True),
            F.adaptive_avg_pool2d(x.where(x < 2, torch.inf), (4, 3)),
            F.adaptive_avg_pool2d(empty, 2),
            F.max_pool2d(empty, 2),
        )

    check(pools, rand(2, 3, 6, 10), rand(0, 2, 5, 5), unfused=False)


def test_adaptive_bounds_beyond_32_bits():
    # PyTorch's own bounds are exact too.
    check(lambda x: F.adaptive_avg_pool1d(x, 60_001), rand(1, 100_003), unfused=False)


def test_half_sums_do_not_overflow():
    check(lambda x: F.avg_pool2d(x, 8), rand(1, 8, 8, dtype=torch.float16, low=3e4, high=6e4))


def test_a_window_far_larger_than_the_image():
    """As in EfficientNet. Iterating over the whole of these windows would take minutes."""
    check(
        lambda x: (
            F.avg_pool2d(x, 40_000, ceil_mode=True),
            F.avg_pool2d(x, 12, 9, 2, ceil_mode=True, count_include_pad=False),
            *F.max_pool2d(x, 9, 20, 3, 2, ceil_mode=True, return_indices=True),
        ),
        rand(2, 3, 9, 11),
    )
