"""Metal's rules, on any adapter: finite arithmetic, 31 buffer slots, few passes in an encoder."""

import re

import numpy as np
import pytest
import torch
from harness import Dyn, assert_matches, exported, load, rand, reference
from torch.nn import functional as F

import delegate
from delegate.runtime.backends import python_api

LOWEST = torch.finfo(torch.float32).min


def with_strict_exp(code):
    """Makes `exp` give NaN from an infinity or into one, since fast math allows any result."""
    pieces, start = [], 0
    for call in re.finditer(r"\bexp\(", code):
        end, depth = call.end(), 1
        while depth:
            depth, end = depth + {"(": 1, ")": -1}.get(code[end], 0), end + 1
        whole, operand = code[call.start() : end], code[call.end() - 1 : end]
        pieces += [code[start : call.start()], f"({whole} + {whole} * naught + {operand} * naught)"]
        start = end
    code = "".join(pieces) + code[start:] + "\nvar<private> naught: f32;"
    return re.sub(r"\bfn main\([^{]*\{", r"\g<0> naught = f32(id.z);", code)


@pytest.fixture(scope="module")
def strict_device(request_device):
    native = request_device()
    program = delegate.load(exported(torch.neg, rand(2)), device=native)
    program._open().device.gpu._adapted = with_strict_exp
    yield native
    del program  # it has kept the device's wrapper alive


def on_strict_device(content, native, routes=(), **caps):
    return load(delegate.load(content, device=native), routes, **caps)


def softmaxes(x):
    return x.softmax(-1), x.log_softmax(-1), x.sigmoid(), F.silu(x.clamp(min=-1e30)), x.exp()


def test_softmax_and_activations_keep_infinities_out_of_exp(strict_device):
    x = torch.randn(4, 70) * torch.tensor([[1.0], [1], [1], [200]])
    x[0, ::3], x[1, 5:], x[2] = -torch.inf, LOWEST, -torch.inf
    content, expected = exported(softmaxes, x), softmaxes(x)
    assert_matches(on_strict_device(content, strict_device, fast_math=True)(x), expected)
    with pytest.raises(AssertionError):
        assert_matches(on_strict_device(content, strict_device, fast_math=False)(x), expected)


def attend(q, k, mask):
    return F.scaled_dot_product_attention(q, k, k, mask)


@pytest.mark.parametrize(
    "routes", [["attention/16x32-64", "attention/split"], ["attention/decode-split"]], ids=str
)
def test_attention_keeps_infinities_out_of_exp(strict_device, routes):
    q, k, mask = torch.randn(1, 2, 5, 8), torch.randn(1, 2, 150, 8), torch.zeros(5, 150)
    mask[0, :100], mask[1], mask[2], mask[3, 1:] = -torch.inf, -torch.inf, LOWEST, LOWEST
    mask[2, 70:] = -torch.inf
    program = on_strict_device(exported(attend, q, k, mask), strict_device, routes, fast_math=True)
    assert_matches([program(q, k, mask)], [attend(q, k, mask)])


def test_no_shader_needs_more_than_metal_s_buffer_slots(device):
    """The parameters and wgpu's table of sizes take two of the 31."""

    def gathers(index, *tables):
        return torch.cat([table[index] for table in tables]), sum(tables)

    inputs = [torch.tensor([2, 0]), *torch.randn(40, 3, 5)]
    slots = min(29, device.caps.storage_bindings)
    program = load(exported(gathers, *inputs), storage_bindings=slots)
    assert_matches(program(*inputs), reference(gathers, inputs))
    linked = program._executor("forward").workspace.linker._linked.values()
    assert min(slots, 9) <= max(len(each.shader.bindings) for each in linked) <= slots + 1


def test_a_long_profile_keeps_within_metal_s_passes(device, monkeypatch):
    passes, timed = [], python_api.PythonGpu._timed
    monkeypatch.setattr(
        python_api.PythonGpu, "_timed", lambda g, some: passes.append(len(some)) or timed(g, some)
    )

    def chain(x):
        return x.cumsum(0)

    program = load(exported(chain, rand(Dyn(2, 9))))
    program(np.ones(3, np.float32))
    (resized,) = program._executor("forward")._stages[0].recent.values()
    assert len(device.gpu.time([resized.trip.workload.commands] * 1500)) == 1500
    assert max(passes) <= 1024
