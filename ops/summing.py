"""What the ops that sum or compare gathered elements have in common."""

import math
from collections.abc import Sequence

import numpy as np

from delegate.ops.core.build import compute, fill
from delegate.ops.core.tensor import Scalar, Tensor
from delegate.ops.kernels.reduce import Kind
from delegate.ops.reductions import reduce, widened
from delegate.schema.dtypes import DType


def extreme(dtype: DType, highest: bool) -> Scalar:
    """The highest or the lowest value of `dtype`."""
    if dtype is DType.BOOL:
        return highest
    if not dtype.is_integer:
        return math.inf if highest else -math.inf
    limits = np.iinfo(dtype.numpy)
    return int(limits.max if highest else limits.min)


def where_inside(x: Tensor, insides: Sequence[Tensor], outside: Scalar = 0) -> Tensor:
    """`x` where every flag is set."""
    if not insides:
        return x
    code = f"select(b, a, {' & '.join('cdefghij'[: len(insides)])})"
    return compute(code, x, fill(outside, x.dtype), *insides, cheap=True)


def weighted(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """The float32 product of `x` and all the weights."""
    return compute(" * ".join("abcd"[: 1 + len(weights)]), widened(x), *weights, cheap=True)


def reduce_last(x: Tensor, count: int, kind: Kind = "sum") -> Tensor:
    return reduce(x, list(range(x.rank - count, x.rank)), kind)
