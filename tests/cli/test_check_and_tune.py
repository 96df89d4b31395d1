"""`delegate check`, with and without a file, and `delegate tune`."""

import dataclasses

import numpy as np
import pytest
import torch
from harness import dispatches
from torch import nn

import delegate
from delegate.cli import check
from delegate.export import export
from delegate.ops import OPS
from delegate.ops.ir.caps import Cost
from delegate.ops.kernels.matmul.tiles import TILES
from delegate.ops.kernels.tuning.costs import nanoseconds, reference
from delegate.runtime import tunings
from delegate.runtime.backends.python_api import PythonGpu
from delegate.runtime.devices import open_device
from delegate.schema.examples import load_examples
from delegate.selftest import bundled, cases, layers
from delegate.selftest.graph import Graph
from delegate.tuning import fitting, tuner
from delegate.tuning.cases import FAMILIES, Family, shrunk, work_of
from delegate.tuning.timing import Sample


def test_the_checks_name_every_route_that_the_device_has(device):
    """`delegate check` itself runs them all, in .ci/run."""
    checked = {route for each in cases.checks(device) for route in each.routes}
    tiles = {
        t.name for t in TILES if t.workgroup_bytes <= device.caps.workgroup_bytes and not t.half
    }
    assert tiles | {r for r in reference().kernels if r.startswith(("depth", "recur"))} <= checked
    assert {route.partition("/")[0] for route in checked} >= {"quantized", "attention"}


def test_check_reports_a_wrong_kernel(command, device, monkeypatch):
    first_of_each = {each.group: each for each in reversed(list(cases.checks(device)))}
    monkeypatch.setattr(check, "checks", lambda device: first_of_each.values())
    report = command.json("check")
    assert report["passed"] and len(report["checks"]) == len(first_of_each) >= 8
    assert device.gpu.adapter.driver == report["driver"]
    monkeypatch.setitem(OPS, "aten.exp.default", OPS["aten.expm1.default"])
    printed = command.run("check", code=1)
    assert "FAILED hard values, exp" in printed.out and "1 of" in printed.err


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 40)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, scratch, scale):
        self.calls += 1
        scratch.mul_(2)
        y = self.layer(x) * scale + self.calls
        return y, y.bfloat16().float().sum() * 0 + scratch, x.argmax(1), None


@pytest.mark.parametrize("options", [{}, {"weights": "int4"}, {"precision": "fp16"}], ids=str)
def test_a_bundled_example_is_checked_and_catches_a_wrong_result(command, monkeypatch, options):
    model, scratch = Counting().eval(), torch.ones(3)
    program = export(model, (torch.randn(2, 64), scratch, 3), bundle=True, **options)
    assert program.methods == ["forward"] and model.calls == 0 and scratch.eq(1).all()
    program.save("model.pte")
    assert command.json("check", "model.pte")["passed"]
    monkeypatch.setitem(OPS, "aten.argmax.default", OPS["aten.argmin.default"])
    assert "FAILED forward, output 3" in command.run("check", "model.pte", code=1).out


