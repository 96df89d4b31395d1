"""Sizes after "same" padding keep short formulas, which would otherwise triple at each layer."""

import math
import random

import pytest
import sympy
import torch
from modules import AUTO, Holder, assert_matches
from torch.utils._sympy import functions

from delegate.export import export
from delegate.export.torch_compat.divisions import simplified

PADDINGS = {
    "ceil": lambda n, k, s: max((math.ceil(n / s) - 1) * s + k - n, 0),
    "floor division": lambda n, k, s: max(0, ((n + s - 1) // s - 1) * s + k - n),
    "remainder": lambda n, k, s: max(k - s + -n % s, 0),
}


@pytest.mark.parametrize("name", PADDINGS)
def test_same_padding(name):
    lengths = []

    def forward(self, x):
        for conv in self.convs:
            total = PADDINGS[name](x.shape[2], *conv.kernel_size, *conv.stride)
            x = conv(torch.nn.functional.pad(x, (total // 2, total - total // 2)))
            lengths.append(len(str(x.shape[2])))
        return x

    convs = [torch.nn.Conv1d(2, 2, k, s) for k, s in [(3, 2), (5, 1), (2, 3), (1, 2), (4, 2)]]
    model = Holder(forward, convs=torch.nn.ModuleList(convs))
    program = export(model, (torch.ones(1, 2, 224),), dynamic_shapes=(({2: AUTO},),))
    assert max(lengths) < 30
    for length in (131, 48, 49):
        assert_matches(program, model, torch.randn(1, 2, length))


def test_a_simplified_formula_has_the_same_values():
    n, rng, shortened = sympy.Symbol("n", integer=True, positive=True), random.Random(0), 0
    for _ in range(60):
        stride, kernel, other = (rng.randint(low, 5) for low in (2, 1, 2))
        rounding = rng.choice([functions.CeilToInt, functions.FloorToInt])
        slack = stride * rounding(functions.IntTrueDiv(n, stride)) + kernel - stride - n
        extra = rng.choice([functions.Max, functions.Min])(slack, rng.choice([0, 1, n]))
        expr = functions.FloorDiv(n + extra + rng.choice([0, functions.PythonMod(n, other)]), other)
        short = simplified(expr)
        shortened += short != expr
        for size in rng.sample(range(1, 99), 9) if short != expr else ():
            assert short.subs(n, size) == expr.subs(n, size), (expr, size)
    assert 0 < shortened < 60
