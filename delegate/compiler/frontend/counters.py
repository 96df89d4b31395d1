"""Finds the trip count of a loop whose induction variable has a constant step."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from delegate.compiler.ir.host import Counter
from delegate.compiler.ir.trace import Trace
from delegate.ops.ir.primitives import Expand, Fill, Pointwise, Reshape, Stored
from delegate.ops.ir.sizes import Expr, Size, as_linear, ceil_div, highest, lowest, maximum
from delegate.ops.ir.tensor import Tensor
from delegate.schema.content import read
from delegate.schema.dtypes import DType

# For `counter OP bound`: the direction that ends the loop, and whether it still runs at the bound.
_COMPARISONS = {"lt": (1, 0), "le": (1, 1), "gt": (-1, 0), "ge": (-1, 1)}
_SIGNS = {"add": 1, "sub": -1}


class _Stepping(NamedTuple):
    """`counter` gains `sign * step` for as long as `direction * (bound - counter)` is positive."""

    counter: Tensor
    bound: Tensor
    step: Tensor
    sign: int
    direction: int
    inclusive: int  # 1 if the loop also runs at the bound


def iterations_of(
    test: Tensor, updates: Mapping[Tensor, Tensor], given: Mapping[Tensor, Tensor]
) -> Size | None:
    """The loop's trip count, or None if it is not known before the GPU runs.

    `updates` has each carried tensor's next value, and `given` each operand's first.
    """
    found = _stepping(test, updates, {})
    if found is None:
        return None
    first = given[found.counter], given.get(found.bound, found.bound), found.step
    start, end, step = map(_integer, first)
    if start is None or end is None or not isinstance(step, int):
        return None
    step *= found.sign * found.direction
    distance = found.direction * (end - start) + found.inclusive
    return maximum(ceil_div(distance, step), 0) if step > 0 else None


def host_counter(test: Trace, body: Trace, carried: int) -> Counter | None:
    """The counter of a host-driven loop, whose test and body have inputs of their own."""
    asked, inputs = ([value for _, value in block.inputs] for block in (test, body))
    if isinstance(test.outputs[0], Expr):
        return _number_counter(test.outputs[0], asked[:carried], inputs, body.outputs)
    tensors = [i for i, value in enumerate(inputs) if isinstance(value, Tensor)]
    updates = {inputs[i]: body.outputs[i] for i in tensors if i < carried}
    if not all(isinstance(x, Tensor) for x in (test.outputs[0], *updates.values())):
        return None
    found = _stepping(test.outputs[0], updates, {asked[i]: inputs[i] for i in tensors})
    if found is None or not isinstance(step := _value(found.step), int | float):
        return None
    positions = {inputs[i]: i for i in tensors}
    bound = 0 if found.bound in positions else _value(found.bound)
    step *= found.sign * found.direction
    if not isinstance(bound, int | float) or not step > 0:
        return None
    # Rounding at most doubles a float's step.
    step *= found.direction * (2 if found.counter.dtype.is_float else 1)
    return Counter(positions[found.counter], step, bound, positions.get(found.bound))


def _number_counter(
    test: Expr, asked: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any]
) -> Counter | None:
    """The counter, if it is a Python integer and the test has the form `scale * i + shift < 0`."""
    linear = as_linear(test.operands[0]) if test.op == "lt" and test.operands[1] == 0 else None
    if linear is None:
        return None
    scale, symbol, shift = linear
    for position, (value, before, after) in enumerate(zip(asked, inputs, outputs)):
        step = after - before if value is symbol and isinstance(after, Expr) else None
        if isinstance(step, int) and step * scale > 0:
            return Counter(position, step, -shift / scale)
    return None


def _stepping(
    test: Tensor, updates: Mapping[Tensor, Tensor], in_body: Mapping[Tensor, Tensor]
) -> _Stepping | None:
    """Matches a test against a stepped counter. `in_body` maps the test's inputs to the body's."""
    name, operands = _pointwise(test)
    if name not in _COMPARISONS or len(operands) != 2:
        return None
    direction, inclusive = _COMPARISONS[name]
    counter, bound = (in_body.get(x, x) for x in operands)
    if counter not in updates:
        direction, counter, bound = -direction, bound, counter
    if counter not in updates or updates.get(bound, bound) is not bound:
        return None
    name, operands = _pointwise(updates[counter])
    if name not in _SIGNS or len(operands) != 2 or operands[0] is not counter:
        return None
    return _Stepping(counter, bound, operands[1], _SIGNS[name], direction, inclusive)


def _pointwise(x: Tensor) -> tuple[str, list[Tensor]]:
    x = _unshaped(x)
    is_one = isinstance(x.primitive, Pointwise) and x.numel == 1
    return getattr(x.primitive, "name", "") if is_one else "", [*map(_unshaped, x.args)]


def _unshaped(x: Tensor) -> Tensor:
    while isinstance(x.primitive, Reshape | Expand):
        (x,) = x.args
    return x


def _value(x: Tensor) -> object:
    """The one element, if it is known before the GPU runs."""
    x = _unshaped(x)
    match x.primitive if x.numel == 1 else None:
        case Fill(value=value):
            return value
        case Stored(role="weight", data=data) if data is not None and x.dtype is not DType.UINT4:
            return np.frombuffer(read(data), x.dtype.numpy, 1).item()
    return None


def _integer(x: Tensor) -> Size | None:
    """The one element, if it is known before the GPU runs and a sum of two such cannot wrap."""
    value = _value(x) if x.dtype in (DType.INT32, DType.INT64) else None
    if not isinstance(value, int | Expr):
        return None
    return value if max(-lowest(value), highest(value)) < 1 << x.dtype.bits - 2 else None
