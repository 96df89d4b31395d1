"""Comparisons. Floats are compared on their bits, since GPUs mishandle NaN and subnormals."""

from delegate.ops.aten.casts import constant_value
from delegate.ops.aten.formula import Formula, register
from delegate.ops.ir.build import fill
from delegate.ops.ir.primitives import Iota, Pointwise
from delegate.ops.ir.registry import op
from delegate.ops.ir.tensor import Operand, Tensor
from delegate.ops.ir.view import unviewed
from delegate.schema.dtypes import DType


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


eq = _equality("eq", "")
ne = _equality("ne", "!")
lt = _order("lt", "<", "i64_less({a}, {b})")
le = _order("le", "<=", "!i64_less({b}, {a})")
gt = _order("gt", ">", "i64_less({b}, {a})")
ge = _order("ge", ">=", "!i64_less({a}, {b})")

for _formula in (eq, ne, lt, le, gt):
    register(_formula, 2, "Tensor", "Scalar")


@op("aten.ge.Tensor", "aten.ge.Scalar")
def at_least(a: Operand, b: Operand) -> Tensor:
    """transformers lets every query attend by `positions >= 0`, which must not make a mask."""
    if type(b) is int and b == 0 and isinstance(a, Tensor) and _counts_from_zero(a):
        return fill(True, DType.BOOL, a.shape)
    return ge(a, b)


def _counts_from_zero(x: Tensor) -> bool:
    x = unviewed(x)
    if not isinstance(x.primitive, Pointwise):
        return isinstance(x.primitive, Iota)
    name = x.primitive.name
    keeps_values = name == "cast" or (name == "add" and constant_value(x.args[1]) == 0)
    return keeps_values and x.dtype in (DType.INT32, DType.INT64) and _counts_from_zero(x.args[0])


def _test_for(name: str, f32: str, f64: str) -> Formula:
    """A property of floats. A complex number has it if either part does."""
    c64, c128 = f"{f32}(a.x) | {f32}(a.y)", f"{f64}(a.xy) | {f64}(a.zw)"
    no = "false"
    return Formula(name, f"{f32}(a)", no, no, no, c64, f"{f64}(a)", c128, predicate=True)


_NEGATIVE = "i64_is_negative(a)"
for _formula in (
    _test_for("isnan", "is_nan", "f64_is_nan"),
    _test_for("isinf", "is_infinite", "f64_is_infinite"),
    Formula("signbit", "has_sign(a)", "a < 0", _NEGATIVE, "false", f64=_NEGATIVE, predicate=True),
):
    register(_formula, 1)
