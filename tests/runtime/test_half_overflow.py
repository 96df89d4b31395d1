"""Under precision="fp16", a call that leaves the example's range is right, or raises."""

import numpy as np
import pytest
import torch
from harness import load
from torch import nn

import delegate
from delegate.export import export
from delegate.export.half_range import Ranges

X = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("error:.* for float16")


class Layers(nn.Module):
    def __init__(self, step=lambda self, y: y):
        super().__init__()
        self.first, self.second = (nn.Linear(16, 16, bias=False) for _ in range(2))
        self.step = step
        self.register_buffer("total", torch.zeros(4, 16))
        self.eval().requires_grad_(False)

    def forward(self, x):
        return self.second(self.step(self, self.first(x)))


def assert_near(found, expected):
    assert abs(np.asarray(found) - expected.numpy()).max() <= 3e-3 * expected.abs().max()


@pytest.fixture
def model():
    return Layers()


@pytest.fixture
def program(model):
    with export(model, (X,), precision="fp16") as program:
        yield program


@pytest.mark.parametrize(
    "scale, cause", [(1e6, "a value is too large"), (1e-7, "'x' is too small")]
)
def test_the_call_runs_in_float32_with_one_warning(model, program, scale, cause):
    before, x = program(X.numpy()), X * scale
    with pytest.warns(UserWarning, match=cause):
        assert_near(program(x.numpy()), model(x))
    assert_near(program(program.to_gpu(x) if scale > 1 else x.T.numpy().copy().T), model(x))
    assert len(program.profile([x.numpy()]).dispatches) == 2
    np.testing.assert_array_equal(program(X.numpy()), before)


def test_zeros_and_partly_tiny_inputs_stay_in_float16(model, program):
    x = X * 1e-9
    x[0, 0] = 1
    assert_near(program(x.numpy()), model(x))
    assert not program(np.zeros((4, 16), np.float32)).any()


def test_the_floor_follows_the_model():
    model, x = Layers(lambda self, y: y * y.flip(0) * y.flip(1)), X * 4e-3
    with export(model, (X,), precision="fp16") as program, pytest.warns(match="too small"):
        assert_near(program(x.numpy()), model(x))


@pytest.mark.parametrize(
    "step", [lambda y: y / y.abs().amax(-1, True), lambda y: y.abs().sum(-1, True).log() + y]
)
def test_a_row_that_underflows_to_a_pole_runs_in_float32(step):
    model, x = Layers(lambda self, y: step(self.second(y))), X.clone()
    x[2] *= 1e-10
    with export(model, (X,), precision="fp16") as program, pytest.warns(match="near a pole"):
        assert_near(program(x.numpy()), model(x))


@pytest.mark.parametrize(
    "step, scale",
    [
        (lambda y: y.sigmoid().sum(0) + (1 - y.sigmoid()).log(), 7),
        (lambda y: (y - y.mean(0)) / y.std(0), 1e-3),
        (lambda y: y / y.norm(dim=-1, keepdim=True), torch.logspace(0, -9, len(X))[:, None]),
    ],
    ids=["log(1 - p)", "standardised", "normalised"],
)
def test_what_feeds_a_pole_is_not_rounded(step, scale):
    """So it is right on the GPU too, where no output is scanned."""
    model, x = Layers(lambda self, y: step(y)), X * scale
    model.second = nn.Identity()
    with load(export(model, (X,), precision="fp16"), ["matmul/rows-4"]) as program:
        (found,) = delegate.run(program, [program.to_gpu(x)], on_gpu=True)
        assert_near(found.numpy(), model(x))


def test_infinities_that_float32_gives_too_repeat_only_one_call(monkeypatch):
    model = Layers()
    model.second.register_forward_hook(lambda layer, args, y: y.relu().log())
    with export(model, (X,), precision="fp16") as program:
        assert np.isinf(program(X.numpy())).any()
        monkeypatch.setattr(program._executor("forward")._float32, "run", None)
        np.testing.assert_array_equal(np.isinf(program(X.numpy())), model(X).isinf())


class Heads(Layers):
    def forward(self, x):
        return self.step(self.second(self.first(x)))  # the hidden layer is stored as float16


def normalized(y):
    return y / y.abs().amax(-1, True)


