"""Tensors made from numbers alone. Those that PyTorch leaves uninitialised are zeros."""

import math
from collections.abc import Sequence

import numpy as np

from delegate.ops.aten import numbers
from delegate.ops.aten.binary import add, div, mul, sub
from delegate.ops.aten.casts import cast
from delegate.ops.aten.numbers import Value
from delegate.ops.aten.powers import power
from delegate.ops.ir import sizes, view
from delegate.ops.ir.addressing import checked_shape
from delegate.ops.ir.arguments import Ignored, ResultDType, UnusedIntegers
from delegate.ops.ir.build import compute, fill, iota
from delegate.ops.ir.primitives import Stored
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import LARGEST_SIZE, Expr, Size, highest, lowest
from delegate.ops.ir.tensor import Operand, Scalar, Tensor
from delegate.ops.ir.tracing import fixed, need, supported
from delegate.schema.dtypes import DType
from delegate.schema.errors import UnsupportedError

_LONGEST_TABLE = 2**20
_TENSOR_ENDS = ("Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")


@op("aten.full.default")
def full(size: Sequence[Size], value: Scalar, *ignored: Ignored, dtype: ResultDType) -> Tensor:
    return fill(value, dtype, checked_shape(size))


@op("aten.zeros.default", "aten.empty.memory_format")
@op("dim_order_ops._empty_dim_order.default")
def zeros(size: Sequence[Size], *ignored: Ignored, dtype: ResultDType) -> Tensor:
    return full(size, 0, dtype=dtype)


@op("aten.empty_strided.default", "aten.empty_permuted.default")
def laid_out(
    size: Sequence[Size], layout: UnusedIntegers, *ignored: Ignored, dtype: ResultDType
) -> Tensor:
    return zeros(size, dtype=dtype)


@op("aten.ones.default")
def ones(size: Sequence[Size], *ignored: Ignored, dtype: ResultDType) -> Tensor:
    return full(size, 1, dtype=dtype)


@op("aten.scalar_tensor.default")
def scalar_tensor(value: Scalar, *ignored: Ignored, dtype: ResultDType) -> Tensor:
    return fill(value, dtype)


@op("aten.full_like.default", "aten.fill.Scalar", "aten.fill.Tensor")
def full_like(x: Tensor, value: Operand, *ignored: Ignored, dtype: ResultDType) -> Tensor:
    return view.expand(cast(value, dtype), x.shape)


@op("aten.zeros_like.default", "aten.empty_like.default", "aten.zero.default")
def zeros_like(x: Tensor, *ignored: Ignored, dtype: ResultDType) -> Tensor:
    return fill(0, dtype, x.shape)


@op("aten.ones_like.default")
def ones_like(x: Tensor, *ignored: Ignored, dtype: ResultDType) -> Tensor:
    return fill(1, dtype, x.shape)


@op("aten.eye.m")
def eye(rows: Size, columns: Size, *ignored: Ignored, dtype: ResultDType) -> Tensor:
    shape = checked_shape([rows, columns])
    diagonal = compute("a == b", iota(shape, 0), iota(shape, 1), dtype=DType.BOOL, cheap=True)
    return cast(diagonal, dtype)


@op("aten.eye.default")
def square_eye(size: Size, *ignored: Ignored, dtype: ResultDType) -> Tensor:
    return eye(size, size, dtype=dtype)


@op("aten.arange.default")
def arange_to(end: Value, *ignored: Ignored, dtype: ResultDType) -> Tensor:
    return arange(0, end, 1, dtype=dtype)


@op("aten.arange.start")
def arange_between(start: Value, end: Value, *ignored: Ignored, dtype: ResultDType) -> Tensor:
    return arange(start, end, 1, dtype=dtype)


@op("aten.arange.start_step")
def arange(
    start: Value, end: Value, step: Value = 1, *ignored: Ignored, dtype: ResultDType
) -> Tensor:
    start, end, step = map(numbers.whole, (start, end, step))
    if dtype is DType.INT64:  # in PyTorch only this dtype counts its elements in integers
        start, end, step = map(numbers.trunc, (start, end, step))
    count = _range_length(start, end, step)
    need(count >= 0, "a step of {} does not lead from {} to {}", step, start, end)
    if dtype.is_integer:
        start, step = numbers.trunc(start), numbers.trunc(step)
    work = _range_dtype(start, step, count)
    supported(work.is_integer or dtype.bits <= 32, f"fractions are not computed in {dtype}")
    line = cast(iota([count]), work)
    if work.is_float:
        start, step = numbers.to_float(start), numbers.to_float(step)
    line = line if step == 1 else mul(line, step)
    return cast(line if start == 0 else add(line, start), dtype)


