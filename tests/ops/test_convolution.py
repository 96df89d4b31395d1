import pytest
import torch
from harness import Dyn, check, rand
from torch import nn
from torch.nn import functional as F

from delegate.ops.kernels.depthwise import STRIPS

N, H, W = Dyn(1, 3), Dyn(7, 12), Dyn(8, 15)

CASES = {
    "3x3": (lambda: nn.Conv2d(8, 12, 3, padding=1), (N, 8, H, W)),
    "1x1_strided": (lambda: nn.Conv2d(8, 5, 1, 2, bias=False), (2, 8, 9, 7)),
    "stem": (lambda: nn.Conv2d(3, 16, 7, 2, 3), (N, 3, H, 13)),
    "patches": (lambda: nn.Conv2d(3, 10, 4, 4), (2, 3, 9, 12)),
    "axes_differ": (lambda: nn.Conv2d(4, 6, (2, 3), (2, 1), (0, 2), (1, 2)), (1, 4, 8, 9)),
    "grouped": (lambda: nn.Conv2d(6, 9, 3, 1, 1, groups=3), (2, 6, 5, 6)),
    "depthwise": (lambda: nn.Conv2d(8, 8, 3, 2, 1, groups=8), (N, 8, H, W)),
    "depthwise_multiplier": (lambda: nn.Conv2d(3, 6, 5, 1, 4, 2, groups=3), (2, 3, 6, 7)),
    "same_even_kernel": (lambda: nn.Conv2d(4, 4, 2, padding="same"), (1, 4, 5, 5)),
    "one_channel": (lambda: nn.Conv1d(1, 6, 10, 5), (2, 1, Dyn(20, 53))),
    "no_batch": (lambda: nn.Conv1d(4, 3, 3, padding=5), (4, 2)),
    "3d": (lambda: nn.Conv3d(4, 5, (2, 3, 1), (1, 2, 1), 1), (1, 4, 3, 5, 4)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_convolution(name):
    make, shape = CASES[name]
    check(make(), rand(*shape), unfused=False)


def test_weights_computed_at_run_time():
    def both(x, w):
        return F.conv2d(x, w, padding=1), F.conv2d(x, w[:4, :1] * 2, groups=4)

    check(both, rand(2, 4, 6, 6), rand(5, 4, 3, 3))


def test_padding_is_zero_beside_infinities():
    x = torch.randn(1, 4, 6, 6)
    x[0, :, 2, 5] = torch.inf
    layer = nn.Conv2d(4, 4, 3, padding=1)
    layer.weight.data.abs_()
    check(layer, x)


def test_integers_are_exact():
    def both(x, w, bias):
        return F.conv2d(x, w, bias, padding=1, groups=2), F.conv2d(x, w[:, :1], groups=4)

    shapes = (2, 4, 5, 5), (4, 2, 3, 3), (4,)
    check(both, *(rand(*s, dtype=torch.int64, low=-(2**25), high=2**25) for s in shapes))


def test_a_filter_of_one_channel_is_no_product():
    check(nn.Conv2d(1, 2, 5, padding=2), rand(2, 1, Dyn(5, 12), 9), routes=["reduce/serial"])


DEPTHWISE = {
    "large": (lambda: nn.Conv2d(12, 12, 7, 1, 3, groups=12), (N, 12, 8, Dyn(1, 19))),
    "strided": (lambda: nn.Conv2d(6, 6, (3, 5), (1, 2), 2, (2, 3), groups=6), (2, 6, 5, 23)),
    "1d": (lambda: nn.Conv1d(5, 5, 31, padding=15, groups=5), (2, 5, 21)),
    "3d": (lambda: nn.Conv3d(4, 4, 3, padding=1, groups=4), (1, 4, 3, 4, 9)),
}


@pytest.mark.parametrize("name", DEPTHWISE)
def test_depthwise_strips(name):
    make, shape = DEPTHWISE[name]
    check(make(), rand(*shape), routes=[f"depthwise/{strip}" for strip in STRIPS], unfused=False)
