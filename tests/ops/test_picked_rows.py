import pytest
import torch
from harness import Dyn, check, dispatches, draw, exported, load, rand
from torch import nn

from delegate.ops.ir.evaluation import evaluator

SPEC = rand(Dyn(1, 3), Dyn(3, 9), 16)


class Layer(nn.Module):
    def __init__(self, pick):
        super().__init__()
        self.pick, self.norm = pick, nn.LayerNorm(16)
        self.first, self.up, self.down = nn.Linear(16, 16), nn.Linear(16, 24), nn.Linear(24, 16)

    def forward(self, x):
        mixed = self.first(x).cumsum(1) * torch.arange(x.shape[1])[:, None]
        hidden = self.up(self.norm(mixed)).relu()
        return self.pick(mixed + self.down(hidden), hidden)


@pytest.mark.parametrize(
    ("pick", "rows"),
    [
        (lambda y, hidden: y[:, -1], [27, 3, 3]),
        (lambda y, hidden: y[:, 1:2].tanh(), [27, 3, 3]),
        (lambda y, hidden: y[0], [27, 9, 9]),
        (lambda y, hidden: (y[:, 0], hidden), [27, 27, 3]),
        (lambda y, hidden: (y[:, 0], y[:, 2]), [27, 27, 27]),
        (lambda y, hidden: y[:, :, 0], [27, 27, 27]),
    ],
)
def test_layers_compute_only_the_position_that_is_read(pick, rows):
    layer = Layer(pick).eval()
    check(layer, SPEC, unfused=False)
    with load(exported(layer, SPEC)) as program:
        made = dispatches(program, draw([SPEC]))
        symbols = program._executor("forward").plan.trace.tracing.planning_values
    sizes = [d.launch.sizes["M"] for d in made if "K" in d.launch.sizes]
    assert evaluator(sizes)(symbols) == rows
