"""The integer arithmetic that FXC miscompiles, and the forms that shaders take for it."""

import random
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import check, exported, load, rand

from delegate.runtime.backends.flat_arrays import with_flat_arrays
from delegate.runtime.backends.fxc import adapted, with_hidden_bit_fields
from delegate.runtime.backends.interface import Command, Source
from delegate.selftest import layers
from delegate.selftest.cases import Layer, with_caps

KNOWN = [
    "(x * 6u + 3u) % 4u * 2u",
    "x / 4u % 4u / 2u",
    "((x / 4u) & 3u) / 2u * 16u",
    "(((x * 2u + 2u) & 15u) << 24u) * 64u",
    "((x * 4u) >> 8u) / 4u",
]
OPERANDS = {
    "*": (2, 3, 4, 6, 8, 32),
    "+": (1, 2, 3),
    "/": (2, 4, 12),
    "%": (2, 4, 8, 12),
    "&": (1, 3, 7, 63),
    "<<": (1, 2, 24),
    ">>": (1, 3, 20),
}


def random_expression(seed):
    draw, code = random.Random(seed), "x"
    for operator in draw.choices(list(OPERANDS), k=6):
        code = f"({code} {operator} {draw.choice(OPERANDS[operator])}u)"
    return code


@pytest.mark.parametrize("rewrite", [str, with_hidden_bit_fields], ids=["as it runs", "rewritten"])
def test_masks_shifts_and_remainders(device, rewrite, monkeypatch):
    gpu, expressions = device.gpu, KNOWN + [random_expression(seed) for seed in range(200)]
    if rewrite is not str:
        monkeypatch.setattr(type(gpu), "_adapted", lambda gpu, code: code)
    x = np.random.default_rng(0).integers(2**32, size=(len(expressions), 64), dtype=np.uint32)
    lines = [
        f"{{ let x = data[{64 * i}u + thread]; data[{64 * i}u + thread] = {code}; }}"
        for i, code in enumerate(expressions)
    ]
    shader = f"""
        var<private> unused: array<u32, 1u << 2u>;
        const THREADS = 256u >> 2u;
        @group(0) @binding(0) var<storage, read_write> data: array<u32>;
        @compute @workgroup_size(THREADS)
        fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {{
            {" ".join(lines)}
        }}"""
    (pipeline,) = gpu.pipelines([Source(rewrite(shader), ("storage",))])
    buffer = gpu.buffer(x.nbytes)
    gpu.write(buffer, x.data.cast("B"))
    group = gpu.bind(pipeline, [(buffer, 0, x.nbytes)])
    gpu.submit(gpu.record([], [Command(pipeline, group, 1, 1)], []))
    found = np.frombuffer(gpu.read(buffer), np.uint32).reshape(x.shape)
    for code, values, results in zip(expressions, x, found):
        wanted = eval(re.sub(r"(\d)u", r"\1", code).replace("/", "//"), {"x": values})
        np.testing.assert_array_equal(results, wanted, code)


@pytest.fixture
def rewritten(device, monkeypatch):
    """Compiles as for FXC, and collects the shaders."""
    shaders = []

    def rewrite(gpu, code):
        shaders.append(adapted(code))
        return shaders[-1]

    monkeypatch.setattr(type(device.gpu), "_adapted", rewrite)
    return shaders


def test_generated_shaders_survive_the_rewrite(rewritten):
    check(lambda x: F.pad(x, (1, 2)).flip(0).softmax(1), rand(23, 5))
    assert any("let j = i * fxc_one" in code for code in rewritten)


@pytest.mark.parametrize(
    ("layer", "route"),
    [
        (Layer(layers.quantized, False, (70, 44, 96)), "quantized/64x32-128"),
        (Layer(layers.attention, False, (2, 20, 45, 88)), "attention/16x32-64"),
        (Layer(layers.attention, False, (2, 20, 70, 128)), "attention/16x64-128"),
        (Layer(layers.attention, False, (4, 1, 70, 24, 2)), "attention/decode-2x64"),
    ],
    ids=str,
)
def test_the_short_forms_of_the_tiles(device, rewritten, layer, route):
    assert layer.check(route).outcome(with_caps(device, fxc=True)).passed
    tiles = [code for code in rewritten if re.search(r"for \(var (line|place|j) ", code)]
    assert tiles and not any("array<array" in code for code in tiles)


@pytest.mark.parametrize("length", [300, 3001])
def test_the_short_form_of_argmax(rewritten, length):
    x = torch.randint(200, (3, length), generator=torch.Generator().manual_seed(0)).float()
    program = load(exported(lambda x: x.argmax(1), x), fxc=True)
    np.testing.assert_array_equal(program(x), x.argmax(1))
    assert any("for (var place" in code for code in rewritten)


def test_only_arrays_that_are_always_fully_indexed_are_flattened():
    declared = "var<workgroup> t: array<array<u32, 4>, 2>;"
    flat = with_flat_arrays(f"{declared} t[1][t[0][i]] = s.t; // t")
    inner = "t[u32(0) * 4u + u32(i) * 1u]"
    assert (
        flat == f"var<workgroup> t: array<u32, 8>; t[u32(1) * 4u + u32({inner}) * 1u] = s.t; // t"
    )
    for other_use in ("let row = t[1];", "let t = 3;"):
        assert with_flat_arrays(declared + other_use) == declared + other_use


def test_a_model_s_integers_stay_out_of_the_text(rewritten):
    x = torch.arange(64, dtype=torch.int32)
    program = load(exported(lambda x: (x * 6 + 3 & 12345) * 2, x), fxc=True)
    np.testing.assert_array_equal(program(x), (x * 6 + 3 & 12345) * 2)
    assert rewritten and not any("12345" in code for code in rewritten)
