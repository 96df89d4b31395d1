"""Ops with no kernel of their own still run on the GPU."""

import pytest
import torch
from modules import AUTO, Holder, assert_matches, module_of
from torch import nn

from delegate.export import export

FUNCTIONS = {
    "composite": lambda x: torch.einsum("ab,cb->ca", x, x).narrow(0, 1, 2).T.flatten(),
    "same call twice": lambda x: (torch.outer(x[0], x[0]), torch.outer(x[0], x[1])),
    "primitives": lambda x: (torch.var_mean(x, 1), torch.fmax(x.log(), x)),
    "in place": lambda x: (x * 2).t()[1:].relu_().add_(1),
    "in place on a temporary": lambda x: (x * 2).add_(x).relu_().mul_(x.half()),
    "in place on a narrower temporary": lambda x: x.sign().half().add_(x.floor()).add_(1),
    "in place on an alias": lambda x: (
        y := x * 2,
        nn.functional.dropout(y, training=False).relu_(),
    ),
    "in place under a view": lambda x: ((y := x * 2)[1:], y.relu_()),
    "vmap": lambda x: torch.vmap(torch.vmap(torch.sub, (0, None)), (None, 0))(x, x),
    "grad mode": lambda x: torch.enable_grad()(torch.sin)(x),
    "autocast": lambda x: torch.autocast("cpu", enabled=False)(torch.sin)(x),
    "strides of a view": lambda x: x.t()[1:].as_strided((2, 3), (1, 2)),
    "strides of a result": lambda x: (x.t() + 1).as_strided((2, 3), (3, 1), 1),
    "strides after a copy": lambda x: x.t().contiguous().as_strided((2, 3), (3, 1)),
    "strided write": lambda x: torch.as_strided_scatter(x.t() + 1, x[0, :2], (2,), (3,), 1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name):
    model = module_of(FUNCTIONS[name])
    program = export(model, (torch.ones(5, 4),), None, (({0: AUTO},),), fallback=False)
    for rows in (5, 7):
        assert_matches(program, model, torch.randn(rows, 4))


LAYERS = {
    "lstm": lambda: nn.LSTM(3, 5, 2, bidirectional=True, batch_first=True),
    "projected lstm": lambda: nn.LSTM(3, 5, bias=False, proj_size=2),
    "gru": lambda: nn.GRU(3, 4),
    "tanh": lambda: nn.RNN(3, 4),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False),
}


@pytest.mark.parametrize("name", LAYERS)
def test_recurrent_layer_takes_any_length(name):
    model = LAYERS[name]().eval()
    program = export(model, (torch.ones(2, 3, 3),), None, ({0: AUTO, 1: AUTO},), fallback=False)
    for shape in [(2, 3, 3), (5, 4, 3), (1, 1, 3)]:
        assert_matches(program, model, torch.randn(shape))


@pytest.mark.parametrize("length", [3, 40])
def test_recurrent_layer_with_a_fixed_length_and_a_given_state(length):
    model = Holder(lambda self, x, h, c: self.layer(x, (h, c)), layer=nn.LSTM(3, 4))
    inputs = (torch.randn(length, 2, 3), torch.randn(1, 2, 4), torch.randn(1, 2, 4))
    assert_matches(export(model, inputs, fallback=False), model, *inputs)


def test_recurrent_layer_keeps_its_length_dynamic_beside_mutation():
    model = Holder(lambda self, x: self.layer(x)[0].relu_(), layer=nn.GRU(3, 4))
    program = export(model, (torch.ones(4, 2, 3),), None, (({0: AUTO},),), fallback=False)
    assert_matches(program, model, torch.randn(6, 2, 3))
