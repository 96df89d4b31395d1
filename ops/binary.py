"""Sums, products, true quotients and extrema of two operands."""

from delegate.ops.core.registry import op
from delegate.ops.core.tensor import Operand, Scalar, Tensor
from delegate.ops.formula import Formula
from delegate.ops.promotion import float_dtype, result_dtype
from delegate.schema.dtypes import DType

_ADD = Formula("add", "a + b", "a + b", "i64_add(a, b)", "a | b", "a + b")
_SUB = Formula("sub", "a - b", "a - b", "i64_sub(a, b)", c64="a - b")
_MUL = Formula("mul", "a * b", "a * b", "i64_mul(a, b)", "a & b", "complex_mul(a, b)")
_DIV = Formula("div", "divide(a, b)", c64="complex_div(a, b)")
_MAXIMUM = Formula("maximum", "nan_max(a, b)", "max(a, b)", "i64_max(a, b)", "a | b", closed=True)
_MINIMUM = Formula("minimum", "nan_min(a, b)", "min(a, b)", "i64_min(a, b)", "a & b", closed=True)


def _scale(formula: Formula, a: Operand, b: Operand, dtype: DType) -> Tensor:
    if isinstance(b, Tensor) and b.rank > 0:
        return formula(a, b, dtype=dtype)
    return formula(a, dtype=dtype, factors=(b,))


def _sum(formula: Formula, a: Operand, b: Operand, alpha: Scalar) -> Tensor:
    dtype = result_dtype(a, b)
    return formula(a, b if alpha == 1 else _MUL(b, alpha, dtype=dtype), dtype=dtype)


@op("aten.add.Tensor", "aten.add.Scalar")
def add(a: Operand, b: Operand, alpha: Scalar = 1) -> Tensor:
    return _sum(_ADD, a, b, alpha)


@op("aten.sub.Tensor", "aten.sub.Scalar")
def sub(a: Operand, b: Operand, alpha: Scalar = 1) -> Tensor:
    return _sum(_SUB, a, b, alpha)


@op("aten.mul.Tensor", "aten.mul.Scalar")
def mul(a: Operand, b: Operand) -> Tensor:
    return _scale(_MUL, a, b, result_dtype(a, b))


def div(a: Operand, b: Operand) -> Tensor:
    return _scale(_DIV, a, b, float_dtype(a, b))


@op("aten.maximum.default")
def maximum(a: Operand, b: Operand) -> Tensor:
    return _MAXIMUM(a, b)


@op("aten.minimum.default")
def minimum(a: Operand, b: Operand) -> Tensor:
    return _MINIMUM(a, b)
