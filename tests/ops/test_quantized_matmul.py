"""Layers with 4-bit and 8-bit weights, against PyTorch on the same dequantized weights."""

import math

import numpy as np
import pytest
import torch
from harness import Dyn, check, dispatches, draw, exported, load, poison, rand, reference
from torch import nn

import delegate
from delegate.ops.kernels.matmul.quantized_tiles import TILES

ROWS = Dyn(1, 70)


def linear(inputs, outputs, bits=4, bias=False):
    """Its weights lie on the quantizer's grid, so it is its own reference."""
    layer, top = nn.Linear(inputs, outputs, bias), 2 ** (bits - 1)
    levels = torch.randint(
        1 - top, top, (outputs * inputs // 32, 32) if bits == 4 else (outputs, inputs)
    )
    levels[:, 0] = -8 if bits == 4 else 127
    scales = torch.randint(1, 8, (len(levels), 1)) / (32 * top)
    layer.weight.data = (levels * scales).reshape(outputs, inputs)
    return layer


class TransformerLayer(nn.Module):
    """A transformer's layer, less the attention."""

    def __init__(self, activation, bits=4, width=96, hidden=160):
        super().__init__()
        self.activation = activation
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-5) for _ in range(2))
        for norm in self.norms:
            nn.init.normal_(norm.weight)
        self.q, self.k = linear(width, width, bits), linear(width, 36, bits)
        self.gate, self.up = linear(width, hidden, bits), linear(width, hidden, bits)
        self.down = linear(hidden, width, bits)

    def forward(self, x):
        normed = self.norms[0](x)
        q, k = self.q(normed), self.k(normed)
        normed = self.norms[1](x)
        return x + self.down(self.activation(self.gate(normed)) * self.up(normed)), q, k


def routes(device, int8):
    fitting = (tile for tile in TILES if tile.workgroup_bytes <= device.caps.workgroup_bytes)
    return ["quantized/vector", *(tile.name for tile in fitting if tile.int8 == int8)]


@pytest.mark.parametrize("bits", [4, 8])
def test_every_float_route(device, bits):
    layer = linear(160, 70, bits, bias=True)
    check(layer, rand(ROWS, 160), weights=f"int{bits}", routes=routes(device, False), unfused=False)


@pytest.mark.parametrize(
    ("inputs", "outputs"), [(32, 33), (576, 5), (2080, 1), (9000 // 32 * 32, 9)]
)
def test_one_row_of_any_length(inputs, outputs):
    x = rand(1, inputs, low=-0.3, high=0.3)
    check(linear(inputs, outputs), x, weights="int4", count=1, unfused=False)


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.GELU("tanh"), lambda x: x * x.sigmoid()])
def test_norms_gates_and_residuals_fuse(activation):
    content = exported(TransformerLayer(activation).eval(), rand(1, 96), weights="int4")
    with load(content) as program:
        made = [d.launch.route for d in dispatches(program, draw([rand(1, 96)]))]
    assert sorted(made) == ["pointwise", *["quantized/vector"] * 3]  # that copies q and k out


@pytest.mark.parametrize("bits", [4, 8])
def test_a_fused_block_matches(bits):
    # Its sizes take the vector route and a tile.
    check(
        TransformerLayer(nn.SiLU(), bits),
        rand(1, ROWS, 96),
        weights=f"int{bits}",
        unfused=bits == 4,
    )


def test_plans_that_reach_joined_layers_in_another_order_share_them():
    with load(exported(TransformerLayer(nn.SiLU()).eval(), rand(1, 96), weights="int4")) as program:
        inputs = [np.ones((1, 96), np.float32)]
        q, k = delegate.run(program, inputs, outputs=[1, 2])
        before = program._open().persistent.nbytes
        np.testing.assert_equal(delegate.run(program, inputs, outputs=[2, 1]), [k, q])
        assert program._open().persistent.nbytes == before


def test_what_is_read_twice_is_not_fused_away():
    class Shared(TransformerLayer):
        def forward(self, x):
            normed = self.norms[0](x)
            gate = self.gate(normed)
            return (
                self.activation(gate) * self.up(normed),
                gate,
                self.q(self.norms[1](x)[-1]),
                normed,
            )

    check(Shared(nn.ReLU()), rand(3, 96), weights="int4", unfused=False)


def test_int8_activations_on_every_tile(device):
    class Gated(TransformerLayer):
        def forward(self, x):
            normed = self.norms[0](x)
            return self.activation(self.gate(normed)) * self.up(normed)

    block, specs = Gated(nn.SiLU(), hidden=76).eval(), [rand(ROWS, 96)]
    content = exported(block, *specs, weights="int4", precision="fp16")
    (x,) = draw(specs)
    x[3] = 0
    x[5, 7] = math.nan
    wanted = [y.numpy() for y in reference(block, [x])]
    for route in routes(device, True)[1:]:
        with load(content, [route], int8_dots=True, matrix=None) as program:
            poison(program)
            for got, want in zip(delegate.run(program, [x.numpy()]), wanted, strict=True):
                np.testing.assert_allclose(got, want, atol=2e-2 * np.nanmax(np.abs(want)))
            assert route in {d.launch.route for d in dispatches(program, [x])}


def test_an_outlier_does_not_coarsen_its_neighbours():
    layer, x = linear(64, 40).eval(), torch.randn(20, 64)
    layer.weight.data[:, 5::32] = 0
    x[torch.arange(20), 5 + 32 * (torch.arange(20) % 2)] = 60
    with load(
        exported(layer, x, weights="int4", precision="fp16"), int8_dots=True, matrix=None
    ) as program:
        (got,), (want,) = delegate.run(program, [x.numpy()]), reference(layer, [x])
        assert dispatches(program, [x])[-1].launch.route.endswith("int8")
    np.testing.assert_allclose(got, want, atol=1e-2 * want.abs().max().item())


@pytest.mark.parametrize("weights", [None, "int4"])
def test_rows_that_are_in_no_memory(weights):
    class Filled(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = linear(64, 36)

        def forward(self, x):
            return self.layer(x.new_full((x.shape[0], 64), 0.5))

    check(Filled(), rand(Dyn(1, 14)), weights=weights, unfused=False)
