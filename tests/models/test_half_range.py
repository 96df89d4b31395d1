"""With precision="fp16", export keeps in float32 whatever float16 would spoil."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, dispatches, rand
from llm.families import CONTEXT, check_logits, on_the_grid, tiny
from random_ranges import Block, check_case, convolved
from torch import nn

import delegate
from delegate.compiler.pipeline import stages
from delegate.export import export, export_llm
from delegate.export.half_range import Ranges
from delegate.ops.ir.caps import Caps

# Every result here must come from the float16 plan.
pytestmark = pytest.mark.filterwarnings("error:.* for float16")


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
def test_a_step_keeps_its_range_in_a_file_without_marks(name, monkeypatch):
    monkeypatch.setattr("delegate.export.api.find_ranges", lambda *args: Ranges())
    layer = Layer(32, 32)
    layer.step = STEPS[name]
    check(layer, rand(6, 32), precision="fp16", wide=False, tolerance=3e-3, unfused=False)


def linear(scale=1, inputs=16, rows=slice(None), columns=slice(None)):
    layer = nn.Linear(inputs, 16, bias=False)
    layer.weight.data[rows, columns] *= scale
    return layer


def batch_norm(variance):
    norm = nn.BatchNorm1d(16, eps=1e-15)
    norm.running_var.fill_(variance)
    return norm


def chain(x, first, second, third, last):
    for layer in (first, second, third):
        x = torch.cat([x, layer(x[..., :16])], -1)
    return last(x)


def looped(x, grow, shrink):
    def body(count, y):
        return count + 1, shrink(grow(y))

    return torch.while_loop(lambda count, y: count < 2, body, (torch.tensor(0), x))[1]


def branched(x, grow, shrink):
    return torch.cond(x[0, 0, 0] > 0, lambda y: shrink(grow(y)), lambda y: y + 1, (x,))


def scaled_attention(x, q, k, v):
    return F.scaled_dot_product_attention(q(x) * 1e-6, k(x), v(x))


def recurrent(x, grow, layer):
    return layer(grow(x))[0]


def pair(scale):
    return linear(scale), linear(1 / scale)


FIRST = slice(1)
MODELS = {
    "large activations": lambda: nn.Sequential(*(linear(s) for s in (1e3, 1e3, 1e-3, 1e-3))),
    "tiny activations": lambda: nn.Sequential(*(linear(s) for s in (1e-2, 1e-2, 1e-2, 1e3))),
    "a tiny channel": lambda: nn.Sequential(
        linear(1e-7, rows=FIRST), nn.ReLU(), linear(1e7, columns=FIRST)
    ),
    "steep saturation": lambda: nn.Sequential(linear(300), Block(torch.sin), linear()),
    "a large folded weight": lambda: Block(
        lambda x, *layers: convolved(x * 1e-3, *layers),
        nn.Conv1d(16, 16, 1, bias=False),
        batch_norm(1e-12),
    ),
    "a tiny folded weight": lambda: Block(
        lambda x, *layers: convolved(x * 2e3, *layers),
        nn.Conv1d(16, 16, 1, bias=False),
        batch_norm(1e11),
    ),
    "siblings": lambda: Block(
        lambda x, a, b, c: c(a(x * 100) * b(x * 100)), linear(), linear(1e4), linear()
    ),
    "equal calls": lambda: Block(
        lambda x, a, b: b(a(x * 100)) + b(a(x * 100) * 2), linear(1e4), linear()
    ),
    "a concat chain": lambda: Block(chain, linear(), linear(), linear(2e5), linear(1, 64)),
    "a loop": lambda: Block(looped, *pair(2e5)),
    "the other branch": lambda: Block(branched, *pair(2e5)),
    "a scale before attention": lambda: Block(scaled_attention, linear(2e5), linear(), linear()),
    "a recurrent layer": lambda: Block(recurrent, linear(2e5), nn.RNN(16, 16, 1, "relu")),
}


def assert_near(found, expected, tolerance=1e-2):
    assert abs(found - expected.numpy(force=True)).max() <= tolerance * expected.abs().max()


@pytest.mark.parametrize("name", MODELS)
def test_export_finds_what_needs_float32(name):
    torch.manual_seed(0)
    model, x = MODELS[name]().eval().requires_grad_(False), torch.randn(2, 4, 16)
    with export(model, (x,), precision="fp16", fallback=False) as program:
        for inputs in (x, -x):
            assert_near(program(inputs.numpy()), model(inputs))


def rounding(program):
    """For each product and attention, whether it may round its operands."""
    *_, (_, schedule), _ = stages(program._traces["forward"], Caps(), {})
    kernels = [job.node.primitive for job in schedule.jobs() if job.node]
    return [kernel.half_operands for kernel in kernels if hasattr(kernel, "half_operands")]


@pytest.mark.parametrize("fused", [True, False])
def test_a_mask_s_huge_fill_costs_no_float16(fused):
    def attended(x, q, k, v, out):
        mask = (torch.arange(4) > 2) * torch.finfo().min + q(x)[..., :4]
        if fused:
            return out(F.scaled_dot_product_attention(q(x), k(x), v(x), mask))
        return out((q(x) @ k(x).mT / 4 + mask).softmax(-1) @ v(x))

    model, x = Block(attended, *(linear() for _ in range(4))).eval(), torch.randn(2, 4, 16)
    with export(model, (x,), precision="fp16") as program:
        assert rounding(program) == [True] * 3
        assert_near(program(x.numpy()), model(x))


def test_a_wide_op_keeps_its_float16_weights():
    model, x = nn.Sequential(linear(1e4), linear(1e-2)).eval(), torch.randn(2, 4, 16) * 100
    with export(model, (x,), precision="fp16") as program:
        made = dispatches(program, [x])
        assert {str(d.writes[0].dtype) for d in made} == {"float32"}
        assert {str(s.dtype) for s in program._executor("forward").lasting()} == {"float16"}


def test_a_steep_first_layer_costs_no_later_layer_and_no_lossless_weight():
    torch.manual_seed(0)
    later = [linear(1.7) for _ in range(5)]
    model = nn.Sequential(linear(500), Block(torch.sin), Block(lambda x: x * 2e3), *later)
    model, x = model.half().float().eval(), torch.randn(2, 4, 16)
    with export(model, (x,), precision="fp16") as program:
        assert_near(program(x.numpy()), model(x))
        assert rounding(program) == [False] + [True] * 5
        assert {str(s.dtype) for s in program._executor("forward").lasting()} == {"float16"}


def test_special_tokens_are_tried_though_the_example_lacks_them():
    model = nn.Sequential(nn.Embedding(500, 16), linear(300), linear()).eval()
    model[0].weight.data[2] *= 1e3
    with export(model, (torch.full((2, 8), 77),), precision="fp16") as program:
        tokens = torch.arange(16).view(2, 8)
        assert_near(program(tokens.numpy()), model(tokens))


def gemma(values=1):
    """The first layer's MLP lifts the residual to about a million."""
    model = on_the_grid(tiny("gemma", head_dim=16))
    model.model.layers[0].mlp.up_proj.weight.data *= 2**5
    model.model.layers[0].mlp.down_proj.weight.data *= 2**13
    model.model.layers[1].self_attn.v_proj.weight.data *= values
    return model.requires_grad_(False)


