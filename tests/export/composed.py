"""Gradients inside `forward` through harder layers, and loops inside loops.

Too slow for the default suite: scripts/test tests/export/composed.py
"""

import pytest
import torch
from modules import Holder, assert_matches, module_of
from test_gradients import ROWS, assert_matches_eager
from torch import nn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan

from delegate.export import export

pytestmark = pytest.mark.filterwarnings("error:.*(not compared|will refuse|is fixed at)")


def test_through_distances_and_sampled_grids():
    def field(self, points):
        grid, sample = points[None, None], nn.functional.grid_sample
        volume = sample(self.volume, grid[None], padding_mode="border", align_corners=True)
        plane = sample(self.volume[:, :, 0], grid[..., :2], align_corners=False)
        return (volume.square().sum() + plane.sin().sum()) + torch.cdist(points, points).sum()

    model = Holder(
        lambda self, x: (torch.func.grad(field, 1)(self, x),), volume=torch.randn(1, 2, 3, 4, 5)
    )
    program = export(model, (torch.randn(12, 3),), fallback=False)
    assert_matches_eager(program, model, torch.randn(12, 3))


def test_a_recurrent_layer_is_unrolled():
    def forward(self, x):
        return torch.autograd.grad(self.layer(x.requires_grad_())[0].sum(), x)

    model = Holder(forward, layer=nn.RNN(2, 2))
    with pytest.warns(UserWarning, match="dim 0 of inputs_0 is fixed at 3"):
        program = export(model, (torch.randn(3, 2),), dynamic_shapes=ROWS, fallback=False)
    assert_matches_eager(program, model, torch.randn(3, 2))


def test_through_determinants_and_a_linear_system():
    def energy(a):
        return a.det() + torch.linalg.slogdet(a.T)[1] + torch.linalg.solve(a, a[0].cos()).sum()

    model = module_of(lambda a: torch.autograd.grad(energy(a.requires_grad_()), a))
    program = export(model, (torch.randn(3, 3),), fallback=False)
    assert_matches_eager(program, model, torch.eye(3).flip(0) + torch.rand(3, 3) / 2)


def test_through_attention_and_beside_state():
    def forward(self, x):
        self.calls += 1
        return (torch.func.grad(lambda x: self.layer(x).sin().sum())(x) * self.calls,)

    layer = nn.TransformerEncoderLayer(8, 2, 8, activation="gelu", batch_first=True)
    model = Holder(forward, layer=layer, calls=torch.zeros(()))
    program = export(model, (torch.randn(1, 5, 8),), fallback=False)
    for _ in range(2):
        assert_matches_eager(program, model, torch.randn(1, 5, 8))


def test_a_scan_inside_a_map():
    def running_peak(row):
        return scan(lambda peak, x: (peak.maximum(x), peak + x), row.new_zeros(()), row)

    model, x = module_of(lambda x: map_rows(running_peak, x)), torch.randn(3, 4)
    program = export(model, (x,), fallback=False)
    assert_matches(program, model, x)
