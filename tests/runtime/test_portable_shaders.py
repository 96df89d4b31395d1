"""Every route of every template compiles, and fits, under WebGPU's default limits."""

import re
from pathlib import Path

import torch
from harness import Dyn, exported, rand
from torch.nn import functional as F

import delegate
from delegate import shaders
from delegate.compiler.plan import make_plan
from delegate.compiler.shader import write_shader
from delegate.ops.kernels.attention import BLOCKS
from delegate.ops.kernels.tiles import TILES
from delegate.runtime.devices import open_device
from delegate.runtime.linker import source_of

FRAGMENTS = {"binding", "entry"}  # parts of every shader
WORDS = {"vec4f": 4, "vec4u": 4, "vec4i": 4, "vec2u": 2, "vec2f": 2}


def everything(x, rows, heads, wide_heads, index):
    return [
        (x @ x.t(), x.softmax(1), x.log_softmax(1), F.layer_norm(x, x.shape[1:])),
        [(y.sum(d), y.argmax(d), y.cumsum(d)) for y in (x, rows) for d in (0, 1)],
        (x.sort(1), rows.sort(1), x[:, :4].topk(2), torch.searchsorted(x, x), x > 0),
        (x.scatter_add(1, index, x), x.scatter(1, index, x), x.cummax(1)),
        [F.scaled_dot_product_attention(y, y, y, is_causal=True) for y in (heads, wide_heads)],
    ]


def workgroup_bytes(code):
    """wgpu does not check this limit. An element whose type is not known counts as 16 bytes."""
    aliases = dict(re.findall(r"alias (\w+) = (\w+);", code))
    total = 0
    for kind, count in re.findall(r"var<workgroup> \w+: array<(.+), (\d+)u?>;", code):
        kind = aliases.get(kind, kind)
        total += 4 * int(count) * (1 if kind in ("f32", "u32", "i32") else WORDS.get(kind, 4))
    assert code.count("var<workgroup>") == len(
        re.findall(r"var<workgroup> \w+: array<.+, \d+u?>;", code)
    )
    return total


def test_every_variant_compiles(monkeypatch):
    monkeypatch.setenv("DELEGATE_LIMITS", "portable")
    device = open_device()
    caps, (m, n) = device.caps, (Dyn(2, 5), Dyn(5, 10_000))
    assert not device.gpu.features & {"shader-f16", "subgroup"} and caps.storage_bindings == 8
    specs = [rand(m, n), rand(m, n, dtype=torch.int64), rand(9, Dyn(2, 99), 8), rand(9, 5, 128)]
    content = exported(everything, *specs, rand(m, n, dtype=torch.int64, low=0, high=5))
    trace = delegate.load(content)._traces["forward"]
    fitting = [tile.name for tile in TILES if tile.workgroup_bytes <= 16384 and not tile.half]
    dispatches = []
    for forced in (frozenset(), frozenset(fitting)):
        plan = make_plan(trace, type(caps)(**{**vars(caps), "forced_routes": forced}), {})
        dispatches += [d for segment in plan.segments for d in segment.dispatches]
    written = [write_shader(d, lambda s: 1, caps.binding_bytes, [], True) for d in dispatches]
    for dispatch, shader in zip(dispatches, written, strict=True):
        assert workgroup_bytes(shader.code) <= 16384, dispatch.launch.route
        assert dispatch.launch.threads <= 256, dispatch.launch.route
    device.gpu.pipelines([source_of(shader) for shader in written])
    templates = {path.stem for path in Path(shaders.__file__).parent.glob("*.wgsl")}
    assert {d.launch.template for d in dispatches} == templates - FRAGMENTS
    assert {d.launch.route.split()[0] for d in dispatches} >= {*fitting, BLOCKS[-1].name}