def test_outputs_that_rounding_decides_are_not_compared(command):
    class Fragile(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y, y > 0, nn.functional.layer_norm(y, y.shape[1:]).mean(1)

    model, x = Fragile(64, 256).eval(), torch.randn(200, 64)
    export(model, (x,), precision="fp16", bundle=True).save("model.pte")
    report = command.json("check", "model.pte")
    assert report["passed"] and [each["name"] for each in report["checks"]] == ["output 0"]


def test_tuning_fails_at_once_without_timestamps(command, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("DELEGATE_LIMITS", "portable")
    assert "timestamp queries" in command.error("tune")


def test_a_file_has_no_example_unless_asked(command, scorer):
    assert "bundle=True" in command.error("check", scorer.pte)


def test_the_command_line_bundles_values_of_its_own(command, scorer):
    command.run("export", scorer.pt2, "-o", "a.pte")
    assert command.json("check", "a.pte")["passed"]
    (example,) = load_examples(delegate.load("a.pte")._examples)
    assert bundled.value_of(example.inputs[0]).std() > 0.5  # the file's own example is all ones
    command.run("export", scorer.pt2, "-o", "b.pte", "--no-bundle")
    assert "no example" in command.error("check", "b.pte")


def test_random_results_cannot_be_bundled():
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.rand_like(x)

    with pytest.raises(delegate.UnsupportedError, match="random numbers"):
        export(Noisy().eval(), (torch.ones(3),), bundle=True)


def timed(true_costs):
    shapes = [(groups, steps) for groups in (3, 40, 500, 9000) for steps in (2, 16, 100)]
    return [
        Sample(route, str(shape), False, 132, *shape, 2000 + nanoseconds(cost, 132, *shape))
        for shape in shapes
        for route, cost in true_costs.items()
    ]


def test_a_fit_is_adopted_only_if_it_chooses_better():
    known = {route: reference().kernels[route] for route in ("depthwise/1", "depthwise/8")}
    assert fitting.fit_kernel("depthwise", timed(known))[1] == {}
    other = {"depthwise/1": Cost(2, 900, 5000, 70, 300), "depthwise/8": Cost(6, 100, 40, 10, 5)}
    fit, table = fitting.fit_kernel("depthwise", timed(other))
    assert fit.is_adopted and fit.gain > 2 and table["depthwise/1"] == other["depthwise/1"]
    assert table.keys() == {f"depthwise/{n}" for n in (1, 2, 4, 8)}


@pytest.fixture
def tune_only(device, tmp_path, monkeypatch):
    """Gives `delegate tune` one family, and miscompiles the checks that force all of `wrong`."""
    monkeypatch.setattr(tunings, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setitem(tunings._known, device.gpu, tunings.of(device.gpu))
    outcome, pipelines = cases.Check.outcome, PythonGpu.pipelines

    def miscompiled(gpu, sources):
        wrong = [s._replace(code=s.code.replace("fma(", "fma(2.0 * ")) for s in sources]
        return pipelines(gpu, wrong)

    def set_up(family, wrong):
        def with_one_route_miscompiled(self, device):
            with monkeypatch.context() as patch:
                if set(wrong) <= set(self.routes):
                    patch.setattr(PythonGpu, "pipelines", miscompiled)
                return outcome(self, device)

        monkeypatch.setattr(tuner, "FAMILIES", [Family(1, family)])
        monkeypatch.setattr(cases.Check, "outcome", with_one_route_miscompiled)

    return set_up


def routes_taken(layer, **caps):
    graph = Graph(layer.half)
    program = graph.program(layer.result(graph).value, cases.with_caps(open_device(), **caps))
    return [d.launch.route for d in dispatches(program, graph.example) if d.launch.work]


@pytest.mark.parametrize("slow_flops", [0, float("inf")], ids=["as fast", "as slow"])
def test_tune_bars_a_wrong_route_and_later_runs_avoid_it(
    command, device, tune_only, monkeypatch, slow_flops
):
    monkeypatch.setattr(tuner, "_SLOW_FLOPS", slow_flops)
    family = [cases.Layer(layers.convolution, False, (1, side, 8, 3, 8)) for side in (16, 24)]
    (favourite,) = routes_taken(family[0])
    tune_only(family, wrong=[favourite])
    report = command.json("tune")
    assert report["barred_routes"] == [favourite] and report["kernels"][0]["routes"] == 3
    del tunings._known[device.gpu]  # as in a new process
    assert routes_taken(family[0]) not in ([], [favourite])


def test_tune_bars_a_wrong_split_and_keeps_its_route(command, device, tune_only):
    layer = cases.Layer(layers.attention, True, (4, 1, 2048, 24, 4))
    forced = {"forced_routes": frozenset(["attention/decode-split"])}
    assert routes_taken(layer, **forced) == ["attention/decode split"]
    tune_only([layer], wrong=["attention/decode-split"])
    assert command.json("tune")["barred_routes"] == ["attention/decode-4x64 split"]
    del tunings._known[device.gpu]
    assert routes_taken(layer, **forced) == ["attention/decode"]


def test_every_route_that_can_split_has_a_check_of_that(device):
    found = cases.split_checks(device)
    decoding = {f"attention/decode-{heads}x64" for heads in (1, 2, 3, 4)}
    assert decoding | {"matmul/32x32x32", "matmul/rows-1", "attention/16x32-64"} <= found.keys()
    check = found["matmul/rows-4"]
    layer = cases.Layer(layers.linear, False, (4, 40, 302))
    assert routes_taken(layer, forced_routes=frozenset(check.routes)) == ["matmul/rows-4 split"]


def test_layers_shrink_in_proportion_and_keep_what_is_in_their_shaders():
    product = cases.Layer(layers.linear, False, (4096, 2048, 1024))
    assert shrunk(product, work_of(product)) == product
    assert shrunk(product, work_of(product) / 64).sizes == (1024, 512, 256)
    heads = cases.Layer(layers.attention, False, (384, 1, 8192, 80, 4))
    assert shrunk(heads, 0).sizes == (12, 1, 128, 80, 4)
    for layer in (layer for family in FAMILIES for layer in family.layers):
        assert work_of(shrunk(layer, 0)) <= min(work_of(layer), 1e8), layer


def test_a_kernel_with_every_route_barred_is_refused(device):
    barred = frozenset(f"depthwise/{n}" for n in (1, 2, 4, 8))
    caps, graph = dataclasses.replace(device.caps, barred_routes=barred), Graph()
    value = layers.convolution(graph, 1, 8, 8, 3, 8).value
    with pytest.raises(delegate.UnsupportedError, match="every route wrong"):
        graph.program(value, dataclasses.replace(device, caps=caps))(*map(np.array, graph.example))
