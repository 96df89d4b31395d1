"""`state`, `save(state=True)`, and what `export_training` refuses."""

import copy
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import delegate
from delegate import InputError, UnsupportedError
from delegate.export import export, export_training

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = torch.linspace(-1, 1, 24).reshape(6, 4)
FILES = Path(__file__).parents[1] / "executorch_files" / "files"


def loss_fn(model, x):
    return F.mse_loss(model(x), x)


def steps(program, count):
    return [delegate.run(program, {"x": X}, method="step")[0].item() for _ in range(count)]


@pytest.fixture(scope="module")
def exported():
    """A model in eval mode with dropout, its values before export, and its program."""
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 4)).eval()
    groups = [{"params": [model[1].weight]}, {"params": [model[1].bias], "lr": 0.05}]
    optimizer, before = torch.optim.SGD(groups, 0.1, 0.9), copy.deepcopy(model.state_dict())
    return model, before, export_training(model, loss_fn, optimizer, X)


@pytest.fixture
def program(exported):
    exported[2].reset()
    return exported[2]


def test_the_model_is_left_as_it_was_and_is_the_initial_state(exported, program):
    model, before, _ = exported
    steps(program, 1)
    program.reset()
    assert not model.training and not model[0].training and model[1].weight.grad is None
    for name, tensor in model.state_dict().items():
        assert tensor.tolist() == before[name].tolist() == program.state()[name].tolist()


def test_resuming_is_exact_with_dropout(program, tmp_path):
    steps(program, 2)
    program.save(tmp_path / "a.pte", state=True)
    resumed = delegate.load(tmp_path / "a.pte", verify_weights=True)
    losses = steps(program, 3)
    assert steps(resumed, 3) == losses
    np.testing.assert_equal(resumed.state(), program.state())
    resumed.save(tmp_path / "b.pte", state=True)
    assert (tmp_path / "b.pte").stat().st_size < (tmp_path / "a.pte").stat().st_size + 256
    resumed.reset()
    assert steps(resumed, 3) == losses


def test_dropout_is_active_in_step_alone(program):
    delegate.run(program, [0], method="set_learning_rate")
    assert len(set(steps(program, 3))) == 3
    assert program(X).tolist() == program(X).tolist()


def test_learning_rates(program):
    delegate.run(program, [0.5], method="set_learning_rate")
    assert program.state()["optimizer.lr"].tolist() == [0.5, 0.25]
    delegate.run(program, [1, 2], method="set_learning_rates")
    for rate in (-1.0, float("nan")):
        with pytest.raises(InputError, match=r"must be 0 or more$"):
            delegate.run(program, [rate], method="set_learning_rate")
    assert program.state()["optimizer.lr"].tolist() == [1, 2]


def test_losing_the_training_draws_a_warning(program, tmp_path):
    program.warm_up([X], method="step")
    delegate.run(program, [0.5], method="set_learning_rate")
    program.save(tmp_path / "untrained.pte")
    steps(program, 1)
    with pytest.warns(UserWarning, match="state=True") as caught:
        program.save(tmp_path / "initial.pte")
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="state=True"):
        pickle.dumps(program)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3, dtype=torch.int16))
        self.register_buffer("seen", torch.ones(4))
        self.register_buffer("offset", torch.ones(4))  # stored once, with `seen`'s first value

    def forward(self, x):
        self.total += 1
        self.seen += x
        return self.seen + self.offset


def test_any_state_is_saved_and_only_weights_draw_the_warning(tmp_path):
    program = export(Counter().eval(), (X[0],))
    program(X[0])
    program.save(tmp_path / "plain.pte")
    program.save(tmp_path / "later.pte", state=True)
    later = delegate.load(tmp_path / "later.pte")
    np.testing.assert_equal(later.state(), {"total": np.ones(3), "seen": 1 + X[0].numpy()})
    assert later(X[1]).tolist() == program(X[1]).tolist()


def test_executorch_s_files_show_their_state_but_cannot_save_it(tmp_path):
    program = delegate.load(FILES / "buffer_with_initial_value.pte")
    assert any(values.any() for values in program.state().values())
    with pytest.raises(UnsupportedError, match="ExecuTorch's"):
        program.save(tmp_path / "refused.pte", state=True)
    assert not list(tmp_path.iterdir())


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def closure_over_a_weight(model):
    weight = model.weight
    return lambda model, x: model(x).sum() + weight.square().sum(), sgd(model)


REFUSED = {
    "RMSprop cannot": lambda model: (loss_fn, torch.optim.RMSprop(model.parameters())),
    "not one of the model's": lambda model: (loss_fn, sgd(nn.Linear(4, 4))),
    "only float32": lambda model: (loss_fn, sgd(model.half())),
    "loss_fn is called as": lambda model: (lambda x: x, sgd(model)),
    "one number": lambda model: (lambda model, x: model(x), sgd(model)),
    "depends on none": lambda model: (lambda model, x: model(x).sum().detach(), sgd(model)),
    "weight is read through": closure_over_a_weight,
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    model = nn.Linear(4, 4)
    with pytest.raises((InputError, UnsupportedError), match=message):
        export_training(model, *REFUSED[message](model), X, check=False)


@pytest.mark.parametrize("draw", [random.random, np.random.random])
def test_a_random_number_that_tracing_freezes_draws_a_warning(draw):
    def seldom_skipped(model, x):
        return model(x).sum() * (draw() > 0)

    model = nn.Linear(4, 4)
    with pytest.warns(UserWarning, match="every step will repeat that one draw"):
        export_training(model, seldom_skipped, sgd(model), X, check=False)


class Rotation(nn.Module):
    """Updates that read each other's old and new values, and their own elements out of place."""

    def __init__(self):
        super().__init__()
        for name in "abcde":
            self.register_buffer(name, torch.randn(6, 6))

    def forward(self, x):
        a, b = self.a * 0.5 + self.b, self.b * 0.25 - self.a
        self.d = self.d * 0.5 + self.c
        self.c = self.c.sin() + x
        self.a, self.b, self.e = a, b, self.e.T * 0.5 + self.e * self.c
        return x + 1


def test_updates_in_place_read_the_right_values():
    model, x = Rotation().eval(), torch.randn(6, 6)
    program = export(model, (x,), check=False)
    for _ in range(3):
        program(x), model(x)
    for name, values in program.state().items():
        np.testing.assert_allclose(values, model.get_buffer(name), atol=1e-4, err_msg=name)
    dispatches = program._executor("forward").plan.segments[0].dispatches
    assert any(set(dispatch.reads) & set(dispatch.writes) for dispatch in dispatches)
