"""Every subgroup-matrix route against PyTorch.

Operands are exact in float16 wherever that can be arranged. Sums are in float32, so the results
must then match to float32's own tolerance.
"""

import math
from dataclasses import asdict
from pathlib import Path

import jinja2
import pytest
import torch
import torch.nn.functional as F
from harness import (
    Dyn,
    Spec,
    assert_matches,
    dispatches,
    draw,
    exported,
    load,
    poison,
    reference,
    to_numpy,
)
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

import delegate
from delegate.ops.ir.caps import MatrixShape
from delegate.ops.kernels.attention.tiles import MATRIX_TILES as ATTENTION_TILES
from delegate.ops.kernels.matmul import kernel as float_kernel
from delegate.ops.kernels.matmul import quantized as quantized_kernel
from delegate.ops.kernels.matmul.matrix_tiles import (
    MATRIX_TILES,
    QUANTIZED_MATRIX_TILES,
    MatrixTile,
    usable_matrix_tiles,
)
from delegate.shaders import render

ROUNDED = 3e-3  # where an operand is computed on the way, as attention's weights are


def halves(*shape, scale=1.0):
    return Spec(
        shape, lambda sizes, seed: (scale * torch.randn(sizes, generator=seed)).half().float()
    )


def exact(module):
    for parameter in module.parameters():
        parameter.data = parameter.data.half().float()
    return module.eval()