def test_a_residual_past_65504_through_export():
    model, tokens = gemma(), torch.randint(300, (2, 1, 9))
    assert model(tokens[1], output_hidden_states=True).hidden_states[1].abs().max() > 65504
    with export(model, (tokens[0],), precision="fp16") as program:
        assert_near(program(tokens[1].numpy()).logits, model(tokens[1]).logits, 3e-2)
        assert rounding(program).count(False) <= 2


def test_a_residual_and_a_cache_past_65504_through_export_llm():
    model = gemma(values=2**16)
    with export_llm(model, CONTEXT) as program:
        check_logits(model, program, 3e-2, [(0, 3), (3, 1)])
        caches = [str(state.dtype) for state, _ in program._traces["forward"].states]
        assert caches == ["float16"] * 3 + ["float32"]
        assert rounding(program).count(False) <= 5


def test_a_cache_that_overflows_raises(monkeypatch):
    monkeypatch.setattr("delegate.export.llm.api.find_wide_calls", lambda *args: Ranges())
    model = tiny("llama", num_hidden_layers=1)
    model.model.layers[0].self_attn.v_proj.weight.data *= 1e6
    model.model.layers[0].self_attn.o_proj.weight.data *= 1e-6
    program = export_llm(model, CONTEXT, None)
    with program, pytest.raises(delegate.InputError, match=r"float16 cache.*reset"):
        delegate.run(program, [[[5]], [0]])


@pytest.mark.parametrize("seed", range(8))
def test_random_ranges(seed):
    assert check_case(seed).startswith("matched")
