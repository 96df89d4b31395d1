"""Subgroup matrices round their operands to float16, though no tensor is stored that way."""

import pytest
import torch
from harness import dispatches, exported, load
from torch import nn


@pytest.mark.filterwarnings("error:.* for float16")
def test_an_operand_past_65504():
    layer, x = nn.Linear(64, 64).eval().requires_grad_(False), torch.randn(64, 64)
    large = x.clone()
    large[-1, 5] = 1e6

    def check(program):
        found, expected = program(large.numpy()), layer(large).numpy()
        assert (abs(found - expected).max(1) <= 3e-3 * abs(expected).max(1)).all()

    with load(exported(layer, x, precision="fp16")) as program:
        assert "matrix" in dispatches(program, [x])[0].launch.route
        with pytest.warns(match="too large for float16"):
            check(program)
    with load(exported(layer, large, precision="fp16")) as program:
        check(program)
