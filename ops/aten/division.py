"""Division in every rounding mode, and remainders."""

from delegate.ops.aten.binary import div, mul
from delegate.ops.aten.casts import cast, constant_value
from delegate.ops.aten.formula import Formula
from delegate.ops.aten.logical import where
from delegate.ops.aten.promotion import result_dtype
from delegate.ops.aten.unary import absolute, trunc
from delegate.ops.ir.build import buffered, require
from delegate.ops.ir.registry import op
from delegate.ops.ir.tensor import Operand, Tensor
from delegate.ops.ir.tracing import need
from delegate.schema.dtypes import DType


def _formula(name: str, f32: str, mode: str, part: str) -> Formula:
    return Formula(name, f32, f"i32_{mode}_divide(a, b).{part}", f"i64_{mode}_divide(a, b).{part}")


_FLOOR = _formula("floor_divide", "f32_floor_divide(a, b)", "floor", "quotient")
_TRUNC = _formula("trunc_divide", "trunc(divide(a, b))", "trunc", "quotient")
_REMAINDER = _formula("remainder", "f32_remainder(a, b)", "floor", "rest")
_FMOD = _formula("fmod", "f32_fmod(a, b)", "trunc", "rest")
_GCD = Formula("gcd", i64="i64_gcd(a, b)")


@op("aten.div.Tensor", "aten.div.Scalar", "aten.div.Tensor_mode", "aten.div.Scalar_mode")
def divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return div(a, b)
    need(rounding_mode in ("floor", "trunc"), "there is no rounding mode {!r}", rounding_mode)
    formula, dtype = _FLOOR if rounding_mode == "floor" else _TRUNC, result_dtype(a, b)
    if dtype.is_float and not (isinstance(b, Tensor) and b.rank > 0):
        return formula(a, dtype=dtype, factors=(b,))
    if dtype.is_float and formula is _TRUNC:
        return trunc(div(a, b))  # a 16-bit quotient is rounded first
    return _checked(formula, a, b)


@op("aten.floor_divide.default", "aten.floor_divide.Scalar")
def floor_divide(a: Operand, b: Operand) -> Tensor:
    return divide(a, b, "floor")


@op("aten.remainder.Tensor", "aten.remainder.Scalar", "aten.remainder.Scalar_Tensor")
def remainder(a: Operand, b: Operand) -> Tensor:
    return _checked(_REMAINDER, a, b)


@op("aten.fmod.Tensor", "aten.fmod.Scalar")
def fmod(a: Operand, b: Operand) -> Tensor:
    return _checked(_FMOD, a, b)


@op("aten.gcd.default")
def gcd(a: Tensor, b: Tensor) -> Tensor:
    dtype = result_dtype(a, b)
    need(dtype.is_integer, "needs integers, but they are {}", dtype)
    # gcd loops. Fused into another kernel, it would add to a loop count that some drivers cap.
    return buffered(cast(_GCD(cast(a, dtype), cast(b, dtype), dtype=DType.INT64), dtype))


@op("aten.lcm.default")
def lcm(a: Tensor, b: Tensor) -> Tensor:
    common = gcd(a, b)
    return absolute(mul(_TRUNC(a, where(common, common, 1)), b))


def _checked(formula: Formula, a: Operand, b: Operand) -> Tensor:
    dtype = result_dtype(a, b)
    divisor = cast(b, dtype)
    value = constant_value(divisor)
    if dtype.is_integer and not (isinstance(value, int | float) and value != 0):
        divisor = require(divisor, cast(divisor, DType.BOOL), "integer division by zero")
    return formula(a, divisor, dtype=dtype)
