"""Makes the files in files/ of what is new in ExecuTorch 1.6. Run it with --prefix v16_."""

from pathlib import Path

import torch
import torch.nn.functional as F
from exporting import Case, Model, main
from layers import ROWS, random_rows
from make_quantized_files import four_bit
from torch import nn, randn
from torch.export import Dim


def _gated_layers(width):
    def model(self, x):
        return F.silu(self.gate(x)) * self.up(x)

    gate, up = (nn.Linear(width, 8, bias=False) for _ in range(2))
    return Model(model, gate=gate, up=up)


def swiglu() -> Case:
    return Case(_gated_layers(6), random_rows(4, 9, 1), ({0: ROWS},))


def swiglu_4bit() -> Case:
    return Case(four_bit(_gated_layers(64)), random_rows(4, 9, 1, width=64), ({0: ROWS},))


def swiglu_broadcast() -> Case:
    gate = torch.tensor([-200.0, -20, -1, 0, 3, 200])
    return Case(lambda gate, up: up * F.silu(gate), [(gate, randn(4, 1))])


def masked_attention() -> Case:
    """Decomposes into `mul.Scalar`, `any.dim`, `scalar_tensor` and an infinite argument."""

    def model(q, mask):
        return F.scaled_dot_product_attention(q, q.sin(), q.cos(), mask)

    length = Dim("length", min=2, max=9)
    steps = [(randn(1, 2, n, 4), torch.ones(n, n).tril(-1).bool()) for n in (4, 9, 2)]
    return Case(model, steps, ({2: length}, {0: length, 1: length}))


def fills_of_varying_size() -> Case:
    def model(x):
        rows = x.shape[0]
        filled = torch.full((rows, 2), -torch.inf), torch.ones(rows + 1, dtype=torch.int64)
        return *filled, torch.full_like(x, 2.5), x[:, None].expand(rows, rows, 6)

    return Case(model, random_rows(4, 9, 2), ({0: Dim("rows", min=2, max=9)},))


def convolution_1d_as_2d() -> Case:
    model = nn.Sequential(nn.Conv1d(2, 128, 3, stride=2, padding=1), nn.ReLU())
    return Case(model, [(randn(1, 2, n),) for n in (5, 9, 3)], ({2: Dim("n", min=3, max=9)},))


def grid_sample_with_zeros() -> Case:
    def model(x, grid):
        return F.grid_sample(x, grid, align_corners=False)

    return Case(model, [(randn(1, 2, 4, 5), randn(1, 3, 3, 2))])


def repeated_outputs() -> Case:
    def model(x):
        y, z = x.relu(), x.tanh()
        return y, z, y.clone(), z.view(4, 6)

    return Case(model, random_rows(4))


def unused_input_like_a_used_one() -> Case:
    return Case(lambda x, y, z: torch.ones_like(y) + x - z, [tuple(randn(3, 4, 6).unbind())])


def constant_that_is_a_slice() -> Case:
    return Case(Model(lambda self, x: x + self.row, row=randn(3, 6)[2]), random_rows(4))


def buffers_written_back_early() -> Case:
    def model(self, x):
        old = self.first.view(24).erf()
        self.first.copy_(self.second + x)
        self.second.add_(x.atan())
        return old, (self.first * self.second).cumsum(0).erf()

    model = Model(model, first=torch.zeros(4, 6), second=torch.zeros(4, 6))
    return Case(model, random_rows(4, 4, 4), options=None)


def aliased_buffer_returned_twice() -> Case:
    def model(self, x):
        return self.total.add_(x).clone(), x.relu(), self.total.clone()

    options = {"alias_buffer_mutations": True}
    return Case(Model(model, total=randn(4, 6)), random_rows(4, 4, 4), options=options)


if __name__ == "__main__":
    main(globals(), Path(__file__).with_name("files"))
