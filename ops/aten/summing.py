"""Helpers for the ops that reduce over gathered elements: pooling, sampling and sorting."""

import math
from collections.abc import Sequence

from delegate.ops.aten.reductions import reduce, widened
from delegate.ops.ir.build import compute, fill
from delegate.ops.ir.tensor import Scalar, Tensor
from delegate.ops.ir.tracing import supported
from delegate.ops.kernels.reduce import Kind
from delegate.schema.dtypes import DType


def extreme(dtype: DType, highest: bool) -> Scalar:
    """The highest or the lowest value of `dtype`."""
    if dtype is DType.BOOL:
        return highest
    if not dtype.is_integer:
        return math.inf if highest else -math.inf
    limits = dtype.limits
    return int(limits.max if highest else limits.min)


def order_keys(x: Tensor, descending: bool = False) -> Tensor:
    """Integers that sort as `x` does, with NaN as the highest value."""
    supported(not x.dtype.is_complex, "complex numbers have no order")
    if x.dtype is DType.FLOAT64:
        code = "select(f64_rank(a), ~vec2u(0u, SIGN_BIT), f64_is_nan(a))"
    elif x.dtype.is_float:
        code = "select(f32_rank(a), 0x7fffffff, is_nan(a))"
    else:
        code = "i32(a)" if x.dtype is DType.BOOL else "a"
    dtype = DType.INT64 if x.dtype.bits > 32 else DType.INT32
    return compute(f"~{code}" if descending else code, x, dtype=dtype, cheap=True)


def where_inside(x: Tensor, insides: Sequence[Tensor], outside: Scalar = 0) -> Tensor:
    """`x` where all of `insides` are true, and `outside` elsewhere."""
    if not insides:
        return x
    code = f"select(b, a, {' & '.join('cdefghij'[: len(insides)])})"
    return compute(code, x, fill(outside, x.dtype), *insides, cheap=True)


def weighted(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """The float32 product of `x` and all the weights."""
    return compute(" * ".join("abcd"[: 1 + len(weights)]), widened(x), *weights, cheap=True)


def reduce_last(x: Tensor, count: int, kind: Kind = "sum") -> Tensor:
    return reduce(x, list(range(x.rank - count, x.rank)), kind)