def _range_length(start: Value, end: Value, step: Value) -> Size:
    span = numbers.sub(end, start)
    need(numbers.ne(step, 0), "the step must not be zero")
    if isinstance(span, int | Expr) and isinstance(step, int | Expr):
        return sizes.select(step > 0, sizes.ceil_div(span, step), sizes.ceil_div(-span, -step))
    return numbers.ceil(numbers.truediv(span, step))


def _range_dtype(start: Value, step: Value, count: Size) -> DType:
    """The cheapest dtype that holds every element exactly; float32 for fractions."""
    if not (isinstance(start, int | Expr) and isinstance(step, int | Expr)):
        return DType.FLOAT32
    ends = (start, start + step * (count - 1))
    reach = max(max(highest(end), -lowest(end)) for end in ends)
    return DType.INT32 if reach <= LARGEST_SIZE else DType.INT64


@op("aten.linspace.default")
def linspace(
    start: Value, end: Value, steps: Size, *ignored: Ignored, dtype: ResultDType
) -> Tensor:
    """As in PyTorch, the first half counts up from `start` and the second down from `end`."""
    need(steps >= 0, "the number of steps must not be negative, but it is {}", steps)
    if not dtype.is_float or dtype is DType.FLOAT64:
        return _linspace_table(start, end, fixed(steps, f"the length of a {dtype} linspace"), dtype)
    step = numbers.truediv(numbers.sub(end, start), sizes.maximum(steps - 1, 1))
    return _line(steps, dtype, *map(numbers.to_float, (start, end, step)))


@op(*(f"aten.linspace.{form}" for form in _TENSOR_ENDS))
def linspace_between(
    start: Operand, end: Operand, steps: Size, *ignored: Ignored, dtype: ResultDType
) -> Tensor:
    """Registered because torch's decomposition rounds integers differently from eager mode."""
    supported(dtype.is_float and dtype.bits <= 32, f"a {dtype} linspace is computed in float64")
    checked_shape([steps])
    first, last = (view.expand(cast(x, DType.FLOAT32), ()) for x in (start, end))
    return _line(steps, dtype, first, last, div(sub(last, first), sizes.maximum(steps - 1, 1)))


def _line(steps: Size, dtype: DType, start: Operand, end: Operand, step: Operand) -> Tensor:
    code = "select(d - e * f32(b - 1 - a), c + e * f32(a), a < max(b / 2, 1))"
    return cast(compute(code, iota([steps]), steps, start, end, step, dtype=DType.FLOAT32), dtype)


@op(*(f"aten.logspace.{form}" for form in ("default", *_TENSOR_ENDS)))
def logspace(
    start: Operand,
    end: Operand,
    steps: Size,
    base: float = 10,
    *ignored: Ignored,
    dtype: ResultDType,
) -> Tensor:
    supported(dtype is DType.FLOAT32, f"PyTorch computes a {dtype} logspace in float64")
    return power(base, linspace_between(start, end, steps, dtype=dtype))


def _linspace_table(start: Value, end: Value, steps: int, dtype: DType) -> Tensor:
    """A linspace computed on the host, since integer and float64 results need float64
    arithmetic."""
    if not (isinstance(start, int | float) and isinstance(end, int | float)):
        raise UnsupportedError(f"the ends of a {dtype} linspace must not vary between calls")
    supported(steps <= _LONGEST_TABLE, f"a {dtype} linspace of {steps} steps is too long")
    if dtype.is_integer:
        need(math.isfinite(start) and math.isfinite(end), "the ends must be finite")
        start, end = float(int(start)), float(int(end))
    index, step = np.arange(steps), (float(end) - float(start)) / max(steps - 1, 1)
    values = np.where(index < max(steps // 2, 1), start + step * index, end - step * index[::-1])
    with np.errstate(invalid="ignore"):
        data = values.astype(dtype.numpy).tobytes()
    return Tensor(
        Stored("weight", "linspace", (data, dtype), memoryview(data)), (), (steps,), dtype
    )
