import pytest
import torch
import torch.nn.functional as F
from harness import Dyn, check, rand


def test_constant_padding_grows_and_crops():
    def pads(x):
        amounts = [(1, 2), (-1, 3, 2, -2), (0, 0, 0, 0, 1, 0), (-2, -1), (x.shape[1], 0)]
        return [F.pad(x, amount, value=-torch.inf) for amount in amounts]

    check(pads, rand(2, Dyn(3, 9), 5))


def test_constant_padding_of_every_dtype():
    def pads(empty, *xs):
        return F.pad(empty, (1, 1, 2, 0), value=3), *(F.pad(x, (2, 1, 0, 1), value=1) for x in xs)

    dtypes = [torch.bool, torch.int8, torch.int64, torch.float16, torch.float64]
    check(pads, rand(0, 3), *(rand(3, 5, dtype=dtype) for dtype in dtypes))


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_modes(mode):
    def pads(x):
        return (
            F.pad(x[0, 0], (4, 3), mode),
            F.pad(x[0], (1, -1, 2, 3), mode),
            F.pad(x[0], (-2, 2, 0, 1), mode),
            F.pad(x, (2, 1, 0, 2, 1, 1), mode),
        )

    check(pads, rand(2, 2, 3, 4, Dyn(6, 11)), unfused=False)