def quantized(inputs, outputs, bits):
    """Its weights lie on the quantizer's grid."""
    layer, top = nn.Linear(inputs, outputs), 2 ** (bits - 1)
    groups = (outputs * inputs // 32, 32) if bits == 4 else (outputs, inputs)
    levels = torch.randint(1 - top, top, groups)
    levels[:, 0] = -8 if bits == 4 else 127
    layer.weight.data = (levels * torch.randint(1, 8, (len(levels), 1)) / (32 * top)).view(
        outputs, inputs
    )
    return layer.eval()


def check(function, *specs, routes=(), tolerance=1e-4, caps=None, weights=None):
    """Each of `routes` is a tuple of names to force. The first must run, as must a matrix route."""
    content = exported(function, *specs, precision="fp16", weights=weights)
    varies = any(isinstance(n, Dyn) for spec in specs if isinstance(spec, Spec) for n in spec.shape)
    calls = [draw(specs, step) for step in range(3 if varies else 1)]
    wanted = [reference(function, inputs, wide=False) for inputs in calls]
    for forced in routes or [()]:
        with load(content, forced, **caps or {}) as program:
            for inputs, want in zip(calls, wanted):
                poison(program)
                got = delegate.run(program, [to_numpy(x) for x in inputs])
                assert_matches(got, want, tolerance, f"{forced} at {inputs[0].shape}")
            ran = [d.launch.route.split()[0] for d in dispatches(program, calls[0])]
            assert any("matrix" in route for route in ran) and {*forced[:1]} <= {*ran}, ran


@pytest.fixture
def fitted(tile, device, monkeypatch):
    """The caps to run a tile with. The largest pass Mesa's 32 KiB of workgroup memory, so there
    they take shorter steps along K, and are laid out as for subgroups of 32."""
    if usable_matrix_tiles(device.caps, [tile]):
        return {}
    shorter = type("Shorter", (MatrixTile,), {"name": tile.name})
    tiles = (shorter(**asdict(tile) | {"BK": tile.BK // 2}),)
    monkeypatch.setattr(float_kernel, "MATRIX_TILES", tiles)
    monkeypatch.setattr(quantized_kernel, "QUANTIZED_MATRIX_TILES", tiles)
    least, most = device.caps.matrix.subgroup_sizes
    return {"matrix": device.caps.matrix._replace(subgroup_sizes=(least, max(most, 32)))}


@pytest.mark.parametrize("tile", MATRIX_TILES, ids=lambda tile: tile.name)
def test_every_tile_with_ragged_edges(tile, fitted):
    layer = exact(nn.Sequential(nn.Linear(2 * tile.BK + 9, tile.BN + 5), nn.ReLU()))
    rows = Dyn(tile.BM - 1, tile.BM + 1)
    check(layer, halves(rows, 2 * tile.BK + 9), routes=[(tile.name,)], caps=fitted)


@pytest.mark.parametrize("tile", QUANTIZED_MATRIX_TILES, ids=lambda tile: tile.name)
def test_every_quantized_tile_with_ragged_edges(tile, fitted):
    inputs = 2 * tile.BK + 32
    layer = quantized(inputs, tile.BN + 6, 4)
    check(layer, halves(tile.BM + 1, inputs), routes=[(tile.name,)], caps=fitted, weights="int4")


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_layers_with_a_norm_a_gate_and_split_k(bits):
    class Mlp(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.down = nn.RMSNorm(96, 1e-5), quantized(160, 96, bits)
            self.gate, self.up = quantized(96, 160, bits), quantized(96, 160, bits)
            self.gate.bias = self.up.bias = None
            nn.init.uniform_(self.norm.weight, 0.2, 0.6)

        def forward(self, x):
            return x + self.down(F.silu(self.gate(y := self.norm(x))) * self.up(y))

    routes = [(), ("matmul/sum", "matmul/split")]
    check(
        Mlp().eval(), halves(Dyn(1, 70), 96), routes=routes, weights=f"int{bits}", tolerance=ROUNDED
    )


def test_split_k_and_batches_whose_every_size_varies():
    k = Dyn(1, 300)
    specs = halves(2, Dyn(1, 9), k), halves(2, k, Dyn(1, 37))
    check(lambda a, b: (a @ b).tanh(), *specs, routes=[(), ("matmul/sum", "matmul/split")])


def test_nan_and_infinity_stay_in_their_rows():
    x = torch.randn(5, 20).half().float()
    x[2, 19], x[4, 0] = math.nan, math.inf
    check(exact(nn.Linear(20, 17)), x)


CONVOLUTIONS = {
    "stem": (nn.Conv2d(3, 16, 7, 2, 3), (1, 3, 19, Dyn(7, 20))),
    "padded": (nn.Conv2d(16, 24, 3, padding=2, dilation=2), (Dyn(1, 3), 16, 6, 7)),
    "grouped": (nn.Conv2d(24, 24, 3, padding=1, groups=2), (2, 24, 5, 5)),
    "patches": (nn.Conv2d(3, 20, 4, 4), (2, 3, 8, 12)),
    "3d": (nn.Conv3d(8, 12, 3, (1, 2, 2), 1), (1, 8, 3, 6, 6)),
    "transposed by phases": (nn.ConvTranspose2d(16, 8, 4, 2, 1), (1, 16, 5, 5)),
    "transposed by patches": (nn.ConvTranspose1d(16, 8, 3, 2), (2, 16, 9)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name):
    layer, shape = CONVOLUTIONS[name]
    check(exact(layer), halves(*shape), tolerance=ROUNDED)


def test_layers_that_read_float16_as_it_is():
    layers = nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 8, 3, 2, 1)
    check(exact(nn.Sequential(*layers)), halves(Dyn(1, 3), 8, 9, 9), tolerance=ROUNDED)


def test_float16_tensors_need_no_option_and_float32_stays_float32():
    for dtype in (torch.float16, torch.float32):
        inputs = [torch.randn(40, 40).to(dtype) for _ in range(2)]
        with load(exported(torch.mm, *inputs)) as program:
            got = delegate.run(program, [x.numpy() for x in inputs])
            assert_matches(got, reference(torch.mm, inputs))
            ran = "".join(d.launch.route for d in dispatches(program, inputs))
            assert ("matrix" in ran) == (dtype is torch.float16)


def test_angles_are_not_rounded():
    class Rotary(nn.Module):
        def forward(self, positions):
            return (positions[:, None].float().expand(-1, 8) @ torch.full((8, 16), 0.1237)).sin()

    positions = torch.arange(4000, 4040)
    with load(exported(Rotary(), positions, precision="fp16")) as program:
        assert_matches([program(positions.numpy())], reference(Rotary(), [positions]), 2e-3)


@pytest.mark.parametrize("tile", ATTENTION_TILES, ids=lambda tile: tile.name)
def test_every_attention_tile(tile):
    queries, keys = Dyn(1, tile.queries + 3), Dyn(1, 2 * tile.keys + 5)
    specs = (
        halves(1, 2, queries, 24),
        halves(1, 2, keys, 24),
        halves(1, 2, keys, 20),
        halves(queries, keys),
    )
    check(sdpa, *specs, routes=[(tile.name,)], tolerance=ROUNDED)


def test_causal_attention_with_grouped_and_wide_heads():
    def attend(q, k, v):
        return sdpa(q, k, v, is_causal=True, enable_gqa=True)

    specs = halves(1, 4, 70, 86), halves(1, 2, 150, 86), halves(1, 2, 150, 70)
    check(attend, *specs, routes=[(), ("attention/merge", "attention/split")], tolerance=ROUNDED)


def growing_scores():
    """Later keys score far higher, so the sums are rescaled again and again."""
    q, k, v = (torch.randn(1, 1, n, 16).half().float() for n in (9, 200, 200))
    mask = torch.arange(200.0).expand(9, 200) * torch.linspace(-1, 2, 9)[:, None]
    mask[0], mask[1, :140], mask[2, :70], mask[3, 10:] = (
        -math.inf,
        -math.inf,
        torch.finfo().min,
        -math.inf,
    )
    q[0, 0, 4, 3] = math.nan
    return q, k, v, mask


def test_attention_whose_maximum_keeps_growing():
    check(sdpa, *growing_scores(), tolerance=ROUNDED)


@pytest.mark.parametrize(
    "shape", [(16, 16, 16, "f16"), (8, 16, 16, "f16"), (8, 8, 8, "f32")], ids=str
)
def test_other_devices_shapes(device, monkeypatch, shape):
    """NVIDIA's and AMD's, Intel's and Apple's, with the matrix instructions written out."""
    loaders = (
        jinja2.FileSystemLoader(Path(__file__).with_name("emulated")),
        render._environment.loader,
    )
    emulating = render._environment.overlay(loader=jinja2.ChoiceLoader(loaders), cache_size=400)
    monkeypatch.setattr(render, "_environment", emulating)
    monkeypatch.setattr(render, "_render", render._render.__wrapped__)
    sizes = device.caps.matrix.subgroup_sizes
    caps = {"matrix": MatrixShape(*shape, (sizes[0], max(sizes[1], 32)), is_emulated=True)}
    check(exact(nn.Linear(72, 37)), halves(35, 72), caps=caps)
    for bits in (4, 8):
        check(
            quantized(96, 37, bits),
            halves(35, 96),
            caps=caps,
            weights=f"int{bits}",
            tolerance=ROUNDED,
        )
    check(sdpa, *growing_scores(), caps=caps, tolerance=ROUNDED)
