"""Sums, products, extrema and other functions of two operands."""

from delegate.ops.aten.casts import cast
from delegate.ops.aten.formula import Formula, register
from delegate.ops.aten.promotion import float_dtype, result_dtype
from delegate.ops.ir.build import compute, filled_with
from delegate.ops.ir.primitives import Pointwise
from delegate.ops.ir.registry import op
from delegate.ops.ir.tensor import Operand, Scalar, Tensor
from delegate.ops.ir.tracing import supported
from delegate.ops.ir.view import unviewed
from delegate.schema.dtypes import DType

_ADD = Formula("add", "a + b", "a + b", "i64_add(a, b)", "a | b", "a + b")
_SUB = Formula("sub", "a - b", "a - b", "i64_sub(a, b)", c64="a - b")
_MUL = Formula("mul", "a * b", "a * b", "i64_mul(a, b)", "a & b", "complex_mul(a, b)")
_DIV = Formula("div", "divide(a, b)", c64="complex_div(a, b)")

maximum = Formula("maximum", "nan_max(a, b)", "max(a, b)", "i64_max(a, b)", "a | b", closed=True)
minimum = Formula("minimum", "nan_min(a, b)", "min(a, b)", "i64_min(a, b)", "a & b", closed=True)


def _ignoring_nan(name: str, like: Formula, function: str) -> Formula:
    code = f"select(select({function}(a, b), a, is_nan(b)), b, is_nan(a))"
    return Formula(name, code, like.i32, like.i64, like.boolean, closed=True)


for _formula in (
    maximum,
    minimum,
    _ignoring_nan("fmax", maximum, "max"),
    _ignoring_nan("fmin", minimum, "min"),
    Formula("atan2", "safe_atan2(a, b)", floats=True),
    Formula("hypot", "safe_hypot(a, b)"),
):
    register(_formula, 2)
register(Formula("copysign", "copy_sign(a, b)", floats=True, closed=True), 2, "Tensor", "Scalar")


@op("aten.add.Tensor", "aten.add.Scalar")
def add(a: Operand, b: Operand, alpha: Scalar = 1) -> Tensor:
    return _sum(_ADD, a, b, alpha)


@op("aten.sub.Tensor", "aten.sub.Scalar")
def sub(a: Operand, b: Operand, alpha: Scalar = 1) -> Tensor:
    return _sum(_SUB, a, b, alpha)


@op("aten.rsub.Tensor", "aten.rsub.Scalar")
def rsub(a: Operand, b: Operand, alpha: Scalar = 1) -> Tensor:
    return sub(b, a, alpha)


@op("aten.mul.Tensor", "aten.mul.Scalar")
def mul(a: Operand, b: Operand) -> Tensor:
    return _scale(_MUL, a, b, result_dtype(a, b))


def div(a: Operand, b: Operand) -> Tensor:
    return _scale(_DIV, a, b, float_dtype(a, b))


@op("aten.nextafter.default")
def nextafter(a: Tensor, b: Tensor) -> Tensor:
    supported(result_dtype(a, b) is DType.FLOAT32, "nextafter is computed only in float32")
    return Formula("nextafter", "f32_next_after(a, b)")(a, b)


def _scale(formula: Formula, a: Operand, b: Operand, dtype: DType) -> Tensor:
    if isinstance(b, Tensor) and b.rank > 0:
        return formula(a, b, dtype=dtype)
    return formula(a, dtype=dtype, factors=(b,))


def _sum(formula: Formula, a: Operand, b: Operand, alpha: Scalar) -> Tensor:
    dtype = result_dtype(a, b)
    left, right = cast(a, dtype), cast(b, dtype)
    if alpha != 1 and dtype.is_float and dtype.bits < 32:  # PyTorch does not round alpha * b
        scaled = _MUL(right, cast(alpha, dtype), dtype=DType.FLOAT32)
        return cast(formula(left, scaled, dtype=DType.FLOAT32), dtype)
    if alpha != 1:
        right = _MUL(right, alpha, dtype=dtype)
    if dtype.is_float and _may_cancel(left, right, formula is _SUB):
        if len(_terms(left)) >= len(_terms(right)):
            left = compute("hidden(a, b)", left, 0.0, cheap=True)
        else:
            right = compute("hidden(a, b)", right, 0.0, cheap=True)
    return formula(left, right, dtype=dtype)


def _may_cancel(a: Tensor, b: Tensor, subtracts: bool) -> bool:
    """Whether the operands share an addend that cancels.

    Shader compilers fold x - x to 0 and (x + y) - y to x, which loses NaN and a rounding.
    """
    return any(
        x == y and (subtracts == (sign == other)) for x, sign in _terms(a) for y, other in _terms(b)
    )


def _terms(x: Tensor) -> list[tuple[object, int]]:
    """`x` and its addends, one level deep, each with its sign. A fill is given by its value."""
    x = unviewed(x)
    name = x.primitive.name if isinstance(x.primitive, Pointwise) else ""
    signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}.get(name, ())
    terms = [(x, 1), *zip(map(unviewed, x.args), signs)]
    return [(term if filled_with(term) is None else filled_with(term), s) for term, s in terms]
