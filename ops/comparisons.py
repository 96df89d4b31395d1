"""Comparisons. Floats are compared on their bits, since GPUs mishandle NaN and subnormals."""

from delegate.ops.core.registry import op
from delegate.ops.core.tensor import Operand, Tensor
from delegate.ops.formula import Formula


def _equality(name: str, prefix: str) -> Formula:
    codes = (
        "f32_equal(a, b)",
        "a == b",
        "i64_equal(a, b)",
        "a == b",
        "f32_equal(a.x, b.x) & f32_equal(a.y, b.y)",
        "f64_equal(a, b)",
        "f64_equal(a.xy, b.xy) & f64_equal(a.zw, b.zw)",
    )
    f32, i32, i64, boolean, c64, f64, c128 = (f"{prefix}({code})" for code in codes)
    return Formula(name, f32, i32, i64, boolean, c64, f64, c128, predicate=True)


def _order(name: str, sign: str, i64: str) -> Formula:
    return Formula(
        name,
        f32=f"(f32_rank(a) {sign} f32_rank(b)) & !either_nan(a, b)",
        i32=f"a {sign} b",
        i64=i64.format(a="a", b="b"),
        boolean=f"i32(a) {sign} i32(b)",
        f64=i64.format(a="f64_rank(a)", b="f64_rank(b)") + " & !f64_is_nan(a) & !f64_is_nan(b)",
        predicate=True,
    )


_EQ = _equality("eq", "")
_NE = _equality("ne", "!")
_LT = _order("lt", "<", "i64_less({a}, {b})")
_LE = _order("le", "<=", "!i64_less({b}, {a})")
_GT = _order("gt", ">", "i64_less({b}, {a})")
_GE = _order("ge", ">=", "!i64_less({a}, {b})")


@op("aten.eq.Tensor", "aten.eq.Scalar")
def eq(a: Operand, b: Operand) -> Tensor:
    return _EQ(a, b)


@op("aten.ne.Tensor", "aten.ne.Scalar")
def ne(a: Operand, b: Operand) -> Tensor:
    return _NE(a, b)


@op("aten.lt.Tensor", "aten.lt.Scalar")
def lt(a: Operand, b: Operand) -> Tensor:
    return _LT(a, b)


@op("aten.le.Tensor", "aten.le.Scalar")
def le(a: Operand, b: Operand) -> Tensor:
    return _LE(a, b)


@op("aten.gt.Tensor", "aten.gt.Scalar")
def gt(a: Operand, b: Operand) -> Tensor:
    return _GT(a, b)


@op("aten.ge.Tensor", "aten.ge.Scalar")
def ge(a: Operand, b: Operand) -> Tensor:
    return _GE(a, b)
