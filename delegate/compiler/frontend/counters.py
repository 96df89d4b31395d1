"""Finds how often a loop runs, where a counter decides that and sizes decide the counter."""

from collections.abc import Mapping

import numpy as np

from delegate.ops.ir.primitives import Expand, Fill, Pointwise, Reshape, Stored
from delegate.ops.ir.sizes import Expr, Size, ceil_div, highest, lowest, maximum
from delegate.ops.ir.tensor import Tensor
from delegate.schema.content import read
from delegate.schema.dtypes import DType

# For `counter OP bound`: the direction that ends the loop, and whether it still runs at the bound.
_COMPARISONS = {"lt": (1, 0), "le": (1, 1), "gt": (-1, 0), "ge": (-1, 1)}
_SIGNS = {"add": 1, "sub": -1}


def iterations_of(
    test: Tensor, updates: Mapping[Tensor, Tensor], given: Mapping[Tensor, Tensor]
) -> Size | None:
    """`updates` has each carried tensor's next value, and `given` each operand's first."""
    name, operands = _pointwise(test)
    if name not in _COMPARISONS or len(operands) != 2:
        return None
    (direction, inclusive), (counter, bound) = _COMPARISONS[name], operands
    if counter not in updates:
        direction, counter, bound = -direction, bound, counter
    if counter not in updates or updates.get(bound, bound) is not bound:
        return None
    name, operands = _pointwise(updates[counter])
    if name not in _SIGNS or len(operands) != 2 or operands[0] is not counter:
        return None
    start, end, step = map(_integer, (given[counter], given.get(bound, bound), operands[1]))
    if start is None or end is None or not isinstance(step, int):
        return None
    step *= _SIGNS[name] * direction
    distance = direction * (end - start) + inclusive
    return maximum(ceil_div(distance, step), 0) if step > 0 else None


def _pointwise(x: Tensor) -> tuple[str, list[Tensor]]:
    x = _unshaped(x)
    is_one = isinstance(x.primitive, Pointwise) and x.numel == 1
    return getattr(x.primitive, "name", "") if is_one else "", [*map(_unshaped, x.args)]


def _unshaped(x: Tensor) -> Tensor:
    while isinstance(x.primitive, Reshape | Expand):
        (x,) = x.args
    return x


def _integer(x: Tensor) -> Size | None:
    """The one element, if it is known before the GPU runs and a sum of two such cannot wrap."""
    x = _unshaped(x)
    if x.dtype not in (DType.INT32, DType.INT64) or x.numel != 1:
        return None
    match x.primitive:
        case Fill(value=int() | Expr() as value):
            pass
        case Stored(role="weight", data=data) if data is not None:
            value = int(np.frombuffer(read(data), x.dtype.numpy, 1)[0])
        case _:
            return None
    return value if max(-lowest(value), highest(value)) < 1 << x.dtype.bits - 2 else None
