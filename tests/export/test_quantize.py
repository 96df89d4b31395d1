"""`weights="int8"` and `"int4"` give PyTorch's answer on the dequantized weights."""

import copy

import pytest
import torch
from modules import AUTO, Holder, assert_matches, content
from torch import nn

from delegate.export import export
from delegate.export.quantization.rounding import quantize


def dequantized(weight, bits):
    levels, scales = quantize(weight, bits)
    return (levels.reshape(*scales.shape, -1) * scales.float()[..., None]).reshape(weight.shape)


def language_model():
    def forward(self, ids):
        x = self.narrow(self.embed(ids)).relu()
        x = self.widen(x).flatten(0, 1)
        return self.head(torch.addmm(self.shift, x, self.transposed))

    torch.manual_seed(0)
    model = Holder(
        forward,
        embed=nn.Embedding(1001, 64),
        narrow=nn.Linear(64, 50),
        widen=nn.Linear(50, 96),
        transposed=nn.Parameter(torch.randn(96, 64) / 10),
        shift=nn.Parameter(torch.randn(64)),
        head=nn.Linear(64, 1001, bias=False),
    )
    model.head.weight = model.embed.weight
    return model


@pytest.mark.parametrize(("bits", "share"), [(8, 0.31), (4, 0.21)])
def test_layers_match_their_dequantized_weights(bits, share, tmp_path):
    model, ids = language_model(), torch.ones(2, 3, dtype=torch.int64)
    dims = (({0: AUTO, 1: AUTO},),)
    program = export(model, (ids,), dynamic_shapes=dims, weights=f"int{bits}", fallback=False)
    assert len(content(program, tmp_path)) < share * sum(p.nbytes for p in model.parameters())

    rounded = copy.deepcopy(model)
    rounded.embed.weight.data = dequantized(model.embed.weight, bits)
    rounded.narrow.weight.data = dequantized(model.narrow.weight, bits)
    rounded.widen.weight.data = dequantized(model.widen.weight, 8)  # 50 is no whole group
    rounded.transposed.data = dequantized(model.transposed.t(), bits).t()
    for shape in [(1, 1), (3, 21)]:
        assert_matches(program, rounded, torch.randint(1001, shape))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("magnitude", [1e-30, 1e-6, 1, 1e30])
def test_scales_lose_less_than_those_taken_from_the_maximum(bits, magnitude):
    torch.manual_seed(0)
    weight = torch.randn(64, 256)
    groups, top = weight.reshape(-1, 32 if bits == 4 else 256), 2 ** (bits - 1)
    scale = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / (-8 if bits == 4 else 127)
    plain = (groups / scale).round().clamp(-top, top - 1) * scale
    ours = dequantized(weight * magnitude, bits) / magnitude
    assert (ours - weight).square().sum() < (plain - groups).square().sum()


@pytest.mark.parametrize("bits", [4, 8])
def test_rows_of_zeros_stay_zeros(bits):
    weight = torch.randn(4, 64)
    weight[1] = 0
    assert dequantized(weight, bits)[1].eq(0).all()
