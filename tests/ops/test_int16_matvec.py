"""The quantized matvec on packed dot products, whose activations have 16 bits."""

import math

import numpy as np
import pytest
import torch
from block_layers import Mixture, Siblings, check_blocks, export_blocks, routed, routes_taken
from harness import Dyn, Spec, dispatches, exported, load, rand
from test_block_matmul import AfterNorm
from test_quantized_matmul import linear

import delegate
from delegate.ops.kernels.matmul.quantized_tiles import STRIPS
from delegate.selftest.cases import with_caps
from delegate.selftest.graph import Graph

ROUTES = [strip.name for strip in STRIPS if strip.int16]
NARROWEST, WIDEST = ROUTES[0], ROUTES[-1]
EXACT = 1e-4  # without their low digits, the activations are a hundred times as far off
STORED_AS_HALF = 2e-3


def run_on(route, content, x):
    with load(content, [route], int8_dots=True) as program:
        assert dispatches(program, [x])[-1].launch.work.cost == route
        return delegate.run(program, [x.numpy()])[0]


@pytest.mark.parametrize(("bits", "width"), [(4, 4128), (8, 96)])
def test_every_strip_on_rows_that_end_within_a_chunk(bits, width):
    layer, x = linear(width, 70, bits, bias=True), torch.randn(2, width)
    content = exported(layer, x, weights=f"int{bits}", precision="fp16")
    want = layer(x).detach().numpy()
    for route in ROUTES if bits == 4 else [WIDEST]:
        np.testing.assert_allclose(run_on(route, content, x), want, atol=EXACT * abs(want).max())


@pytest.mark.parametrize(
    ("kinds", "width"), [(("Q4_K", "Q5_K", "Q6_K"), 1280), (("Q5_0", "Q8_0", "Q4_1"), 160)]
)
def test_every_block_type(kinds, width):
    module, specs = Siblings(kinds, width), [rand(Dyn(1, 3), width)]
    check_blocks(module, specs, [NARROWEST], STORED_AS_HALF, "fp16", int8_dots=True)


def test_after_a_stored_norm():
    module, specs = AfterNorm(("Q4_0",) * 3, 1056), [rand(Dyn(1, 3), 1056)] * 2
    caps = {"int8_dots": True, "storage_bindings": 12}
    (taken,) = check_blocks(module, specs, [NARROWEST], STORED_AS_HALF, "fp16", **caps)
    assert [route for route in taken if route != "pointwise"] == ["quantized/vector"]


def test_experts():
    module, tokens = Mixture("Q4_K", "Q5_0", 256), Dyn(1, 5)
    ids = Spec((tokens, 2), lambda sizes, seed: torch.zeros(sizes, dtype=torch.long))
    content = export_blocks(module, rand(tokens, 256), ids, precision="fp16")
    routes_taken(content, module, routed(256, (1, 5)), NARROWEST, STORED_AS_HALF, int8_dots=True)


def test_bytes_whose_high_nibble_comes_first(device):
    graph = Graph(True)
    x, codes = graph.random(1, 64), graph.integers(16, 12, 64, dtype=np.uint8)
    args = graph.input(x), graph.weight(codes[:, ::2] << 4 | codes[:, 1::2])
    scales = graph.weight(np.ones(12, np.float32))
    y = graph.call("et_vk.linear_qcs4w.default", (*args, scales), (1, 12))
    forced = with_caps(device, forced_routes=frozenset([NARROWEST]), int8_dots=True)
    with graph.program(y, forced) as program:
        (got,), want = delegate.run(program, graph.example), x @ (codes - 8.0).T
        assert dispatches(program, [torch.tensor(x)])[-1].launch.work.cost == NARROWEST
    np.testing.assert_allclose(got, want, atol=EXACT * abs(want).max())


def test_extreme_rows():
    layer, x = linear(64, 40), torch.randn(8, 64)
    layer.weight.data[:, 5] = 0
    content = exported(layer, x, weights="int4", precision="fp16")
    x[0], x[1, 7], x[2, 9], x[3, 5] = 0, math.nan, math.inf, 300  # the last is an outlier
    x[4:] *= torch.tensor([[1e-25], [1e-6], [1e6], [1e30]])
    got, want = run_on(NARROWEST, content, x), layer(x).detach().numpy()
    assert not got[0].any() and np.isnan(got[1]).all() and not np.isfinite(got[2]).any()
    for row, tolerance in [(3, 1e-2), *((row, EXACT) for row in range(4, 8))]:
        np.testing.assert_allclose(got[row], want[row], atol=tolerance * abs(want[row]).max())


@pytest.mark.parametrize("rows", [1, 40])
def test_an_op_that_meets_a_huge_outlier_at_export_rounds_nothing(rows):
    layer, x = linear(64, 40), torch.randn(rows, 64)
    layer.weight.data[:, 5], x[:, 5] = 0, 3e4
    with load(exported(layer, x, weights="int4", precision="fp16"), int8_dots=True) as program:
        (got,), want = delegate.run(program, [x.numpy()]), layer(x).detach().numpy()
    np.testing.assert_allclose(got, want, atol=EXACT * abs(want).max())


def test_float32_keeps_its_activations():
    layer, x = linear(64, 40), torch.randn(1, 64)
    with load(exported(layer, x, weights="int4"), ROUTES, int8_dots=True) as program:
        assert not dispatches(program, [x])[-1].launch.options["int16"]
