"""Long calls go in short submits; dropped work and a GPU that never answers are errors."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from harness import Dyn, assert_matches, draw, exported, load, rand, reference
from torch import nn
from torch.nn import functional as F

import delegate
from delegate.export import export
from delegate.runtime import workload
from delegate.runtime.backends import c_api
from delegate.runtime.pacing import SUBMIT_SECONDS


def at_speed(content, peak_flops):
    """Loads as if calibration had found that speed. No kernel is ever taken to be faster."""
    program = load(content, cores=1)
    shared = program._open()
    shared.device = dataclasses.replace(shared.device, peak_flops=peak_flops)
    return program


@pytest.fixture
def submits(device, monkeypatch):
    """Counts the real submits, and leaves out those whose numbers are in `dropped`."""

    class Submits:
        count, dropped = 0, ()

    def submit(recording, real=device.gpu.submit):
        Submits.count += 1
        if Submits.count not in Submits.dropped:
            real(recording)

    monkeypatch.setattr(device.gpu, "submit", submit)
    return Submits


def kernels(x):
    attended = F.scaled_dot_product_attention(x, x, x)
    return (x @ x.transpose(1, 2)).relu(), x.softmax(-1), x.sum(-1), x.cumsum(-1), attended, x * 2


SPEC = rand(Dyn(1, 67), 9, 12)


@pytest.fixture(scope="module")
def content():
    return exported(kernels, SPEC)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("first", torch.zeros(4096))
        self.register_buffer("second", torch.zeros(4096))

    def forward(self, x):
        self.first.add_(x)
        self.second.copy_(self.first.cumsum(0))
        return self.second[-1] - self.first.sum()


@pytest.fixture(scope="module")
def counter():
    return bytes(export(Counter().eval(), (torch.ones(4096),))._content)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_dispatches_are_sliced_and_give_the_same_bits(content, monkeypatch, on_gpu):
    slow, fast = at_speed(content, 1e6), at_speed(content, 1e18)
    calls = [draw([SPEC], step) for step in (0, 1, 2, 2)]
    whole = [delegate.run(fast, inputs) for inputs in calls]
    parts, cut = [], workload.Workload._part
    monkeypatch.setattr(workload.Workload, "_part", lambda *a: parts.append(cut(*a)) or parts[-1])
    for inputs, expected in zip(calls, whole):
        found = [np.asarray(x) for x in delegate.run(slow, inputs, on_gpu=on_gpu)]
        assert_matches(found, reference(kernels, inputs))
        for x, y in zip(found, expected):
            np.testing.assert_array_equal(x, y)
    assert sum(part.start.group > 0 for part in parts) > 20
    divisible = [p for p in parts if len(p.commands) > 1 or p.commands[0].x > 1]
    assert divisible and max(part.seconds for part in divisible) <= SUBMIT_SECONDS * 1.001


def test_a_profile_adds_up_the_slices(content):
    inputs = draw([SPEC])
    slow, fast = (at_speed(content, flops).profile(inputs) for flops in (1e6, 1e18))
    assert [d.route for d in slow.dispatches] == [d.route for d in fast.dispatches]
    assert all(d.seconds > 0 for d in slow.dispatches)


def test_weights_are_packed_in_slices():
    model, x = nn.Linear(300, 200).eval(), torch.randn(2, 300)
    program = at_speed(bytes(export(model, (x,))._content), 1e7)
    assert_matches([program(x)], reference(model, [x]))


def test_a_brief_call_is_one_submit_until_it_proves_slow(content, submits, monkeypatch):
    monkeypatch.setattr(workload.Workload, "took", lambda *_: None)  # the machine may be busy
    program, inputs = at_speed(content, 1e18), draw([SPEC])
    program(*inputs)
    before = submits.count
    program(*inputs)
    assert submits.count == before + 1
    (resized,) = program._executor("forward")._stages[0].recent.values()
    work = resized.trip.workload
    work._pacer.learn({p: p.count * e.amount for p, e in work._efforts.items()}, 10.0)
    assert work.seconds == pytest.approx(10.0)
    assert_matches(program(*inputs), reference(kernels, inputs))
    assert submits.count > before + 3


@pytest.mark.parametrize("peak_flops, dropped", [(1e18, [1]), (1e6, [1]), (1e6, [2, 3])])
@pytest.mark.parametrize("on_gpu", [False, True])
def test_dropped_work_is_an_error(content, submits, peak_flops, dropped, on_gpu):
    program, inputs = at_speed(content, peak_flops), draw([SPEC])
    program(*inputs)
    submits.dropped = [submits.count + n for n in dropped]
    with pytest.raises(delegate.DeviceError, match="dropped"):
        for result in delegate.run(program, inputs, on_gpu=on_gpu):
            result.wait()
    assert_matches(program(*inputs), reference(kernels, inputs))


def test_dropped_work_with_state_advises_a_reset(counter, submits):
    program = load(counter)
    program(np.ones(4096, np.float32))
    submits.dropped = [submits.count + 1]
    with pytest.raises(delegate.DeviceError, match=r"dropped.*reset"):
        program(np.ones(4096, np.float32))


def test_an_interrupt_between_submits_leaves_the_state_whole(counter, device, monkeypatch):
    program, ones = at_speed(counter, 1e6), np.ones(4096, np.float32)
    program(ones)

    def interrupt():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(device.gpu, "wait", interrupt)
        program(ones)
    first, second = sorted(program._open().persistent._states, key=lambda state: state.name)
    values = [device.gpu.read(program._open().persistent[s].buffers[0]) for s in (first, second)]
    np.testing.assert_array_equal(np.frombuffer(values[0], "f4"), 2 * ones)
    np.testing.assert_array_equal(np.frombuffer(values[1], "f4"), np.cumsum(2 * ones))


def test_an_interrupt_in_a_loop_leaves_the_state_whole(device, monkeypatch):
    class Around(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.RNN(4, 4)
            self.register_buffer("before", torch.zeros(3, 4))
            self.register_buffer("after", torch.zeros(3, 4))

        def forward(self, x, row):
            self.before.index_copy_(0, row, x[0] * 0 + 1)
            y = self.layer(x + self.before[0])[0]
            self.after.index_copy_(0, row, y[-1] * 0 + 1)

    def interrupting(recording, submit=device.gpu.submit):
        submit(recording)
        if next(submits) == 1:
            raise KeyboardInterrupt

    shapes, submits = ({0: torch.export.Dim.AUTO}, None), itertools.count()
    program = export(Around().eval(), (torch.ones(3, 1, 4), torch.tensor([0])), None, shapes)
    program(torch.ones(400, 1, 4), [0])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(device.gpu, "submit", interrupting)
        program(torch.ones(400, 1, 4), [1])
    np.testing.assert_array_equal(program.state()["before"], program.state()["after"])


def test_a_gpu_that_never_answers_is_given_up(content, request_device, monkeypatch):
    program, inputs = delegate.load(content, device=request_device()), draw([SPEC])
    program(*inputs)
    gpu = program._open().device.gpu
    monkeypatch.setattr(c_api, "_LONGEST_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(gpu, "poll", lambda *_: None)
    with pytest.raises(delegate.DeviceError, match="did not answer"):
        gpu.wait_for(None, type("Unanswered", (), {"status": []}))
    with pytest.raises(delegate.DeviceError, match="lost"):
        program(*inputs)
    program.close()
