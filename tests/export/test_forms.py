"""Calls that torch refuses, or traces at one size only, export with their dims dynamic."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import Dyn, check, rand
from modules import AUTO, assert_matches, module_of

from delegate import UnsupportedError
from delegate.export import export

FUNCTIONS = {
    "max_pool1d": lambda x: (F.max_pool1d(x, 3, 2, 1), torch.max_pool1d(x, [2], [], 1, 1, True)),
    "whole windows": lambda x: (
        F.max_pool1d(x, x.size(2)),
        F.avg_pool1d(x, kernel_size=x.size(2), stride=x.size(2)),
        F.max_pool2d(x, (2, x.size(2))),
        F.avg_pool2d(x, x.shape[1:]),
    ),
    "linspace": lambda x: (
        torch.linspace(-1, 2, x.size(2)),
        torch.linspace(0, x.size(2) - 1, steps=x.size(2)).long(),
    ),
    "affine_grid": lambda x: (
        F.affine_grid(x[:, :2, :1] * torch.arange(1, 4), (2, 1, 3, x.size(2)), True),
        F.affine_grid(x[:, :3, :1] * torch.arange(1, 5), (2, 1, x.size(2), 1, 2), False),
    ),
    "cdist": lambda x: torch.cdist(x.mT, x.mT + 1),
    "take_along_dim": lambda x: x.take_along_dim(x[:1].argsort(2), dim=2),
    "square root": lambda x: x / math.sqrt(x.size(2)) * math.sqrt(2),
    "an inner size of one": lambda x: F.conv1d(F.avg_pool1d(x, 3, 2, 1), x[..., :1]).mT.flatten(1),
    "ceil_mode": lambda x: F.max_pool2d(x, 2, 3, (1, 0), ceil_mode=True),
    "data": lambda x: (y := x * 2, y.data.add_(x.data)),
    "data in place": lambda x: (y := x * 2, setattr(y, "data", y.data.mul_(x)))[0],
    "distribution": lambda x: torch.distributions.Normal(x, x.exp()).log_prob(x * 2),
    "in a branch": lambda x: torch.cond(x.sum() > 0, lambda x: x * math.sqrt(2), torch.cos, (x,)),
}


@pytest.mark.filterwarnings("error:.*(is fixed at|may be refused)")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_dim_stays_dynamic(name):
    check(FUNCTIONS[name], rand(2, 4, Dyn(1, 30)), unfused=False, wide=False)


def test_a_transformer_takes_a_mask_with_no_hint():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8)
    model = torch.nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    check(model, rand(5, 2, 8), torch.full((5, 5), -math.inf).triu(1), unfused=False)


def test_strides_that_are_equal_by_chance_fix_no_dim():
    def project(x, weight):
        return x[..., :4].transpose(0, 1) @ weight

    check(project, rand(Dyn(1, 2), 3, 8), rand(4, 5), unfused=False)
    check(project, rand(Dyn(2, 5), 3, 8), rand(4, 5), unfused=False)


def test_a_relative_shift_after_subsampling():
    def shift(x, table):
        n = x.size(0) // 4
        scores = x[:n, None] * table[51 - n : 50 + n]
        return F.pad(scores, (1, 0)).view(2 * n, n)[1:].view_as(scores)

    model, table = module_of(shift), torch.randn(99)
    program = export(model, (torch.ones(20), table), None, (({0: AUTO}, None),), fallback=False)
    assert_matches(program, model, torch.randn(33), table)


def test_an_assignment_to_data_is_refused():
    def rebind(x):
        y = x * 2
        y.data = y.data + 1
        return y

    with pytest.raises(UnsupportedError, match=r"assigns to a tensor's \.data"):
        export(module_of(rebind), (torch.ones(3),))
