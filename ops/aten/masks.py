"""Ops that count the true elements of a mask. Where that count is a size, it is read back."""

from delegate.ops.aten.casts import cast
from delegate.ops.aten.views import concatenate
from delegate.ops.ir import tracing
from delegate.ops.ir.addressing import (
    checked,
    checked_shape,
    clamped,
    count_up,
    flags,
    flat,
    integers,
    take_at,
)
from delegate.ops.ir.arguments import ResultDType
from delegate.ops.ir.build import compute, fill, pad, read_integer, require
from delegate.ops.ir.evaluation import evaluator
from delegate.ops.ir.layout import Shape
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import LARGEST_SIZE, Size, highest, product
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import need
from delegate.ops.ir.view import broadcast_shape, expand, narrow, reshape, unsqueeze
from delegate.ops.kernels.scan import scan
from delegate.ops.kernels.search import owners
from delegate.schema.dtypes import DType


def running_count(mask: Tensor) -> Tensor:
    """How many elements are true up to and including each one, flattened."""
    return scan(flat(cast(cast(mask, DType.BOOL), DType.INT32)), 0, "a + b", "0")


def _last(ends: Tensor) -> Tensor:
    """The last of some running totals; 0 if there are none."""
    return narrow(pad(ends, [(1, 0)]), 0, ends.numel, 1)


def _read_total(ends: Tensor, most: int) -> Size:
    (planned,) = evaluator([ends.numel])(tracing.current().planning_values)
    return read_integer(_last(ends), 0, min(most, LARGEST_SIZE), planned)


def positions_of(mask: Tensor) -> Tensor:
    """The row-major positions of the true elements."""
    if mask.numel == 0:
        return fill(0, DType.INT32, [0])
    ends = running_count(mask)
    return owners(ends, count_up(_read_total(ends, highest(mask.numel))))


def coordinates_of(mask: Tensor) -> list[Tensor]:
    """For each dim, the coordinates of the true elements."""
    return _unravelled(positions_of(mask), mask.shape)


def _unravelled(positions: Tensor, shape: Shape) -> list[Tensor]:
    return [
        integers("a / max(b, 1) % max(c, 1)", positions, product(shape[dim + 1 :]), size)
        for dim, size in enumerate(shape)
    ]


@op("aten.nonzero.default")
def nonzero(x: Tensor) -> Tensor:
    if x.rank == 0:
        return fill(0, DType.INT64, (positions_of(x).numel, 0))
    return concatenate([unsqueeze(cast(c, DType.INT64), 1) for c in coordinates_of(x)], 1)


@op("aten.nonzero_static.default")
def nonzero_static(x: Tensor, size: Size, fill_value: Size = -1) -> Tensor:
    missing = fill(fill_value, DType.INT64, checked_shape([size, x.rank]))
    if x.rank == 0 or x.numel == 0:
        return missing
    positions = unsqueeze(owners(running_count(x), count_up(size)), 1)
    found = concatenate([cast(c, DType.INT64) for c in _unravelled(positions, x.shape)], 1)
    return compute("select(a, b, d > c)", missing, found, positions, x.numel, cheap=True)


def _with_mask(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    need(mask.dtype is DType.BOOL, "the mask must be bool, but it is {}", mask)
    shape = broadcast_shape(x.shape, mask.shape)
    return expand(x, shape), expand(mask, shape)


@op("aten.masked_select.default")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = _with_mask(x, mask)
    return take_at(flat(x), 0, positions_of(mask))


@op("aten.masked_scatter.default")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    need(source.dtype is x.dtype, "the source must be {}, but it is {}", x.dtype, source.dtype)
    x, mask = _with_mask(x, mask)
    counts = reshape(running_count(mask), x.shape)
    enough = flags("b >= a", counts, source.numel)
    counts = require(counts, enough, "the mask has more true elements than the source has values")
    if source.numel == 0:
        return compute("a", x, counts)
    values = take_at(flat(source), 0, clamped(integers("a - 1", counts), source.numel))
    return compute("select(a, b, c)", x, values, mask, cheap=True)


@op("aten.repeat_interleave.Tensor")
def repeat_interleave(
    repeats: Tensor, output_size: Size | None = None, *, dtype: ResultDType
) -> Tensor:
    need(repeats.rank == 1, "the repeats must be a vector, but they are {}", repeats)
    saturating_sum = f"i32(min(u32(a) + u32(b), {LARGEST_SIZE}u))"
    counts = checked(repeats, LARGEST_SIZE, problem="cannot repeat {} times")
    ends = scan(counts, 0, saturating_sum, "0")
    if output_size is None:
        return cast(owners(ends, count_up(_read_total(ends, LARGEST_SIZE))), dtype)
    need(output_size >= 0, "the output size must not be negative, but it is {}", output_size)
    total = _last(ends)
    total = require(total, flags("a == b", total, output_size), "{} repeats are not `output_size`")
    return cast(integers("a", owners(ends, count_up(output_size)), total), dtype)
