"""Every route of every template compiles, and fits, under WebGPU's default limits."""

import math
import re
from pathlib import Path

from delegate import shaders
from delegate.compiler.variants import every_variant
from delegate.ops.kernels.attention.tiles import TILES as BLOCKS
from delegate.ops.kernels.matmul.tiles import TILES
from delegate.runtime.devices import open_device
from delegate.runtime.linker import source_of

WORDS = {"vec4f": 4, "vec4u": 4, "vec4i": 4, "vec2u": 2, "vec2f": 2}


def workgroup_bytes(code):
    """wgpu does not check this limit. An element whose type is not known counts as 16 bytes."""
    aliases = dict(re.findall(r"alias (\w+) = (\w+);", code))
    total = 0
    for declared in re.findall(r"var<workgroup> \w+: (.+);", code):
        kind, counts = re.fullmatch(r"(?:array<)+(.+?)((?:, \d+u?>)+)", declared).groups()
        kind, count = aliases.get(kind, kind), math.prod(map(int, re.findall(r"\d+", counts)))
        total += 4 * count * (1 if kind in ("f32", "u32", "i32") else WORDS.get(kind, 4))
    return total


def test_every_variant_compiles(monkeypatch):
    monkeypatch.setenv("DELEGATE_LIMITS", "portable")
    device = open_device()
    assert not device.gpu.features & {"shader-f16", "subgroup"}
    assert device.caps.storage_bindings == 8
    variants = every_variant(device.caps)
    for variant in variants:
        assert workgroup_bytes(variant.shader.code) <= 16384, variant.route
        assert variant.threads <= 256, variant.route
        # Through wgpu, NVIDIA's Vulkan driver misreads these. Software adapters do not.
        assert not re.search(r"array<(vec\d<)?bool", variant.shader.code), variant.route
    device.gpu.pipelines([source_of(variant.shader) for variant in variants])
    folder = Path(shaders.__file__).parent
    names = {path.relative_to(folder).with_suffix("").as_posix() for path in folder.rglob("*.wgsl")}
    templates = {name for name in names if not name.startswith(("parts/", "library/", "custom"))}
    templates -= {"matmul/matrix", "attention/matrix"}  # tests/dawn has those
    templates -= {"calibration"}  # no plan has it; test_calibration.py runs it
    # A new template needs a call that uses it in delegate/compiler/variants.py.
    assert {variant.template for variant in variants} == templates | {"library"}
    fitting = [tile.name for tile in TILES if tile.workgroup_bytes <= 16384 and not tile.half]
    routes = {variant.route.split()[0] for variant in variants}
    assert routes >= {*fitting, *(b.name for b in BLOCKS if b.workgroup_bytes <= 16384)}
