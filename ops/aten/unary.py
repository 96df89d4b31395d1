"""Functions of one tensor."""

from delegate.ops.aten.casts import cast
from delegate.ops.aten.formula import Formula, register
from delegate.ops.ir.build import compute
from delegate.ops.ir.registry import op
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import need, supported
from delegate.schema.dtypes import DType


def _function(name: str, f32: str, c64: str = "") -> Formula:
    formula = Formula(name, f32, c64=c64, floats=True)
    register(formula, 1)
    return formula


def _rounding(name: str) -> Formula:
    formula = Formula(name, f"{name}(a)", "a", "a", closed=True, cheap=True)
    register(formula, 1)
    return formula


exp = _function("exp", "safe_exp(a)", "complex_exp(a)")
log = _function("log", "safe_log(a)")
sqrt = _function("sqrt", "safe_sqrt(a)")
rsqrt = _function("rsqrt", "inverseSqrt(a)")
reciprocal = _function("reciprocal", "divide(1.0, a)", "complex_div(vec2f(1.0, 0.0), a)")
for _name in ("log2", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh"):
    _function(_name, f"safe_{_name}(a)")
for _name in ("asinh", "acosh", "atanh"):
    _function(_name, f"safe_{_name}(a)")
for _name in ("expm1", "log1p", "erf", "erfc", "erfinv", "lgamma", "digamma"):
    _function(_name, f"{_name}(a)")
_function("exp2", "keep_nan(a, exp2(a))")
_function("asin", "safe_atan2(a, other_leg(a))")
_function("acos", "safe_atan2(other_leg(a), a)")
_function("atan", "safe_atan2(a, 1.0)")

floor, ceil, trunc, round_ = map(_rounding, ("floor", "ceil", "trunc", "round"))

neg = Formula("neg", "negate_if(a, true)", "-a", "i64_sub(vec2u(), a)", c64="-a", cheap=True)
register(neg, 1)
for _name in ("sign", "sgn"):
    register(Formula(_name, "f32_sign(a)", "sign(a)", "i64_sign(a)", "a", closed=True), 1)

_ABS = Formula("abs", "abs(a)", "abs(a)", "i64_abs(a)", cheap=True)
_ANGLE = Formula("angle", "keep_nan(a, select(0.0, PI, f32_rank(a) < 0))", floats=True)
_ROUND_FRACTION = Formula("round_decimals", "divide(round(a * b), b)")
_ROUND_WHOLE = Formula("round_decimals", "round(divide(a, b)) * b")
_MANTISSA = Formula("frexp", "f32_ldexp(a, -f32_exponent(a))", closed=True)


@op("aten.abs.default")
def absolute(x: Tensor) -> Tensor:
    if x.dtype is DType.COMPLEX64:
        return compute("safe_hypot(a.x, a.y)", x, dtype=DType.FLOAT32)
    return _ABS(x)


@op("aten.angle.default")
def angle(x: Tensor) -> Tensor:
    if x.dtype is DType.COMPLEX64:
        return compute("safe_atan2(a.y, a.x)", x, dtype=DType.FLOAT32)
    return _ANGLE(x)


@op("aten.round.decimals")
def round_decimals(x: Tensor, decimals: int = 0) -> Tensor:
    if decimals == 0:
        return round_(x)
    supported(abs(decimals) <= 38, f"10^{decimals} is beyond float32")
    formula = _ROUND_FRACTION if decimals > 0 else _ROUND_WHOLE
    return formula(x, factors=(10.0 ** abs(decimals),))


@op("aten.frexp.Tensor")
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    need(x.dtype.is_float, "needs floats, but they are {}", x.dtype)
    return _MANTISSA(x), compute("f32_exponent(a)", cast(x, DType.FLOAT32), dtype=DType.INT32)
