"""Each pass, on the text that it leaves. Nothing here opens a GPU."""

import re

import pytest
import torch
import torch.nn.functional as F
from harness import Dyn, exported, rand
from torch import nn

import delegate
from delegate.compiler.pipeline import PASSES, make_plan, stages
from delegate.compiler.printer import text_of
from delegate.loading import read_program
from delegate.ops.ir.caps import Caps


@pytest.fixture(scope="module")
def device():
    """Overrides the autouse fixture, so that these tests open no GPU."""


def texts(function, *specs, **options):
    trace = read_program(exported(function, *specs, **options))._traces["forward"]
    return {name: text_of(form) for name, form in stages(trace, Caps(), {})}


def count(name, text):
    return len(re.findall(rf"= {name}\(", text))


class Layers(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def linears(count):
    return [nn.Linear(64, 64, bias=False) for _ in range(count)]


def test_every_pass_has_its_own_name_and_a_text():
    found = texts(nn.Linear(8, 8), rand(4, 8), precision="fp16")
    assert list(found) == ["trace", *(each.name for each in PASSES)] and all(found.values())


def test_cse():
    found = texts(lambda x: x.exp() * x.exp(), rand(Dyn(2, 9), 4))
    assert count("exp", found["trace"]) == 2
    assert found["cse"] == (
        "%0: float32[s1, 4] = input args_0\n"
        "%1: float32[s1, 4] = exp(%0)  # aten.exp.default\n"
        "%2: float32[s1, 4] = mul(%1, %1)  # aten.mul.Tensor\n"
        "return %2\n"
    )


@pytest.mark.parametrize("read_twice", [False, True])
def test_a_batch_norm_is_folded_unless_its_input_is_needed(read_twice):
    def function(x, convolve, norm):
        return norm(y := convolve(x)), y if read_twice else x

    found = texts(Layers(function, nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)), rand(1, 4, 5, 5))
    assert count("channel_scale", found["cse"]) == 1
    assert count("channel_scale", found["simplify"]) == read_twice


def test_one_plus_tanh_is_a_sigmoid_unless_the_tanh_is_needed():
    assert count("tanh", texts(lambda x: x * (1 + x.tanh()), rand(4, 8))["simplify"]) == 0
    for function in (lambda x: x * (2 + x.tanh()), lambda x: (y := x.tanh()) * (1 + y)):
        assert count("tanh", texts(function, rand(4, 8))["simplify"]) == 1


def test_a_norm_and_attention_are_recognised():
    def function(x):
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        return (x @ x.mT / 4).softmax(-1) @ x

    found = texts(function, rand(2, 9, 16))
    assert (count("mean", found["simplify"]), count("product", found["simplify"])) == (1, 2)
    after = found["recognise"]
    assert "kind=rms" in after and "scale=0.25" in after and count("product", after) == 0


@pytest.mark.parametrize("weights, product", [(None, "product"), ("int4", "quantized_product")])
def test_layers_on_one_input_are_joined(weights, product):
    model = Layers(lambda x, *layers: [layer(x) for layer in layers], *linears(3))
    found = texts(model, rand(5, 64), weights=weights)
    assert (count(product, found["recognise"]), count(product, found["join_layers"])) == (3, 1)
    assert re.search(rf"5, 192\] = {product}", found["join_layers"])


def test_a_gate_and_a_norm_join_a_quantized_product():
    def function(x, norm, gate, up):
        return F.silu(gate(y := norm(x))) * up(y)

    found = texts(Layers(function, nn.RMSNorm(64), *linears(2)), rand(5, 64), weights="int4")
    assert count("quantized_product", found["simplify"]) == 2
    assert count("quantized_product", found["recognise"]) == 1
    assert (
        count("normalized", found["join_layers"]),
        count("normalized", found["fuse_norms"]),
    ) == (1, 0)


