"""Layers in GGUF's block types, against PyTorch on what the `gguf` package dequantizes."""

import numpy as np
import pytest
import torch
from block_layers import (
    Mixture,
    Siblings,
    check_blocks,
    export_blocks,
    routed,
    routes_taken,
    with_blocks,
)
from harness import Dyn, Spec, check, exported, load, rand
from torch import nn

import delegate
from delegate.export.llm import routing  # noqa: F401 - defines the torch op
from delegate.ops.kernels.matmul.block_types import BLOCK_TYPES

ROWS = Dyn(1, 70)
IDS = Spec((ROWS, 2), lambda sizes, seed: torch.zeros(sizes, dtype=torch.long))
MIXES = [(("Q4_K", "Q5_K", "Q6_K"), 768), (("Q5_0", "Q8_0", "Q4_1"), 160)]


def test_every_type_keeps_its_exact_values_and_about_its_size():
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            tables = (with_blocks(nn.Embedding(131, 512), kind) for kind in BLOCK_TYPES)
            self.tables = nn.ModuleList(tables)

        def forward(self, rows):
            return [table(rows) for table in self.tables]

    module, rows = Tables(), torch.randperm(131)
    content = export_blocks(module, rows)
    assert len(content) < 1.05 * sum(table.stored.data.nbytes for table in module.tables)
    with load(content) as program:
        for table, got in zip(module.tables, delegate.run(program, [rows.numpy()]), strict=True):
            assert torch.equal(torch.from_numpy(got), table.weight[rows]), table.stored.type_name
            assert torch.equal(table.stored.weight()[rows], table.weight[rows])
        with pytest.raises(delegate.InputError, match="131 is out of range"):
            delegate.run(program, [rows.numpy() + 1])


@pytest.mark.parametrize(("kinds", "width"), MIXES)
def test_siblings_of_several_types_share_a_dispatch_with_their_norm(kinds, width):
    module, specs = Siblings(kinds, width), [rand(ROWS, width)]
    taken, _ = check_blocks(module, specs, ["quantized/vector", "quantized/32x32-128"])
    assert [route for route in taken if route != "pointwise"] == ["quantized/vector"]


def test_one_layer_for_gate_and_up_is_fused_with_its_gate():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.both = with_blocks(nn.Linear(256, 72, bias=False), "Q4_K")

        def forward(self, x):
            up, gate = self.both(x).chunk(2, -1)
            return nn.functional.silu(gate) * up

    routes = ["quantized/vector"]
    assert check_blocks(Gated(), [rand(3, 256)], routes) == [routes]


class AfterNorm(nn.Module):
    """As in Gemma 3: a block's result is normalized, and added to a residual that is read again."""

    def __init__(self, kinds, width):
        super().__init__()
        self.norm, self.layers = nn.RMSNorm(width, 0.5), Siblings(kinds, width)
        nn.init.normal_(self.norm.weight)

    def forward(self, residual, result):
        residual = residual + self.norm(result)
        return torch.cat([self.layers(residual), residual], -1)


def test_a_stored_norm_joins_the_product_after_it():
    module, specs = AfterNorm(("Q5_0", "Q5_0", "Q8_0"), 608), [rand(Dyn(1, 5), 608)] * 2
    routes = ["quantized/vector", "quantized/32x32-128"]
    by_rows, by_tiles = check_blocks(module, specs, routes, storage_bindings=12)
    assert [route for route in by_rows if route != "pointwise"] == ["quantized/vector"]
    assert by_tiles[0] == "normalize/608"


def test_int8_activations_meet_offsets_and_five_bits():
    module, specs = Siblings(("Q4_K", "Q5_0", "Q5_K"), 256), [rand(ROWS, 256)]
    routes = ["quantized/32x32-128-int8"]
    check_blocks(module, specs, routes, 1e-2, "fp16", int8_dots=True, matrix=None)


def test_each_token_meets_its_own_experts():
    module = Mixture("Q4_K", "Q5_0", 256)
    content = export_blocks(module, rand(ROWS, 256), IDS)
    taken = routes_taken(content, module, routed(256), "quantized/vector", 1e-5)
    assert taken == ["quantized/vector"] * 2
    assert "quantized/group" in routes_taken(
        content, module, routed(256), "quantized/32x32-128", 1e-5
    )


@pytest.mark.parametrize(("softmax", "experts"), [("", 7), ("all", 300), ("chosen", 32)])
def test_a_router_picks_as_topk_does(softmax, experts):
    def pick(scores):
        return torch.ops.delegate.top_experts(scores, 4, softmax)

    check(pick, rand(3, experts), unfused=False, wide=False)


@pytest.mark.parametrize("experts", [5, 60, 128, 130, 1024])
def test_of_equal_scores_a_router_takes_the_earlier_and_a_nan_before_all(experts):
    def pick(scores):
        return torch.ops.delegate.top_experts(scores, 5, "")

    scores = torch.randint(-3, 1, (6, experts)).float()
    scores[0], scores[1, -2:], scores[2, 3:] = -torch.inf, torch.nan, -torch.inf
    scores[3:] = torch.randint(experts // 2, (3, experts))
    with load(exported(pick, scores)) as program:
        values, places = delegate.run(program, [scores.numpy()])
    wanted = scores.sort(descending=True, stable=True)
    np.testing.assert_array_equal(places, wanted.indices[:, :5])
    np.testing.assert_array_equal(values, wanted.values[:, :5])
