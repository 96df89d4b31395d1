"""Sorting, selecting by rank and searching. Sorts are stable, and NaN is the highest value."""

from delegate.ops.aten.casts import cast
from delegate.ops.aten.comparisons import eq
from delegate.ops.aten.promotion import result_dtype
from delegate.ops.aten.random import random_bits
from delegate.ops.aten.reductions import reduce
from delegate.ops.aten.summing import order_keys
from delegate.ops.ir.addressing import at_least_1d, checked, flat, integers, take_along
from delegate.ops.ir.arguments import Ignored, ResultDType
from delegate.ops.ir.build import fill
from delegate.ops.ir.kernel import wgsl_type
from delegate.ops.ir.layout import Shape
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import Size, all_of
from delegate.ops.ir.tensor import Operand, Tensor
from delegate.ops.ir.tracing import need, need_equal, supported
from delegate.ops.ir.view import axis, merge, move, narrow, reshape
from delegate.ops.kernels.search import search
from delegate.ops.kernels.sort import lowest_first
from delegate.schema.dtypes import DType

# Whether the element `a` comes before the value `b`, when searching from the left and the right.
_PRECEDES = {
    "f32": tuple(f"either_nan(a, b) | (f32_rank(b) {sign} f32_rank(a))" for sign in (">", ">=")),
    "i32": ("b > a", "b >= a"),
    "vec2u": ("i64_less(a, b)", "!i64_less(b, a)"),
}


def _leading(x: Tensor, dim: int, count: Size | None, descending: bool) -> tuple[Tensor, Tensor]:
    """The first `count` values of the sorted dim, or all, and their positions."""
    dim = axis(dim, x.rank)
    length = at_least_1d(x).shape[dim]
    count = length if count is None else count
    need(all_of(count >= 0, count <= length), "cannot select {} of {} elements", count, length)
    if x.rank == 0:
        return x, fill(0, DType.INT64)
    keys = move(order_keys(x, descending), dim, -1)
    if count == 1:
        order = reduce(keys, [x.rank - 1], "argmin", keepdim=True)
    else:
        order = reshape(lowest_first(merge(keys, x.rank - 1, 1), count), (*keys.shape[:-1], count))
    order = move(order, -1, dim)
    return take_along(x, dim, order), cast(order, DType.INT64)


@op("aten.sort.default")
def sort(x: Tensor, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    return _leading(x, dim, None, descending)


@op("aten.sort.stable")
def stable_sort(
    x: Tensor, stable: Ignored, dim: int = -1, descending: bool = False
) -> tuple[Tensor, Tensor]:
    return sort(x, dim, descending)


@op("aten.topk.default")
def topk(
    x: Tensor, k: Size, dim: int = -1, largest: bool = True, in_order: Ignored = None
) -> tuple[Tensor, Tensor]:
    return _leading(x, dim, k, largest)


@op("aten.kthvalue.default")
def kthvalue(x: Tensor, k: Size, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    need(k > 0, "argument 'k' must be positive, but it is {}", k)
    dim = axis(dim, x.rank)
    leading = _leading(at_least_1d(x), dim, k, descending=False)
    return [reshape(narrow(result, dim, k - 1, 1), _without(x, dim, keepdim)) for result in leading]


def _without(x: Tensor, dim: int, keepdim: bool) -> Shape:
    return (*x.shape[:dim], *[1] * (keepdim and x.rank > 0), *x.shape[dim + 1 :])


def _register_median(name: str, skips_nan: bool) -> None:
    @op(f"aten.{name}.dim")
    def median(x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
        dim, lines = axis(dim, x.rank), at_least_1d(x)
        length = lines.shape[dim]
        need(length > 0, "cannot take the median over a dim of size 0")
        numbers = reduce(cast(eq(lines, lines), DType.INT32), [dim], "sum", keepdim=True)
        middle = "max(a - 1, 0) / 2"  # NaNs are sorted last, so the first one is at `a`
        place = integers(middle if skips_nan else f"select(a, {middle}, a == b)", numbers, length)
        shape = _without(x, dim, keepdim)
        return [reshape(take_along(result, dim, place), shape) for result in sort(lines, dim)]

    @op(f"aten.{name}.default")
    def median_of_all(x: Tensor) -> Tensor:
        supported(x.numel != 0, "cannot take the median of nothing")
        return median(flat(x), 0)[0]


_register_median("median", skips_nan=False)
_register_median("nanmedian", skips_nan=True)


@op("aten.randperm.default", "aten.randperm.generator")
def randperm(n: Size, *ignored: Ignored, dtype: ResultDType) -> Tensor:
    need(n >= 0, "argument 'n' must not be negative, but it is {}", n)
    return cast(sort(random_bits([n]))[1], dtype)


@op("aten.searchsorted.Tensor", "aten.searchsorted.Scalar")
def searchsorted(
    sequence: Tensor,
    values: Operand,
    out_int32: Ignored = None,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
    *,
    dtype: ResultDType,
) -> Tensor:
    need(sequence.rank > 0, "cannot search a scalar")
    need(side in (None, "left", "right"), "there is no side {!r}", side)
    common = result_dtype(sequence, values)
    supported(common is not DType.FLOAT64 and not common.is_complex, f"cannot search {common}")
    common = DType.INT32 if common is DType.BOOL else common
    sequence, values = cast(sequence, common), cast(values, common)
    lead = sequence.rank - 1
    if sorter is not None:
        need(sorter.rank == sequence.rank, "the sorter {} does not fit {}", sorter, sequence)
        sequence = take_along(sequence, lead, checked(sorter, sequence.shape[lead]))
    need(lead in (0, values.rank - 1), "cannot search {} for {}", sequence, values)
    for size, other in zip(sequence.shape[:lead], values.shape):
        need_equal(size, other, "the leading sizes of the sequence and the values")
    wanted = merge(values, lead, values.rank - lead)
    precedes = _PRECEDES[wgsl_type(common)][right or side == "right"]
    return cast(reshape(search(merge(sequence, lead, 1), wanted, precedes), values.shape), dtype)


@op("aten.bucketize.Tensor", "aten.bucketize.Scalar")
def bucketize(
    values: Operand,
    boundaries: Tensor,
    out_int32: Ignored = None,
    right: bool = False,
    *,
    dtype: ResultDType,
) -> Tensor:
    need(boundaries.rank == 1, "the boundaries must be a vector, but they are {}", boundaries)
    return searchsorted(boundaries, values, right=right, dtype=dtype)
