"""Models that take gradients inside `forward`."""

import pytest
import torch
from modules import AUTO, Holder, module_of
from torch import nn

import delegate
from delegate.export import export

pytestmark = pytest.mark.filterwarnings("error:.*(not compared|will refuse|is fixed at)")
ROWS = (({0: AUTO},),)


def assert_matches_eager(program, model, x):
    """Eager mode runs with gradients on, as such models expect."""
    found = delegate.run(program, [x.detach().numpy()])
    for ours, theirs in zip(found, model(x), strict=True):
        assert theirs.abs().max() > 1e-3
        torch.testing.assert_close(torch.from_numpy(ours), theirs.detach(), atol=1e-4, rtol=1e-4)


def forces(self, places):
    places.requires_grad_()
    apart = ((places[:, None] - places).square().sum(-1) + 0.1).sqrt()
    energy = self.net(torch.stack([apart, apart.cos(), 1 / apart], -1)).sum()
    return energy, -torch.autograd.grad(energy, places, create_graph=True)[0]


def second_derivative(self, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.net(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope[:, 0].sum(), x)


def normals(self, points):
    slope = torch.vmap(torch.func.grad(lambda point: self.net(point)[0]))(points)
    return (nn.functional.normalize(slope),)


def saliency(self, x):
    x = x.clone().requires_grad_()
    self.net(x).square().sum().backward()
    return (x.grad,)


@pytest.mark.parametrize("forward", [forces, second_derivative, normals, saliency])
def test_at_any_number_of_points(forward):
    model = Holder(forward, net=nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)))
    example = torch.randn(5, 3)
    program = export(model, (example,), dynamic_shapes=ROWS, fallback=False)
    assert not example.requires_grad and "forward" not in vars(model)
    assert all(weight.grad is None for weight in model.parameters())
    for rows in (7, 2):
        assert_matches_eager(program, model, torch.randn(rows, 3))


def test_an_input_has_gradients_if_its_example_does():
    model = module_of(lambda x: torch.autograd.grad(x.sin().square().sum(), x))
    program = export(model, (torch.randn(4, requires_grad=True),), fallback=False)
    assert_matches_eager(program, model, torch.randn(4, requires_grad=True))


def test_a_jacobian_in_forward_mode():
    model = module_of(lambda x: (torch.func.jacfwd(lambda x: x.sin() * x.sum())(x),))
    program = export(model, (torch.randn(3),), fallback=False)
    assert_matches_eager(program, model, torch.randn(3))