@pytest.mark.filterwarnings("ignore:.*on the host")
@pytest.mark.parametrize(
    "step, on_gpu",
    [
        (lambda y: (normalized(y), y.tanh()), [False, True]),
        (lambda y: (normalized(y).abs().sum().item(),), False),
        (lambda y: (torch.linalg.slogdet(y[:, :4].double())[1].float(),), False),
        (lambda y: (torch.linalg.slogdet(y[:, :4])[1],), False),
    ],
    ids=["beside one on the GPU", "a number", "from an op in torch", "from a factorization"],
)
def test_every_output_on_the_host_is_scanned(step, on_gpu):
    model, x = Heads(step), X.clone()
    x[2] *= 1e-10
    with export(model, (X,), precision="fp16") as program, pytest.warns(match="near a pole"):
        found = delegate.run(program, [x.numpy()], on_gpu=on_gpu)
    assert_near(found[0], torch.as_tensor(model(x)[0]))


def test_a_call_that_filled_its_input_is_not_repeated():
    model, x = Heads(lambda y: (normalized(y), y.tanh())), X.clone()
    x[2] *= 1e-10
    with export(model, (X,), precision="fp16") as program:
        tensor = program.to_gpu(x)
        delegate.run(program, [tensor], on_gpu=[False, tensor])
        assert_near(tensor.numpy(), model(x)[1])


def test_infinities_excuse_the_same_output_in_any_order():
    model, x = Heads(lambda y: (y.relu().log(), y.abs().sum(-1).log())), X.clone()
    x[2] *= 1e-10
    with export(model, (X,), precision="fp16") as program:
        delegate.run(program, [X.numpy()], outputs=[1, 0])
        assert program._executor("forward")._infinite == {0}
        with pytest.warns(match="near a pole"):
            assert_near(program(x.numpy())[1], model(x)[1])


def test_outputs_are_not_scanned_without_a_pole():
    model = Layers(lambda self, y: nn.functional.adaptive_avg_pool1d(y**3 / 7, 1) + y.softmax(-1))
    with export(model, (X,), precision="fp16") as program:
        assert not program._executor("forward")._scans_outputs


def test_the_second_run_draws_the_same_numbers():
    model = Layers(lambda self, y: y * torch.rand_like(y))
    with export(model, (X,), precision="fp16") as program:
        draws = program._open().seeds
        start = draws.getstate()
        small, end = program(X.numpy()), draws.getstate()
        draws.setstate(start)
        with pytest.warns(match="too large"):
            assert_near(program(X.numpy() * 1e6), torch.from_numpy(small) * 1e6)
        assert draws.getstate() == end


def test_outputs_left_on_the_gpu_raise(model, program):
    (y,) = delegate.run(program, [X.numpy() * 1e6], on_gpu=True)
    with pytest.raises(delegate.InputError, match=r"earlier call.*too large for float16"):
        program(X.numpy())
    with pytest.raises(delegate.InputError, match="too large for float16"):
        y.numpy()
    assert_near(program(X.numpy()), model(X))


def test_a_call_with_state_raises_and_a_tiny_one_shares_the_state():
    model = Layers(lambda self, y: self.total.add_(y) + self.second(y))
    with export(model, (X,), precision="fp16") as program:
        with pytest.raises(delegate.InputError, match=r"too large for float16.*call reset\(\)"):
            program(X.numpy() * 1e6)
        program.reset()
        assert_near(program(X.numpy()), model(X))
        with pytest.warns(match="too small"):
            assert_near(program(X.numpy() * 1e-7), model(X * 1e-7))


def test_a_weight_that_overflows_at_load_makes_the_method_float32(monkeypatch):
    monkeypatch.setattr("delegate.export.api.find_ranges", lambda *args: Ranges())  # an older file
    model = nn.Sequential(nn.Conv1d(16, 16, 1), nn.BatchNorm1d(16, eps=1e-12)).eval()
    model[1].running_var.fill_(1e-12)
    x = X[..., None]
    with export(model, (x,), precision="fp16") as program, torch.no_grad():
        with pytest.warns(match="a weight is too large"):
            program.warm_up()
        assert_near(delegate.run(program, [x.numpy()], on_gpu=True)[0].numpy(), model(x))
