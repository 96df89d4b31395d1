"""LSTM, GRU and plain RNN layers: one product for all the inputs, then one kernel for the steps."""

from collections.abc import Sequence

from delegate.ops.aten.binary import add
from delegate.ops.aten.casts import cast
from delegate.ops.aten.matmul import linear, packed
from delegate.ops.aten.reductions import widened
from delegate.ops.aten.views import concatenate
from delegate.ops.ir import view
from delegate.ops.ir.build import fill, pad
from delegate.ops.ir.layout import Shape
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import Size
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import current, fixed, need, need_equal, supported
from delegate.ops.kernels.recurrence import UNITS, Cell, Recurrence
from delegate.schema.dtypes import DType

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def _shaped(x: Tensor, shape: Shape, what: str) -> Tensor:
    need(x.rank == len(shape), what + " must have {} dims, but it is {}", len(shape), x)
    sizes = [need_equal(a, b, f"the sizes of {what}") for a, b in zip(x.shape, shape)]
    return view.reshape(widened(x), sizes)


def _by_unit(x: Tensor, hidden: int) -> Tensor:
    """Interleaves the gates, four for each hidden unit: [gates * H, n] to [4 * padded H, n]."""
    gates = view.reshape(x, (x.shape[0] // hidden, hidden, x.shape[1]))
    gates = pad(gates, [(0, 4 - gates.shape[0]), (0, -hidden % UNITS), (0, 0)])
    return view.merge(view.move(gates, 0, 1), 2, 1)


def _bias(cell: Cell, for_input: Tensor, for_state: Tensor, hidden: int) -> Tensor:
    """The sum of the two biases. A GRU's reset gate multiplies the last third of the state's bias,
    so that part is kept apart, as a fourth gate."""
    if cell == "gru":
        last = view.narrow(for_state, 0, 2 * hidden, hidden)
        for_state = pad(view.narrow(for_state, 0, 0, 2 * hidden), [(0, hidden)])
        return concatenate([add(for_input, for_state), last], 0)
    return add(for_input, for_state)


def _layer(cell: Cell, x: Tensor, first: Tensor, directions: Sequence[Sequence[Tensor]]) -> Tensor:
    """The states after every step, from x[S, B, inputs] and `first`[B, parts, directions, H]."""
    hidden = fixed(first.shape[3], "the hidden size")
    width, extra = _GATES[cell] * hidden, -hidden % UNITS
    from_input, from_state, biases = [], [], []
    for weights in directions:
        from_input.append(_by_unit(_shaped(weights[0], (width, x.shape[2]), "a weight"), hidden))
        recurrent = _by_unit(_shaped(weights[1], (width, hidden), "a weight"), hidden)
        from_state.append(view.unsqueeze(pad(view.move(recurrent, 0, 1), [(0, extra), (0, 0)]), 0))
        zeros = [fill(0.0, DType.FLOAT32, (width,))] * 2
        for_input, for_state = [_shaped(b, (width,), "a bias") for b in weights[2:]] or zeros
        biases.append(
            _by_unit(view.unsqueeze(_bias(cell, for_input, for_state, hidden), 1), hidden)
        )
    gates = linear(x, concatenate(from_input, 0), view.merge(concatenate(biases, 0), 2))
    gates = view.reshape(gates, (*x.shape[:2], len(directions), 4 * (hidden + extra)))
    first = pad(first, [(0, 0), (0, 0), (0, 0), (0, extra)])
    args = gates, packed(concatenate(from_state, 0)), first
    states = Tensor(Recurrence(cell), args, (x.shape[0], *first.shape), DType.FLOAT32)
    return view.narrow(states, 4, 0, hidden)


def _register(cell: Cell) -> None:
    @op(f"aten.{cell}.input")
    def layers(
        x: Tensor,
        initial: Tensor | Sequence[Tensor],
        parameters: Sequence[Tensor],
        has_biases: bool,
        count: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> list[Tensor]:
        starts = [initial] if isinstance(initial, Tensor) else initial
        directions, each, dtype = 1 + bidirectional, 4 if has_biases else 2, x.dtype
        need(count > 0 and x.rank == 3, "expected layers, and an input of rank 3, but found {}", x)
        need(len(starts) == 1 + (cell == "lstm") and starts[0].rank == 3, "malformed states")
        supported(len(parameters) == count * directions * each, "projections are not computed")
        supported(not (train and dropout), "dropout between layers is not computed")
        are_floats = all(t.dtype.is_float and t.dtype.bits <= 32 for t in (x, *starts, *parameters))
        supported(are_floats, f"a recurrent layer of {dtype} values is not computed")
        x = widened(view.move(x, 0, 1) if batch_first else x)
        (steps, batch, _), hidden = x.shape, fixed(starts[0].shape[2], "the hidden size")
        need(steps > 0, "the sequence must not be empty")
        need(hidden > 0, "the hidden size must be positive")
        current().repeats_launches = True
        starts = [
            _shaped(start, (count * directions, batch, hidden), "a state") for start in starts
        ]
        batch = starts[0].shape[1]
        x = view.reshape(x, (steps, batch, x.shape[2]))
        every = concatenate([view.unsqueeze(view.move(start, 0, 1), 1) for start in starts], 1)
        finals = []
        for layer in range(0, count * directions, directions):
            own = [parameters[each * i : each * (i + 1)] for i in range(layer, layer + directions)]
            states = _layer(cell, x, view.narrow(every, 2, layer, directions), own)
            x = view.merge(view.narrow(states, 2, 0, 1), 1, 1, 3)
            ends: list[Size] = [steps - 1, 0]
            finals += [
                view.narrow(view.narrow(states, 3, d, 1), 0, ends[d], 1) for d in range(directions)
            ]
        last = concatenate(finals, 0)
        results = [view.move(x, 0, 1) if batch_first else x]
        results += [
            view.merge(view.narrow(last, 2, part, 1), 1, 1, 3) for part in range(len(starts))
        ]
        return [cast(result, dtype) for result in results]


for _cell in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    _register(_cell)
