"""`run`, `bench`, `profile` and `devices`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import Function, exported, rand

from delegate.ops import OPS
from delegate.ops.custom import CUSTOM_OPS

X = np.random.default_rng(0).standard_normal((5, 32), np.float32)
SHIFT = np.linspace(-1, 1, 40, dtype=np.float32)


@pytest.fixture(autouse=True)
def arrays(command):
    np.save("x.npy", X)
    np.save("shift.npy", SHIFT)
    np.savez("named.npz", shift=SHIFT, x=X)
    np.savez("ordered.npz", X, SHIFT)


@pytest.mark.parametrize(
    "inputs", ["x.npy shift.npy", "shift=shift.npy x.npy", "named.npz", "ordered.npz"]
)
def test_run_saves_what_pytorch_computes(command, scorer, inputs):
    text = command.text("run", scorer.pte, "-o", "out.npz", *inputs.split())
    assert "scores  float32[5, 40]" in text
    expected = scorer.model(torch.from_numpy(X), torch.from_numpy(SHIFT), 2)
    with np.load("out.npz") as found:
        torch.testing.assert_close({k: torch.from_numpy(v) for k, v in found.items()}, expected)


def test_run_takes_numbers_and_reports_nan_and_bfloat16(command):
    Path("log.pte").write_bytes(exported(lambda x: x.log().bfloat16(), rand()))
    (output,) = command.json("run", "log.pte", "-1.5")["outputs"]
    assert (output["shape"], output["first_values"]) == ([], ["nan"])
    command.run("run", "log.pte", "0.25", "-o", "y.npy")
    assert np.load("y.npy") == torch.tensor(0.25).log().bfloat16().item()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("x.npy", "takes the inputs ['x', 'shift'], but got 1 by position"),
        ("x=x.npy x=x.npy", "takes the inputs"),
        ("named.npz x.npy", "takes the inputs"),
        ("x.npy y=x.npy", "has no input 'y'"),
        ("shift.npy x.npy", "input 'x' must have 2 dims"),
        ("x.npy absent.npy", "absent.npy: No such file"),
        ("x.npy cut.npy", "cut.npy cannot be read"),
        ("x.npy objects.npy", "objects.npy cannot be read"),
        ("x.npy header.npy", "header.npy cannot be read"),
        ("cut.npz", "cut.npz cannot be read"),
        ("x.npy notes.txt", "notes.txt is not a .npy"),
        ("named.npz -o y.npy", "has 2 outputs; use .npz"),
        ("named.npz -o absent/y.npz", "absent/y.npz: No such file"),
        ("named.npz --method encode", "there is no method 'encode'"),
        ("named.npz --device 99", "no adapter matches"),
    ],
)
def test_run_explains_bad_input(command, scorer, arguments, message):
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-9])
    Path("cut.npz").write_bytes(Path("named.npz").read_bytes()[:-30])
    Path("header.npy").write_bytes(Path("x.npy").read_bytes().replace(b"}", b"{", 1))
    Path("notes.txt").write_text("1 2 3")
    np.save("objects.npy", np.array([{}]))
    assert message in command.error("run", scorer.pte, *arguments.split())


@pytest.mark.parametrize(("name", "flag"), [("inspect", "--html"), ("profile", "--trace")])
def test_no_report_replaces_the_model(command, scorer, name, flag):
    Path("model.pte").write_bytes(scorer.pte.read_bytes())
    assert "the model itself" in command.error(name, "model.pte", flag, "./model.pte")


def test_bench_makes_up_inputs_or_takes_them(command, scorer):
    report = command.json("bench", scorer.pte, "--runs", 4)
    assert report["runs"] == 4
    assert report["inputs"] == {"x": "float32[3, 32]", "shift": "float32[40]", "scale": "2"}
    text = command.text("bench", scorer.pte, "named.npz", "--runs", 2)
    assert "x: float32[5, 32]" in text and "in 2 runs" in text
    assert "above 0" in command.error("bench", scorer.pte, "--runs", 0, code=2)


def test_profile_lists_the_dispatches_and_writes_a_trace(command, scorer, device):
    if "timestamp-query" not in device.gpu.features:
        assert "timestamp queries" in command.error("profile", scorer.pte)
        return
    dispatches = command.json("profile", scorer.pte, "--trace", "trace.json")["dispatches"]
    assert {"aten.linear.default", "aten.relu.default"} <= set(dispatches[0]["ops"])
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == [item["ops"][0] for item in dispatches]
    assert "linear + add + relu" in command.text("profile", scorer.pte)


def test_devices_tests_each_adapter(command, device, monkeypatch):
    adapters = command.json("devices")["adapters"]
    assert [item["name"] for item in adapters if item["default"]] == [device.name]
    assert {item["self_test"] for item in adapters} == {"passed"}

    monkeypatch.setitem(OPS, "aten.tanh.default", OPS["aten.sigmoid.default"])
    printed = command.run("devices", code=1)
    assert "failed: the result is off" in printed.out and "self-test failed" in printed.err


def test_a_script_registers_custom_ops(command):
    kernel = """
import delegate
wgsl = "fn compute(index: u32) -> f32 { return 3.0 * load_x(index); }"
delegate.register_op("command_test::triple", shape=lambda x: x.shape, wgsl=wgsl)
"""
    Path("ops.py").write_text(kernel)
    np.save("x.npy", np.arange(4, dtype=np.float32))
    library = torch.library.Library("command_test", "DEF")
    library.define("triple(Tensor x) -> Tensor")
    library.impl("triple", torch.empty_like, "Meta")
    model = Function(torch.ops.command_test.triple).eval()
    torch.export.save(torch.export.export(model, (torch.ones(4),)), "model.pt2")
    try:
        command.run("export", "model.pt2", "-o", "a.pte", "--no-fallback", "--register", "ops.py")
        CUSTOM_OPS.clear()
        assert "command_test.triple" in command.error("run", "a.pte", "x.npy")
        (output,) = command.json("run", "a.pte", "x.npy", "--register", "ops.py")["outputs"]
    finally:
        CUSTOM_OPS.clear()
    assert output["first_values"] == [0, 3, 6, 9]
    assert "absent.py failed" in command.error("inspect", "a.pte", "--register", "absent.py")
