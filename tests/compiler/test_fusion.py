"""Each case is checked fused and unfused, and must take exactly `count` dispatches."""

import itertools
import math

import pytest
import torch
from harness import Dyn, check, dispatches, draw, exported, load, rand, reference
from torch import nn
from torch.nn import functional as F

B, S = Dyn(1, 3), Dyn(1, 21)


class With(nn.Module):
    """A function of some layers and of the inputs."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        for name, tensor in self.state_dict().items():
            if "running" in name:
                tensor.uniform_(0.5, 1.5)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def heads(x):
    return x.unflatten(-1, (2, 8)).transpose(1, 2)


def rms_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * 1.5


def layer_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt((centred**2).mean(-1, keepdim=True) + 1e-5) + 2


def layer_norm_by_variance(x):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, False, True) + 1e-5).sqrt()


def rotary(x, cos, sin):
    return x * cos + torch.cat([-x[..., 6:], x[..., :6]], -1) * sin


def gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def attention(q, k, v, bias):
    return (q @ k.transpose(-1, -2) / 3 + bias).softmax(-1) @ v


def filled_attention(q, k, v, bias):
    scores = ((q * 0.3) @ k.transpose(-1, -2)).masked_fill(bias > 0.5, -math.inf)
    return scores.softmax(-1) @ v


def decomposed_attention(q, k, v, bias):
    scores = (q * 0.5) @ (k.transpose(-1, -2) * 0.5) + torch.where(bias > 0.5, -math.inf, 0.0)
    hidden = torch.logical_not(torch.logical_not(scores == -math.inf).any(-1, True))
    return torch.where(hidden, torch.zeros_like(scores), scores.softmax(-1)) @ v


def self_attention(q, k, v, out, x):
    mixed = F.scaled_dot_product_attention(heads(q(x)), heads(k(x)), heads(v(x)))
    return x + out(mixed.transpose(1, 2).flatten(2))


def bottleneck(first, norm, second, x):
    return F.relu(second(F.relu(norm(first(x)))) + x)


QKV = [rand(B, 2, S, 8)] * 3 + [rand(S, S)]
CASES = {
    "pointwise_chain": (
        lambda: lambda x, y: (x * y).sigmoid() + x.t().t() - 1,
        [rand(B, 5)] * 2,
        1,
    ),
    "dead_code": (lambda: lambda x: [x.softmax(0) @ x.t(), x + 1][1], [rand(B, 5)], 1),
    "constants": (
        lambda: With(lambda w, x: x * (w.weight.exp() @ w.weight).sum(0), nn.Linear(5, 5)),
        [rand(B, 5)],
        1,
    ),
    "linear_epilogue": (
        lambda: With(lambda f, x: gelu(f(x)) * 0.5 + x, nn.Linear(8, 8)),
        [rand(B, S, 8)],
        1,
    ),
    "permuted_epilogue": (
        lambda: With(lambda f, x: heads(f(x)).tanh(), nn.Linear(8, 16)),
        [rand(B, S, 8)],
        1,
    ),
    "swiglu": (
        lambda: With(
            lambda g, u, d, x: d(F.silu(g(x)) * u(x)),
            nn.Linear(8, 12),
            nn.Linear(8, 12, False),
            nn.Linear(12, 8),
        ),
        [rand(B, S, 8)],
        2,  # the last product is narrow, so the gate is its prologue
    ),
    "rotary": (lambda: rotary, [rand(B, 2, S, 12), rand(S, 12), rand(S, 12)], 1),
    "scaled_queries": (
        lambda: lambda q, k, v: F.scaled_dot_product_attention(q * 0.3, k / 2, v),
        QKV[:3],
        1,
    ),
    "rms_norm": (lambda: rms_norm, [rand(B, S, 24)], 1),
    "layer_norm": (lambda: layer_norm, [rand(B, S, 24)], 1),
    "layer_norm_by_variance": (lambda: layer_norm_by_variance, [rand(B, 24)], 1),
    "attention": (lambda: attention, QKV, 1),
    "filled_attention": (lambda: filled_attention, QKV, 1),
    "decomposed_attention": (lambda: decomposed_attention, QKV, 1),
    "self_attention": (
        lambda: With(self_attention, *(nn.Linear(16, 16) for _ in range(4))),
        [rand(B, S, 16)],
        3,
    ),
    "embeddings": (
        lambda: With(
            lambda e, n, ids: n(e(ids) + e(ids.flip(1))), nn.Embedding(10, 8), nn.LayerNorm(8)
        ),
        [rand(B, S, dtype=torch.int64, low=0)],
        1,
    ),
    # The first dispatch makes the input channels-last.
    "bottleneck": (
        lambda: With(bottleneck, nn.Conv2d(8, 4, 3, 1, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 8, 1)),
        [rand(2, 8, 5, 6)],
        3,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_fusion(name):
    make, specs, count = CASES[name]
    check(make(), *specs, count=count)


NEAR_MISSES = {
    "norm_of_another_tensor": lambda x: x * torch.rsqrt((x + 1).pow(2).mean(-1, True) + 1e-6),
    "centred_on_another_dim": lambda x: rms_norm(x - x.mean(0, keepdim=True)),
    "mean_without_keepdim": lambda x: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-6),
    "softmax_over_queries": lambda x: (x @ x.t()).softmax(0) @ x,
    "weights_are_a_result": lambda x: ((w := (x @ x.t()).softmax(1)) @ x, w),
    "small_fill": lambda x: (x @ x.t()).masked_fill(x > 0, -1.0).softmax(1) @ x,
    "mask_before_scale": lambda x: ((x @ x.t() + x) * 0.25).softmax(1) @ x,
    "product_read_twice": lambda x: ((y := x @ x).relu(), y.t() + y),
}


def test_near_misses_stay_right():
    check(lambda x: [function(x) for function in NEAR_MISSES.values()], rand(6, 6), unfused=False)


def test_batch_norm_is_not_folded_into_a_convolution_with_other_readers():
    model = With(
        lambda conv, norm, x: norm(y := conv(x)) + y, nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)
    )
    check(model, rand(1, 4, 1, 1), count=1)


def test_dispatches_run_in_dependency_order():
    model = With(lambda a, b, x: b(a(x).softmax(-1)).sum(-1), nn.Linear(8, 8), nn.Linear(8, 8))
    x = torch.randn(3, 8)
    made = dispatches(load(exported(model, x)), [x])
    assert [d.launch.route.split("/")[0] for d in made] == [
        "matmul",
        "normalize",
        "matmul",
        "reduce",
    ]
    for earlier, later in itertools.pairwise(made):
        assert set(earlier.writes) <= set(later.reads)


@pytest.mark.parametrize("f16", [True, False], ids=["as_the_device_is", "without_the_feature"])
def test_fp16_stores_halves_and_keeps_the_interface(f16, device):
    layers = [nn.Linear(64, 64) for _ in range(4)]
    model, x = With(self_attention_of_64, *layers).eval(), torch.randn(2, 40, 64)
    program = load(exported(model, x, precision="fp16"), f16=f16 and device.caps.f16)
    made = dispatches(program, [x])
    assert [str(d.writes[0].dtype) for d in made] == ["float16", "float16", "float32"]
    got, (want,) = program(x.numpy()), reference(model, [x])
    assert got.dtype == "float32" and abs(got - want.numpy()).max() < 3e-3 * want.abs().max()


def self_attention_of_64(q, k, v, out, x):
    return x + out(F.scaled_dot_product_attention(q(x), k(x), v(x)))


def test_fp16_leaves_rotary_angles_and_masks_in_float32():
    def angles(layer, x, positions):
        frequencies = 1e-4 ** torch.linspace(0, 1, 64)
        lowest = (positions[:, :1] > 0) * torch.finfo(torch.float32).min
        return (positions @ frequencies[None]).cos(), (layer(x) + lowest).softmax(-1)

    model, positions = With(angles, nn.Linear(64, 64)).eval(), torch.arange(4000.0, 4040)[:, None]
    check(
        model, rand(40, 64), positions, precision="fp16", wide=False, tolerance=3e-3, unfused=False
    )


def test_an_update_that_covers_everything_keeps_its_source():
    def overwrite(x):
        return torch.select_scatter(x.cumsum(1) + 1, x.softmax(1)[0], 0, 0)

    check(overwrite, rand(1, 8))


def test_transpositions_are_copied_in_tiles():
    def transposed(x, y):
        first = x.permute(0, 3, 1, 2)
        return first.half(), (x.mT + 1)[:, 1:], first.long(), y.T + y.T.flip(0), y[::2].T * 2

    check(transposed, rand(2, Dyn(3, 40), 48, 24), rand(Dyn(3, 1100), 64), wide=False)


class DenseBlock(nn.Module):
    def __init__(self, nested, reads_early_ones=False):
        super().__init__()
        self.nested, self.reads_early_ones = nested, reads_early_ones
        self.layers = nn.ModuleList(nn.Conv2d(4 + 4 * i, 4, 3, padding=1) for i in range(5))

    def forward(self, x):
        pieces, joined = [x], [x]
        for layer in self.layers:
            pieces.append(layer(joined[-1].tanh()))
            joined.append(torch.cat([joined[-1], pieces[-1]] if self.nested else pieces, 1))
        return joined[::-1] if self.reads_early_ones else joined[-1]


@pytest.mark.parametrize("nested", [False, True])
def test_a_chain_of_concatenations_copies_nothing(nested):
    content, inputs = (
        exported(DenseBlock(nested).eval(), rand(2, 4, 5, 5)),
        draw([rand(2, 4, 5, 5)]),
    )
    with load(content) as program:
        copies = [d for d in dispatches(program, inputs) if d.ops == ["aten.cat.default"]]
        assert len(copies) <= 3  # the first piece, clearing the rest, and the output's order
    check(DenseBlock(nested), rand(Dyn(1, 3), 4, 5, 5))


def test_a_chain_whose_early_parts_are_read_last():
    check(DenseBlock(False, reads_early_ones=True), rand(2, 4, 5, 5))


def test_scaling_and_an_activation_run_in_the_loads_of_a_narrow_product():
    def gated(layer, x):
        x = x.permute(0, 3, 1, 2)
        return layer((x * x.mean((2, 3), keepdim=True)).relu()).permute(0, 2, 3, 1)

    check(With(gated, nn.Conv2d(12, 8, 1)), rand(B, 5, 5, 12), count=2)