def test_only_the_position_that_is_read_is_computed():
    found = texts(Layers(lambda x, layer: layer(x)[:, -1], *linears(1)), rand(2, 9, 64))
    assert "[1, 18, 64] = product" in found["fuse_norms"]
    assert "[1, 2, 64] = product" in found["one_position"]


def test_composites_become_kernels_with_epilogues():
    found = texts(nn.Sequential(nn.Linear(8, 4), nn.ReLU()), rand(3, 8))
    expanded = found["expand_composites"]
    assert (count("product", expanded), count("matmul", expanded)) == (0, 1)
    assert "at load:" in found["schedule"] and "= relu(add(@3[" in found["schedule"]
    assert "epilogue relu(add(result, @4[1, 3:0, 4:1]))" in found["fuse_epilogues"]
    assert found["lower"].split("segment 0:")[1].count("dispatch") == 1


def test_rotating_halves_copies_nothing():
    found = texts(lambda x: torch.cat([-x[:, 4:], x[:, :4]], 1) * x, rand(3, 8))
    assert (count("assemble", found["cse"]), count("assemble", found["simplify"])) == (1, 0)


def test_a_chain_of_concatenations_shares_one_buffer():
    def function(x):
        for _ in range(4):
            x = torch.cat([x, x.cumsum(1)[:, :4]], 1)
        return x

    found = texts(function, rand(3, 8))
    widths = re.compile(r"\[3, (\d+)\] = assemble")
    assert widths.findall(found["cse"]) == ["12", "16", "20", "24"]
    assert widths.findall(found["concat_chains"]) == ["24"] * 4


def test_pointwise_work_joins_the_loads_of_a_narrow_product():
    def function(x, layer):
        return layer(x.exp())

    found = texts(Layers(function, *linears(1)), rand(4, 64))
    assert "= exp(" in found["fuse_epilogues"] and "= matmul(exp(" in found["fuse_prologues"]


def test_an_update_goes_to_its_source():
    def function(x):
        y = x.cumsum(0)
        return y.sum(), y.select_scatter(x[0], 0, 2)

    found = texts(function, rand(6, 4))
    before, after = (
        found[name].count("temporary") for name in ("fuse_epilogues", "update_in_place")
    )
    assert after == before - 1


def test_activations_are_stored_as_half_and_outputs_are_not():
    found = texts(nn.Sequential(*linears(2)), rand(5, 64), precision="fp16")
    dtypes = [
        re.findall(r"temporary \S+ (\w+)", found[n]) for n in ("update_in_place", "store_as_half")
    ]
    assert dtypes == [["float32", "float32"], ["float16", "float32"]]


def test_loops_and_host_calls_are_printed():
    layer = nn.LSTM(4, 4, proj_size=2)  # which is exported as a loop
    found = texts(Layers(lambda x, lstm: (y := lstm(x)[0])[y > 0], layer), rand(Dyn(2, 9), 2, 4))
    assert "count=s1" in found["cse"] and "repeat s1 times:" in found["schedule"]
    assert "on_host(" in found["cse"] and "segment 1:" in found["lower"]


def test_a_dump_has_every_stage_and_shader_of_each_compilation(tmp_path, monkeypatch):
    trace = read_program(exported(lambda x: x.softmax(0), rand(4)))._traces["forward"]
    monkeypatch.setenv("DELEGATE_DUMP", str(tmp_path / "new"))
    make_plan(trace, Caps(), {}), make_plan(trace, Caps(), {})
    for prefix in ("forward-1", "forward-2"):
        aten, *_, lowered, shader = sorted((tmp_path / "new").glob(f"{prefix}.*"))
        assert "= aten.softmax.int(%0, 0" in aten.read_text()
        assert "dispatch normalize/4" in lowered.read_text() and "fn main(" in shader.read_text()
    monkeypatch.setenv("DELEGATE_DUMP", str(shader))
    with pytest.raises(delegate.InputError, match="DELEGATE_DUMP"):
        make_plan(trace, Caps(), {})
