import pytest
import torch
from harness import Dyn, check, dispatches, draw, exported, load, rand
from torch import nn

import delegate
from delegate.ops.kernels.recurrence import ROWS

B, S = Dyn(1, 5), Dyn(1, 9)
LAYERS = {
    "lstm": lambda: nn.LSTM(6, 11, 2, bidirectional=True),
    "gru": lambda: nn.GRU(6, 20, 2, bidirectional=True),
    "gru without biases": lambda: nn.GRU(6, 8, bias=False),
    "tanh": lambda: nn.RNN(6, 3, bidirectional=True),
    "relu": lambda: nn.RNN(6, 300, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    check(LAYERS[name](), rand(S, B, 6), routes=[f"recurrence/{n}" for n in ROWS], unfused=False)


def test_given_states_and_batch_first():
    class Continued(nn.LSTM):
        def forward(self, x, hidden, cell):
            return super().forward(x, (hidden, cell))

    check(Continued(4, 9, 2, batch_first=True), rand(B, S, 4), rand(2, B, 9), rand(2, B, 9))


def test_a_step_of_both_directions_is_one_dispatch_and_repeats_exactly():
    specs = [rand(40, 2, 6)]
    with load(exported(nn.LSTM(6, 16, bidirectional=True), *specs)) as program:
        assert sum(d.loop is not None for d in dispatches(program, draw(specs))) == 1
        # The later calls replay commands that were recorded ahead.
        calls = [delegate.run(program, draw(specs))[0] for _ in range(4)]
        assert all((call == calls[0]).all() for call in calls)


def test_a_layer_inside_a_branch():
    class Either(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weights", torch.randn(2, 4, 4) / 2)

        def forward(self, x):
            def recurrent(x, weights):
                return (
                    torch.rnn_tanh(x, x[:1], list(weights), False, 1, 0.0, False, False, False)[0],
                )

            branches = recurrent, lambda x, weights: (x + 1,)
            return torch.ops.higher_order.cond(x.abs().sum() > 0, *branches, (x, self.weights))

    check(Either(), rand(5, 2, 4), unfused=False)
