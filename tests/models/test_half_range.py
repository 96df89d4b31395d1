"""With precision="fp16", steps that leave float16's range on purpose are kept in float32."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, rand
from torch import nn


def shares(x):
    return x / x.sum(-1, keepdim=True)


STEPS = {
    "mask": lambda y: (z := y + (y > -9) * torch.finfo().min).softmax(-1) + (z.amax(0) < -1e38),
    "exponential": lambda y: shares((y + 12).exp()),
    "square": lambda y: shares((y + 300).square()),
    "epsilon": lambda y: (z := (y - 9).relu() + 1e-9).log() + z.sum(0).log(),
    "pooled power": lambda y: F.avg_pool2d((y[None] + 50).pow(3), 2).pow(1 / 3).cumsum(1),
}


class Layer(nn.Linear):
    def forward(self, x):
        return self.step(super().forward(x))


@pytest.mark.parametrize("name", STEPS)
def test_the_step_keeps_its_range(name):
    layer = Layer(32, 32)
    layer.step = STEPS[name]
    check(layer, rand(6, 32), precision="fp16", wide=False, tolerance=3e-3, unfused=False)
