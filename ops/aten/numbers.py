"""Arithmetic on sizes and other run-time numbers. The host evaluates it for each call."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from delegate.ops.ir import sizes, tracing, view
from delegate.ops.ir.arguments import Ignored
from delegate.ops.ir.build import host_call, read_integer
from delegate.ops.ir.evaluation import evaluator
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import INT64_MAX, INT64_MIN, Condition, Expr, Real, Size
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import need, supported
from delegate.schema.dtypes import DType
from delegate.schema.errors import FormatError

Value: TypeAlias = bool | int | float | Expr | Real


@op("sym_size.int", "aten.sym_size.int")
def size(x: Tensor, dim: int) -> Size:
    need(x.rank > 0, "a scalar has no dims")
    return x.shape[view.axis(dim, x.rank)]


@op("aten.sym_numel.default")
def numel(x: Tensor) -> Size:
    return x.numel


def _folded(name: str, *operands: Value) -> Any:
    """Constant folding: applies one of `evaluation.OPERATORS` to fixed numbers."""
    try:
        return evaluator([Real(name, operands)])([])[0]
    except (ArithmeticError, ValueError):
        raise FormatError(f"{name} has no result for {operands}") from None


def _is_fixed(*operands: Value) -> bool:
    return not any(isinstance(x, Expr | Real) for x in operands)


def _real(name: str, *operands: Value) -> Value:
    return float(_folded(name, *operands)) if _is_fixed(*operands) else Real(name, operands)


def _bounded(value: Size) -> Size:
    need(isinstance(value, Expr) or INT64_MIN <= value <= INT64_MAX, "the result overflows int64")
    return value


def _arithmetic(name: str, on_sizes: Callable[[Size, Size], Size]) -> Callable[..., Value]:
    def apply(a: Value, b: Value) -> Value:
        if name in ("floordiv", "mod"):
            need(ne(b, 0), "division by zero")
        if isinstance(a, int | Expr) and isinstance(b, int | Expr):
            return _bounded(on_sizes(a, b))
        return _real(name, a, b)

    return apply


add = op("add")(_arithmetic("add", operator.add))
sub = op("sub")(_arithmetic("sub", operator.sub))
mul = op("mul")(_arithmetic("mul", operator.mul))
op("floordiv")(_arithmetic("floordiv", operator.floordiv))
op("mod")(_arithmetic("mod", operator.mod))
op("sym_min")(_arithmetic("min", sizes.minimum))
op("sym_max")(_arithmetic("max", sizes.maximum))


@op("neg")
def neg(a: Value) -> Value:
    return mul(a, -1)


@op("truediv")
def truediv(a: Value, b: Value) -> Value:
    need(ne(b, 0), "division by zero")
    return _real("truediv", a, b)


@op("pow")
def power(a: Value, b: Value) -> Value:
    if not (isinstance(a, int | Expr) and isinstance(b, int | Expr)) or (b < 0) is True:
        return _real("pow", a, b)
    if isinstance(b, int) and b <= 4:
        return _bounded(sizes.product([a] * b))
    need(sizes.all_of(b >= 0, b < 64), "the exponent must be in [0, 64), but it is {}", b)
    # By repeated squaring. The products stay opaque, as polynomials would grow without bound.
    factors = []
    for bit in range(6):
        factors.append(sizes.select(sizes.equal(b // 2**bit % 2, 1), a, 1))
        a = _opaque_product(a, a)
    return _bounded(functools.reduce(_opaque_product, factors))


def _opaque_product(a: Size, b: Size) -> Size:
    if not (isinstance(a, Expr) and isinstance(b, Expr)):
        return a * b
    reach = max(-a.low, a.high) * max(-b.low, b.high)
    return sizes.opaque("mul", a, b, low=-reach if min(a.low, b.low) < 0 else 0, high=reach)


@op("sym_float")
def to_float(a: Value) -> Value:
    return _real("float", a)


def _rounding(name: str) -> Callable[[Value], Size]:
    def apply(a: Value) -> Size:
        if isinstance(a, Real):
            return sizes.opaque(name, a)
        return a if isinstance(a, Expr) else _bounded(_folded(name, a))

    return apply


trunc = op("trunc", "sym_int")(_rounding("trunc"))
ceil = op("ceil")(_rounding("ceil"))
op("floor")(_rounding("floor"))
op("round")(_rounding("round"))


def whole(a: Value) -> Value:
    """Turns a whole float into an int, so that comparisons with sizes can still be proved."""
    return int(a) if isinstance(a, float) and a.is_integer() and abs(a) <= 2**53 else a


def _comparison(
    name: str, on_sizes: Callable[[Size, Size], Condition]
) -> Callable[[Value, Value], Condition]:
    def apply(a: Value, b: Value) -> Condition:
        a, b = whole(a), whole(b)
        if isinstance(a, int | Expr) and isinstance(b, int | Expr):
            return on_sizes(a, b)
        return bool(_folded(name, a, b)) if _is_fixed(a, b) else sizes.condition(name, a, b)

    return apply


eq = op("eq")(_comparison("eq", sizes.equal))
lt = op("lt")(_comparison("lt", operator.lt))
le = op("le")(_comparison("le", operator.le))


@op("ne")
def ne(a: Value, b: Value) -> Condition:
    return sizes.negate(eq(a, b))


@op("gt")
def gt(a: Value, b: Value) -> Condition:
    return lt(b, a)


@op("ge")
def ge(a: Value, b: Value) -> Condition:
    return le(b, a)


def truth(a: Value) -> Condition:
    return a if isinstance(a, Expr) and (a.low, a.high) == (0, 1) else ne(a, 0)


@op("and")
def both(a: Value, b: Value) -> Condition:
    return sizes.all_of(truth(a), truth(b))


@op("or")
def either(a: Value, b: Value) -> Condition:
    return sizes.any_of(truth(a), truth(b))


@op("sym_not")
def opposite(a: Value) -> Condition:
    return sizes.negate(truth(a))


@op("sym_ite")
def choose(condition: Value, a: Value, b: Value) -> Value:
    holds = truth(condition)
    if isinstance(a, int | Expr) and isinstance(b, int | Expr):
        return sizes.select(holds, a, b)
    return _real("select", holds, a, b)


@op("aten._local_scalar_dense.default", "aten.item.default")
def item(x: Tensor) -> Value:
    need(sizes.equal(x.numel, 1), "needs one element, but there are {}", x.numel)
    supported(not x.dtype.is_complex, "a complex number cannot be read back")
    if x.dtype is DType.BOOL:
        return sizes.equal(read_integer(x, 0, 1, planning_value=1), 1)
    if x.dtype.is_integer:
        return read_integer(x, INT64_MIN, INT64_MAX, planning_value=1)
    value = tracing.current().new_real()
    host_call(lambda array: [float(array.item())], [x], [], [value])
    return value


@op("aten._assert_scalar.default")
def assert_scalar(condition: Value, message: str = "an assertion of the model failed") -> None:
    need(truth(condition), "{}", message)


@op("aten._assert_async.default", "aten._assert_async.msg")
def assert_tensor(x: Tensor, message: str = "an assertion of the model failed") -> None:
    assert_scalar(item(x), message)


@op("aten._assert_tensor_metadata.default")
@op("aten.sym_constrain_range.default", "aten.sym_constrain_range_for_size.default")
def annotation(*ignored: Ignored) -> None:
    """A no-op: these ops only inform torch's tracer."""
