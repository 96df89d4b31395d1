import math

import pytest
import torch
from harness import Dyn, check, exported, load, rand
from torch import nn
from torch.nn import functional as F

N = Dyn(1, 9)
STREAMED = ["normalize/streamed"]


def trained(module):
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return module


@pytest.mark.parametrize("length", [1, 3, 64, 197, 1027])
def test_row_lengths(length):
    def rows(x):
        return x.softmax(-1), F.layer_norm(x, [length]), F.rms_norm(x, [length], eps=1e-6)

    check(rows, rand(N, length), routes=STREAMED, unfused=False)


def test_a_length_that_varies_across_routes():
    check(lambda x: x.log_softmax(-1), rand(3, Dyn(1, 9000)))


@pytest.mark.parametrize("dim", [0, 1])
def test_softmax_across_rows(dim):
    check(lambda x: (x.softmax(dim), x.log_softmax(dim)), rand(N, 7, 12))


def test_few_long_rows():
    check(lambda x: (x.softmax(-1), F.layer_norm(x, [100_003])), rand(2, 100_003))


def test_masks_and_values_that_overflow():
    x = torch.randn(6, 70) * 1e3
    x[0] = -math.inf
    x[1, :64] = -math.inf
    x[2, 5] = math.inf
    x[3, 69] = math.nan
    x[4] = torch.finfo(torch.float32).min

    def softmaxes(x):
        return (
            x.softmax(1),
            x.log_softmax(1),
            torch._safe_softmax(x, 1),
            x.t().contiguous().softmax(0),
        )

    check(softmaxes, x, routes=STREAMED)
    check(lambda x: (x.softmax(0), torch._safe_softmax(x, 0)), x.t().contiguous())


def test_layer_norm_with_its_neighbours_is_one_dispatch():
    norm = trained(nn.LayerNorm([5, 12]))
    check(nn.Sequential(nn.Tanh(), norm, nn.ReLU()), rand(N, 5, 12), count=1)


def test_layer_norm_statistics_of_offset_values():
    x = rand(N, 40, low=100, high=101)
    check(lambda x: torch.native_layer_norm(x, [40], None, None, 1e-5), x)


def test_squares_do_not_overflow_float16():
    x = rand(3, 64, dtype=torch.float16, low=-25000, high=25000)
    check(lambda x: (F.rms_norm(x, [64], eps=1e-6), F.layer_norm(x, [64])), x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.GroupNorm(3, 12),
        lambda: nn.BatchNorm2d(12),
        lambda: nn.BatchNorm2d(12, affine=False, track_running_stats=False),
        lambda: nn.InstanceNorm2d(12, affine=True),
        lambda: nn.Sequential(nn.Conv2d(12, 8, 1), nn.GroupNorm(2, 8), nn.SiLU()),
    ],
    ids=["group", "batch", "batch_statistics", "instance", "group_channels_last"],
)
def test_channel_norms(make):
    check(trained(make()), rand(N, 12, 7, 5))


@pytest.mark.parametrize("value", [2048.0, 1234.567, 3e30])
@pytest.mark.parametrize("length", [50, 9000])
def test_a_constant_row_has_no_variance(value, length):
    def norms(x):
        images = x.view(3, 2, -1)
        by_rows = F.layer_norm(x, [length]), F.group_norm(images, 1), F.instance_norm(images)
        return *by_rows, F.layer_norm(x.T, [3]), x.var(1), x.std(0)

    x = torch.full((3, length), value)
    with load(exported(norms, x)) as program:
        assert [abs(y).max() for y in program(x.numpy())] == [0] * 6
