"""Cumulative sums, products and extrema."""

from delegate.ops.aten.casts import cast
from delegate.ops.aten.comparisons import eq, ne
from delegate.ops.aten.reductions import widened
from delegate.ops.ir.addressing import at_least_1d, count_up, integers
from delegate.ops.ir.arguments import ResultDType
from delegate.ops.ir.registry import op
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import supported
from delegate.ops.ir.view import axis, reshape
from delegate.ops.kernels.scan import scan
from delegate.schema.dtypes import DType

_LOG_ADD_EXP = "nan_max(a, b) + select(0.0, log1p(exp(-abs(a - b))), is_finite(a) & is_finite(b))"
# For each kind and working dtype: how two values combine, and the identity.
_SCANS = {
    "sum": {
        DType.FLOAT32: ("a + b", "0.0"),
        DType.INT32: ("a + b", "0"),
        DType.INT64: ("i64_add(a, b)", "vec2u()"),
        DType.COMPLEX64: ("a + b", "vec2f()"),
    },
    "prod": {
        DType.FLOAT32: ("a * b", "1.0"),
        DType.INT32: ("a * b", "1"),
        DType.INT64: ("i64_mul(a, b)", "vec2u(1u, 0u)"),
    },
    "max": {
        DType.FLOAT32: ("nan_max(a, b)", "-infinity()"),
        DType.INT32: ("max(a, b)", "i32(-0x80000000)"),
        DType.INT64: ("i64_max(a, b)", "vec2u(0u, SIGN_BIT)"),
    },
    "min": {
        DType.FLOAT32: ("nan_min(a, b)", "infinity()"),
        DType.INT32: ("min(a, b)", "0x7fffffff"),
        DType.INT64: ("i64_min(a, b)", "~vec2u(0u, SIGN_BIT)"),
    },
    "logsumexp": {DType.FLOAT32: (_LOG_ADD_EXP, "-infinity()")},
}


def _cumulate(x: Tensor, dim: int, kind: str) -> Tensor:
    wide = widened(x)
    supported(wide.dtype in _SCANS[kind], f"a cumulative {kind} is not computed in {x.dtype}")
    return cast(scan(wide, axis(dim, x.rank), *_SCANS[kind][wide.dtype]), x.dtype)


@op("aten.cumsum.default")
def cumsum(x: Tensor, dim: int, dtype: ResultDType) -> Tensor:
    return _cumulate(cast(x, dtype), dim, "sum")


@op("aten.cumprod.default")
def cumprod(x: Tensor, dim: int, dtype: ResultDType) -> Tensor:
    return _cumulate(cast(x, dtype), dim, "prod")


@op("aten.logcumsumexp.default", "aten._logcumsumexp.default")
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _cumulate(x, dim, "logsumexp")


def _extremes(x: Tensor, dim: int, kind: str) -> tuple[Tensor, Tensor]:
    """The running extreme, and the last position so far that held it or a NaN."""
    line, dim = at_least_1d(x), axis(dim, x.rank)
    best = _cumulate(line, dim, kind)
    position = count_up(line.shape[dim], line.rank - 1 - dim)
    holders = integers("select(0, a, b | c)", position, eq(line, best), ne(line, line))
    indices = cast(_cumulate(holders, dim, "max"), DType.INT64)
    return reshape(best, x.shape), reshape(indices, x.shape)


@op("aten.cummax.default")
def cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _extremes(x, dim, "max")


@op("aten.cummin.default")
def cummin(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _extremes(x, dim, "min")
