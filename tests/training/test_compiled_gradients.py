"""`torch.compile` with the option `training`, and the warning without it."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from training_harness import assert_matches, torch_step

from delegate import InputError
from delegate.export import backend
from delegate.export.dynamo import gradients

OPTIONS = {"training": True, "fallback": False}


@pytest.fixture(autouse=True)
def built(monkeypatch):
    """The programs that were exported for training."""
    programs, build = [], gradients.build

    def watched(*args, **named):
        programs.append(build(*args, **named))
        return programs[-1]

    monkeypatch.setattr(gradients, "build", watched)
    torch._dynamo.reset()
    return programs


def loss_fn(model, x, labels):
    return F.cross_entropy(model(x), labels)


def test_a_compiled_part_trains_and_is_exported_once(built):
    body = nn.Sequential(nn.BatchNorm1d(5), nn.ReLU(), nn.Linear(5, 4))
    eager = nn.Sequential(nn.Linear(3, 5, bias=False), body, nn.Linear(4, 3))
    ours = copy.deepcopy(eager)
    ours[1] = torch.compile(ours[1], backend=backend, options=OPTIONS, dynamic=True)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1, 0.9) for model in (ours, eager)]
    for size in (6, 6, 7, 9):
        batch = torch.randn(size, 3), torch.randint(3, (size,))
        found, expected = (
            torch_step(m, loss_fn, o, batch) for m, o in zip((ours, eager), optimizers)
        )
        assert_matches(found.detach().numpy(), expected)
    for (name, expected), found in zip(eager.state_dict().items(), ours.state_dict().values()):
        assert_matches(found.numpy(), expected, name)
    assert len(built) == 2


def test_attention_and_dropout_have_their_own_gradients():
    def attend(x, scale):
        heads = x.view(2, 5, 2, 4).transpose(1, 2)
        merged = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return merged.transpose(1, 2).view(2, 5, 8), F.dropout(scale, 0.5)

    x, scale = torch.randn(2, 5, 8, requires_grad=True), torch.ones(64, requires_grad=True)
    y, dropped = torch.compile(attend, backend=backend, options=OPTIONS)(x, scale)
    found = torch.autograd.grad(y.sin().sum() + dropped.sum(), [x, scale])
    assert_matches(found[0].numpy(), torch.autograd.grad(attend(x, scale)[0].sin().sum(), x)[0])
    assert found[1].tolist() == dropped.tolist() and set(dropped.tolist()) == {0, 2}


def test_an_inverse_has_its_gradient_and_its_check():
    fast = torch.compile(lambda a: a.inverse().sum(), backend=backend, options=OPTIONS)
    a = torch.tensor([[1.0, 2.0], [4.0, 3.0]], requires_grad=True)
    (found,), (expected,) = (torch.autograd.grad(y, a) for y in (fast(a), a.inverse().sum()))
    assert_matches(found.numpy(), expected)
    with pytest.raises(InputError, match="singular"):
        fast(torch.ones_like(a, requires_grad=True))


def test_training_takes_no_smaller_weights():
    with pytest.raises(Exception, match="training is in float32"):
        torch.compile(torch.sin, backend=backend, options=OPTIONS | {"weights": "int8"})(
            torch.ones(2)
        )


def test_every_call_that_loses_a_gradient_warns_and_no_other():
    def with_gradients(x):
        with torch.enable_grad():
            return layer(x)

    layer, x = nn.Linear(3, 2), torch.ones(3)
    fast = torch.compile(layer, backend=backend)
    for _ in range(2):
        with pytest.warns(UserWarning, match="'training': True"):
            fast(x)
    with torch.no_grad(), pytest.warns(UserWarning, match="requires gradients"):
        torch.compile(with_gradients, backend=backend)(x)
    with pytest.warns(UserWarning, match="requires gradients"):
        torch.compile(lambda out, x: out.add_(layer(x)).shape, backend=backend)(torch.ones(2), x)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        torch.compile(lambda x: layer(x).detach(), backend=backend)(x)
        with torch.no_grad():
            fast(x)
