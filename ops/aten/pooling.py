"""Max, average and adaptive pooling in one to three dims, as reductions over windows."""

from collections.abc import Sequence
from functools import wraps
from typing import Any

from delegate.ops.aten.casts import cast
from delegate.ops.aten.comparisons import eq, ne
from delegate.ops.aten.division import divide
from delegate.ops.aten.reductions import widened
from delegate.ops.aten.summing import extreme, order_keys, reduce_last, where_inside
from delegate.ops.aten.windows import PerAxis, Window, slide, unzipped, windows
from delegate.ops.ir.addressing import (
    checked_shape,
    clamped,
    count_up,
    crossed,
    flags,
    integers,
    take_grid,
    trailed,
)
from delegate.ops.ir.build import compute, fill
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import (
    LARGEST_SIZE,
    Size,
    all_of,
    ceil_div,
    exact_quotient,
    minimum,
    product,
)
from delegate.ops.ir.tensor import Scalar, Tensor
from delegate.ops.ir.tracing import need
from delegate.ops.ir.view import reshape
from delegate.schema.dtypes import DType


def spatial_sizes(x: Tensor, rank: int) -> tuple[Size, ...]:
    need(x.rank - rank in (1, 2), "expected {} spatial dims after the channels of {}", rank, x)
    sizes = x.shape[-rank:]
    need(all_of(*(size > 0 for size in sizes)), "cannot pool the empty sizes {}", sizes)
    return sizes


def positions_in(x: Tensor, rank: int) -> Tensor:
    sizes = spatial_sizes(x, rank)
    return reshape(count_up(product(sizes)), sizes)


def _maxima(patches: Tensor, positions: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Each window's maximum and its position: the last NaN, or else the first of equals."""
    keys = order_keys(patches)  # integers: a maximum stored as float16 would equal no element
    is_best = eq(keys, trailed(reduce_last(keys, rank, "max"), rank))
    code = f"select(select({LARGEST_SIZE}, c, a), ~c, b)"
    first = reduce_last(integers(code, is_best, ne(patches, patches), positions), rank, "min")
    return reduce_last(patches, rank, "max"), cast(integers("max(a, ~a)", first), DType.INT64)


def pool_windows(
    rank: int, kernel: PerAxis, stride: PerAxis, padding: PerAxis, dilation: PerAxis, ceil: bool
) -> list[Window]:
    axes = windows(rank, kernel, stride, padding, dilation, ceil)
    need(all(2 * w.padding <= w.span for w in axes), "padding is over half a window in {}", axes)
    return axes


def average_divisors(
    axes: Sequence[Window], sizes: Sequence[Size], count_include_pad: bool, override: int | None
) -> Tensor:
    """What each window's sum is divided by, as int32."""
    if override is not None:
        need(override != 0, "the divisor must not be 0")
        return fill(override, DType.INT32)
    counts = []
    for window, size in zip(axes, sizes):
        if not window.ceil_mode and (count_include_pad or not window.padding):
            counts.append(fill(window.kernel, DType.INT32, [1]))
            continue
        margin = window.padding if count_include_pad else 0
        start = integers(f"a * {window.stride} - b", count_up(window.count(size)), window.padding)
        code = f"min(a + {window.kernel}, b) - max(a, c)"
        counts.append(integers(code, start, size + margin, -margin))
    return _volumes(counts)


def _volumes(lengths: Sequence[Tensor]) -> Tensor:
    return integers(" * ".join("abc"[: len(lengths)]), *crossed(lengths))


def _average(patches: Tensor, rank: int, divisors: Tensor) -> Tensor:
    total = reduce_last(widened(patches), rank)
    return cast(divide(total, divisors, None if total.dtype.is_float else "trunc"), patches.dtype)


def _adaptive_bounds(size: Size, count: Size) -> tuple[Tensor, Tensor]:
    """Where each of `count` adaptive windows starts in `size` elements, and its length."""
    operands = (count_up(count), size, count)
    start = compute("scaled_floor(a, b, c)", *operands)
    return start, compute("b - scaled_floor(c - 1 - a, b, c) - d", *operands, start)


def adaptive_patches(x: Tensor, counts: Sequence[Size], outside: Scalar) -> Tensor:
    """[..., *sizes] as [..., *counts, *longest window lengths]."""
    checked_shape(counts)
    lead = x.rank - len(counts)
    pairs = list(zip(x.shape[lead:], counts))
    if 0 in counts:
        return fill(0, x.dtype, (*x.shape[:lead], *counts, *[1] * len(counts)))
    if all(exact_quotient(size, count) is not None for size, count in pairs):
        split = [n for size, count in pairs for n in (count, size // count)]
        return unzipped(reshape(x, (*x.shape[:lead], *split)), lead)
    places, insides = [], []
    for size, count in pairs:
        start, length = (reshape(bound, (count, 1)) for bound in _adaptive_bounds(size, count))
        step = count_up(minimum(ceil_div(size - 1, count) + 1, size))
        places.append(clamped(integers("a + b", start, step), size))
        insides.append(flags("a > b", length, step))
    return where_inside(take_grid(x, places), crossed(insides), outside)


def adaptive_divisors(sizes: Sequence[Size], counts: Sequence[Size]) -> Tensor:
    evenly = [exact_quotient(size, count) for size, count in zip(sizes, counts)]
    return _volumes(
        [
            _adaptive_bounds(size, count)[1] if length is None else fill(length, DType.INT32, [1])
            for size, count, length in zip(sizes, counts, evenly)
        ]
    )


def _register(rank: int) -> None:
    @op(f"aten.max_pool{rank}d_with_indices.default")
    def max_pool_with_indices(
        x: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis = (),
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
    ) -> tuple[Tensor, Tensor]:
        axes = pool_windows(rank, kernel_size, stride, padding, dilation, ceil_mode)
        positions = slide(positions_in(x, rank), axes, LARGEST_SIZE)
        return _maxima(slide(x, axes, extreme(x.dtype, highest=False)), positions, rank)

    @op(f"aten.max_pool{rank}d.default")
    @wraps(max_pool_with_indices)
    def max_pool(*args: Any) -> Tensor:
        return max_pool_with_indices(*args)[0]

    @op(f"aten.avg_pool{rank}d.default")
    def avg_pool(
        x: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis = (),
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        axes = pool_windows(rank, kernel_size, stride, padding, 1, ceil_mode)
        sizes = spatial_sizes(x, rank)
        divisors = average_divisors(axes, sizes, count_include_pad, divisor_override)
        return _average(slide(x, axes), rank, divisors)

    def counts_of(output_size: Sequence[Size]) -> Sequence[Size]:
        need(len(output_size) == rank, "expected {} output sizes, found {}", rank, output_size)
        return output_size

    @op(f"aten.adaptive_max_pool{rank}d.default")
    def adaptive_max_pool(x: Tensor, output_size: Sequence[Size]) -> tuple[Tensor, Tensor]:
        positions = adaptive_patches(positions_in(x, rank), counts_of(output_size), LARGEST_SIZE)
        patches = adaptive_patches(x, output_size, extreme(x.dtype, highest=False))
        return _maxima(patches, positions, rank)

    @op(*(f"aten.{name}_avg_pool{rank}d.default" for name in ("adaptive", "_adaptive")[:rank]))
    def adaptive_avg_pool(x: Tensor, output_size: Sequence[Size]) -> Tensor:
        divisors = adaptive_divisors(spatial_sizes(x, rank), counts_of(output_size))
        return _average(adaptive_patches(x, output_size, 0), rank, divisors)


for _rank in (1, 2, 3):
    _register(_rank)
