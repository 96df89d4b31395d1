"""`narrow_float64=True`: float64 arithmetic runs on the GPU, in float32."""

import math

import pytest
import torch
from modules import AUTO, Holder, assert_matches, module_of
from torch import nn

import delegate
from delegate.export import export

X = torch.randn(4, 3, dtype=torch.float64)


def test_without_it_the_warning_names_it():
    with pytest.warns(UserWarning, match="float64.*narrow_float64=True"):
        export(module_of(torch.sin), (X,))
    with pytest.raises(delegate.InputError, match="narrow_float64"):
        export(module_of(torch.sin), (X,), narrow_float64="yes")


def test_inputs_outputs_and_state_keep_their_dtype():
    def forward(self, x):
        hidden = self.layer(x * math.pi).softmax(-1)
        self.total += hidden.sum(0)
        turned = torch.view_as_real(torch.polar(torch.ones_like(x), x) * 2j)
        branches = (lambda x: (x.sin(),)), (lambda x: (x.exp(),))
        branch = torch.ops.higher_order.cond(x.sum() > 0, *branches, (x,))[0]
        inverse = torch.linalg.inv(x.T @ x + torch.eye(3))
        sums = hidden.float().cumsum(0, dtype=torch.float64)
        return self.total * 1, sums, turned, branch, *inverse.slogdet()

    model = Holder(forward, layer=nn.Linear(3, 5), total=torch.zeros(5)).double()
    shapes = (({0: AUTO},),)
    program = export(model, (X,), dynamic_shapes=shapes, fallback=False, narrow_float64=True)
    for x in (X, -X[:3]):
        assert_matches(program, model, x)


def test_constants_and_moves_keep_every_digit():
    def function(x):
        table = (torch.arange(3, dtype=torch.float64) + 1e9).sin()
        return x * table, x.flip(0)

    program = export(module_of(function), (X,), fallback=False, narrow_float64=True)
    assert_matches(program, function, X)
    assert (delegate.run(program, [X.numpy()])[1] == X.flip(0).numpy()).all()


def test_what_needs_the_host_anyway_stays_float64():
    with pytest.warns(UserWarning, match="svd") as caught:
        program = export(module_of(torch.linalg.svdvals), (X,), narrow_float64=True)
    assert "narrow_float64" not in str(caught[0].message)
    assert_matches(program, torch.linalg.svdvals, X, tolerance=1e-12)
