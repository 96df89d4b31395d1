"""`verify` names a planted fault, wherever it hides, and finds none in a sound model."""

import copy
import dataclasses
import math
import warnings

import pytest
import torch
from modules import AUTO, Holder, module_of

import delegate
from delegate.compiler.passes import epilogue_fusion
from delegate.export import verify
from delegate.ops import OPS


class Gate(torch.nn.Module):
    def forward(self, x):
        return torch.sigmoid(x) * x


def gated():
    return torch.nn.Sequential(
        torch.nn.Linear(8, 8), torch.nn.Sequential(torch.nn.ReLU(inplace=True), Gate())
    ).eval()


def test_it_names_the_op_the_module_and_the_line(monkeypatch):
    model, x = gated(), torch.randn(4, 8)
    sound = verify(model, x, dynamic_shapes=({0: AUTO},))
    assert sound and sound.first is None and len(sound.ops) == 4
    assert "None of the 4 ops diverges" in str(sound)

    monkeypatch.setitem(OPS, "aten.sigmoid.default", OPS["aten.tanh.default"])
    report = verify(model, x)
    assert not report and report.output_error > 0.01
    assert (report.first.op, report.first.module) == ("aten.sigmoid.default", "1.1")
    assert report.first.source.startswith(__file__)
    assert report.first.source.endswith(": return torch.sigmoid(x) * x")
    assert report.first.inherited < 1e-5 and report.first.error > 0.1
    assert str(report).startswith("The first op that diverges is aten.sigmoid.default in 1.1")


@pytest.mark.parametrize(
    ("function", "op", "stand_in"),
    [
        (lambda x: x.exp().argmax(1), "aten.argmax.default", "aten.argmin.default"),
        (lambda x: x.abs().neg().sin(), "aten.sin.default", "aten.log.default"),
    ],
)
def test_wrong_integers_and_nans_are_infinitely_wrong(monkeypatch, function, op, stand_in):
    monkeypatch.setitem(OPS, op, OPS[stand_in])
    first = verify(module_of(function), torch.randn(3, 5)).first
    assert (first.op, first.error) == (op, math.inf)


def test_it_finds_a_fault_that_only_fusion_shows(monkeypatch):
    joined = epilogue_fusion._joined

    def without_epilogue(producer, consumer):
        job = joined(producer, consumer)
        return job and dataclasses.replace(job, epilogue=None)

    monkeypatch.setattr(epilogue_fusion, "_joined", without_epilogue)
    model = module_of(lambda x: ((x.cos() @ x).tanh() @ x).sin())
    assert verify(model, torch.randn(8, 8)).first.op == "aten.tanh.default"


def test_it_shows_where_quantization_loses_accuracy():
    sizes = [(8, 64), (64, 64), (64, 8)]  # only the middle one is large enough to be quantized
    model = torch.nn.Sequential(*(torch.nn.Linear(*size) for size in sizes)).eval()
    report = verify(model, torch.randn(4, 8), weights="int4", tolerance=1e-3)
    assert report.first.module == "1"
    assert "grows most at:\n  aten.linear.default in 1" in str(report)


def test_it_keeps_in_float32_what_export_does():
    layers = [torch.nn.Linear(16, 16, bias=False) for _ in range(3)]
    model, x = torch.nn.Sequential(*layers).eval(), torch.full((8, 16), 1000.0)
    torch.nn.init.constant_(layers[0].weight, 100)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* for float16")
        assert verify(model, x, precision="fp16")


def test_state_masks_and_rounding_noise_are_no_faults():
    def step(self, x):
        self.total.add_(x)
        centred = x - x.mean(1, keepdim=True)
        hidden = x.masked_fill(x < 0, torch.finfo(x.dtype).min).masked_fill(x > 2, -math.inf)
        return self.total + centred.mean(1, keepdim=True), hidden.max(1), x.add_(1).shape[0]

    model, x = Holder(step, total=torch.ones(3, 7)), torch.randn(3, 7)
    before = x.clone()
    report = verify(model, x)
    assert report, str(report)
    assert torch.equal(x, before) and torch.equal(model.total, torch.ones(3, 7))


def test_an_exported_program_takes_other_inputs_and_is_left_as_it_was():
    exported = torch.export.export(gated(), (torch.randn(4, 8),), dynamic_shapes=({0: AUTO},))
    graph, signature = str(exported.graph), copy.deepcopy(exported.graph_signature)
    assert verify(exported) and verify(exported, torch.randn(7, 8))
    assert (str(exported.graph), exported.graph_signature) == (graph, signature)
    with pytest.raises(delegate.InputError, match="must be 8, but it is 9"):
        verify(exported, torch.randn(4, 9))
    with pytest.raises(delegate.InputError, match="tolerance"):
        verify(exported, tolerance=math.nan)
