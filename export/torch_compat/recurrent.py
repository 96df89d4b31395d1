"""LSTM, GRU and plain RNN layers as loops. Torch unrolls them, which fixes their length."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout, linear

from delegate.export.names import aten
from delegate.export.torch_compat.patches import Patch, patched

State = tuple[Tensor, ...]
# (the input's gates, the hidden state's gates, *state) -> the next state, hidden state first
Cell = Callable[..., State]

_LONGEST_UNROLLED = 32  # steps; a loop keeps the graph small, but nothing fuses across its steps


def _lstm_cell(from_input: Tensor, from_hidden: Tensor, _: Tensor, cell: Tensor) -> State:
    input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def _gru_cell(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> State:
    new, old = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    reset, update = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    candidate = (new[2] + reset * old[2]).tanh()
    return (candidate + update * (hidden - candidate),)


def _scan(
    step: Callable[..., Sequence[Tensor]],
    inputs: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
) -> tuple[Tensor, Sequence[Tensor]]:
    """Applies `step(input, state, weights)` along dim 0: every hidden state, and the last state."""
    length = inputs.shape[0]
    # Torch's gradient of the loop below is wrong.
    is_differentiated = torch.is_grad_enabled() and any(
        x.requires_grad for x in (inputs, *state, *weights)
    )
    if is_differentiated or (isinstance(length, int) and length <= _LONGEST_UNROLLED):
        hidden = []
        for given in inputs.unbind():
            state = step(given, state, weights)
            hidden.append(state[0])
        return torch.stack(hidden), state

    count = len(state)

    def unfinished(index: Tensor, outputs: Tensor, *_: Tensor) -> Tensor:
        return index[0] < outputs.shape[0]

    def advance(index: Tensor, outputs: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        after = step(rest[count].index_select(0, index)[0], rest[:count], rest[count + 1 :])
        return index + 1, outputs.index_put([index], after[0].unsqueeze(0)), *after

    carried = (
        torch.zeros(1, dtype=torch.int64, device=inputs.device),
        inputs.new_zeros(length, *state[0].shape),
        *(part.clone(memory_format=torch.contiguous_format) for part in state),
    )
    results = torch.ops.higher_order.while_loop(unfinished, advance, carried, (inputs, *weights))
    return results[1], results[2:]


def _layers(
    cell: Cell,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    drop: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    def step(given: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor]) -> Sequence[Tensor]:
        hidden, *others = cell(given, linear(state[0], *weights[: 1 + has_biases]), *state)
        for projection in weights[1 + has_biases :]:
            hidden = linear(hidden, projection)
        return hidden, *others

    starts = [initial] if isinstance(initial, Tensor) else initial
    directions = 1 + bidirectional
    each = len(parameters) // (layers * directions)
    x = x.transpose(0, 1) if batch_first else x
    finals = []
    for layer in range(layers):
        x = dropout(x, drop) if layer and drop and train else x
        outputs = []
        for backward in range(directions):
            index = layer * directions + backward
            from_input, *weights = parameters[index * each : (index + 1) * each]
            gates = linear(x, from_input, weights.pop(1) if has_biases else None)
            start = [part[index] for part in starts]
            hidden, final = _scan(step, gates.flip(0) if backward else gates, start, weights)
            outputs.append(hidden.flip(0) if backward else hidden)
            finals.append(final)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals))


RECURRENT: dict[Any, Callable[..., tuple[Tensor, ...]]] = {
    aten.lstm.input: functools.partial(_layers, _lstm_cell),
    aten.gru.input: functools.partial(_layers, _gru_cell),
    aten.rnn_tanh.input: functools.partial(_layers, lambda new, old, _: ((new + old).tanh(),)),
    aten.rnn_relu.input: functools.partial(_layers, lambda new, old, _: ((new + old).relu(),)),
}


@contextlib.contextmanager
def any_length() -> Iterator[None]:
    """Makes torch's tracer infer these layers' shapes from the loops."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    patches = [
        Patch(owner, name, lambda _, rule=rule: rule)  # type: ignore[misc]
        for op, rule in RECURRENT.items()
        for owner, name in [
            (f"torch:ops.{op}.py_kernels", key),
            ("torch._decomp:decomposition_table", op),
        ]
    ]
    with patched(patches):
        _clear_dispatch_caches()
        try:
            yield
        finally:
            _clear_dispatch_caches()


def _clear_dispatch_caches() -> None:
    for op in RECURRENT:
        op._dispatch_cache.clear()
