import math

import pytest
import torch
from harness import Dyn, check, dispatches, draw, exported, load, rand
from torch import nn
from torch.nn import functional as F

from delegate.ops.kernels.matmul.tiles import NARROW, TILES
from delegate.runtime.devices import open_device

N, M = Dyn(1, 9), Dyn(1, 70)

CASES = {
    "vectors": (lambda a, b: (a @ b, b @ b, b @ a.t()), rand(N, 7), rand(7)),
    "broadcast": (torch.matmul, rand(N, 1, 5, 6), rand(3, 6, 7)),
    "every_size_varies": (torch.bmm, rand(2, N, M), rand(2, M, Dyn(1, 37))),
    "transposed": (lambda a, b: a.t() @ b.t(), rand(12, 20), rand(9, 12)),
    "weight_from_input": (F.linear, rand(N, 3, 10), rand(6, 10), rand(6)),
    "addmm": (
        lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=-2),
        *(rand(N, 1), rand(N, 5), rand(5, 3)),
    ),
    "beta_0_ignores_nan": (
        lambda c, a: torch.addmm(c, a, a, beta=0),
        *(torch.full((3,), math.nan), rand(3, 3)),
    ),
    "empty": (lambda a, b: (a @ b, b @ a), rand(3, 0), rand(0, 3)),
    "integers": (torch.matmul, rand(N, 5, dtype=torch.int64), rand(5, 4, dtype=torch.int64)),
    "float16": (torch.matmul, rand(9, 33, dtype=torch.float16), rand(33, 5, dtype=torch.float16)),
}


@pytest.mark.parametrize("name", CASES)
def test_product(name):
    check(*CASES[name], unfused=False)


CAPS = open_device().caps
FITTING = [tile for tile in TILES if tile.workgroup_bytes <= CAPS.workgroup_bytes]


@pytest.mark.parametrize("tile", [t for t in FITTING if not t.half], ids=lambda tile: tile.name)
def test_tile_edges(tile):
    layer = nn.Linear(2 * tile.BK + 1, tile.BN + 1)
    rows = Dyn(max(1, tile.BM - 1), tile.BM + 1)
    check(layer, rand(rows, layer.in_features), routes=[tile.name], unfused=False)


@pytest.mark.parametrize("tile", [t for t in FITTING if t.half and CAPS.f16], ids=lambda t: t.name)
def test_f16_sums_that_overflow_are_computed_again(tile):
    layer = nn.Linear(2 * tile.BK + 1, tile.BN + 1).eval()
    layer.weight.data = (layer.weight.data * 40).half().float()
    x = torch.randn(tile.BM + 1, layer.in_features).half().float()
    content = exported(layer, x, precision="fp16")
    x[1] *= 2**14
    x[-1, 5] = 1e6
    with load(content, [tile.name]) as program:
        assert dispatches(program, [x])[0].launch.route.startswith(tile.name)
        got, want = program(x.numpy()), layer(x).detach().numpy()
    assert (abs(got - want).max(1) <= 5e-3 * abs(want).max(1)).all()


@pytest.mark.parametrize("tile", ["matmul/16x32x64", "matmul/rows-4"])
def test_k_split_over_workgroups(tile):
    layer = nn.Sequential(nn.Linear(700, 21), nn.ReLU())
    check(layer, rand(2, N, 700), routes=[("matmul/sum", "matmul/split", tile)], unfused=False)


def test_nan_stays_in_its_row():
    x = torch.randn(5, 7)
    x[2, 6], x[4, 0] = math.nan, math.inf
    check(nn.Linear(7, 5), x)


def test_a_long_k_in_fp16_stays_within_the_driver_s_loop_budget():
    check(nn.Linear(9000, 128), rand(256, 9000), precision="fp16", tolerance=5e-3, unfused=False)


def test_a_few_rows_by_a_large_transposed_input_copy_only_the_rows():
    specs = rand(Dyn(1, 3), 40), rand(Dyn(1, 300), 40)
    check(lambda query, documents: (query @ documents.T).tanh(), *specs)


@pytest.mark.parametrize(("width", "precision"), [(1203, "fp32"), (2304, "fp16"), (4096, "fp16")])
def test_a_narrow_product_does_the_norm_that_others_read_too(width, precision):
    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.scores = nn.RMSNorm(width), nn.Linear(width, 13)
            nn.init.normal_(self.norm.weight)

        def forward(self, x):
            normed = self.norm(x)
            scores = self.scores(normed)
            return scores, (normed + scores[:, :1]).cumsum(0)

    model, x = Router().eval(), rand(Dyn(1, 3), width)
    options = {"precision": precision, "tolerance": 1e-4 if precision == "fp32" else 5e-3}
    check(model, x, routes=[NARROW.name, (NARROW.name, "matmul/split")], **options)
    with load(exported(model, x, precision=precision), [NARROW.name], cores=1) as program:
        made = [dispatch.launch.route for dispatch in dispatches(program, draw([x]))]
    assert made == [NARROW.name, "scan/serial"]
