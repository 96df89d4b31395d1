"""Ops that move elements by a rule that their sizes fix."""

from collections.abc import Sequence

from delegate.ops.aten.casts import cast
from delegate.ops.aten.logical import where
from delegate.ops.aten.scatter import index_copy
from delegate.ops.aten.windows import PerAxis, overlap_add, slide, windows
from delegate.ops.ir.addressing import (
    checked_shape,
    clamped,
    count_up,
    flags,
    flat,
    integers,
    take_at,
    take_grid,
)
from delegate.ops.ir.arguments import Ignored
from delegate.ops.ir.build import fill, pad
from delegate.ops.ir.layout import inverse
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import Size, all_of, any_of, equal, maximum, minimum, product
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import need, need_equal
from delegate.ops.ir.view import axis, expand, merge, move, permute, reshape, restride


@op("aten.as_strided.default", "aten.as_strided_copy.default")
def as_strided(
    x: Tensor, size: Sequence[Size], stride: Sequence[Size], storage_offset: Size | None = None
) -> Tensor:
    """The strides refer to `x` in row-major order. The exporter passes the view's base as `x`."""
    start = 0 if storage_offset is None else storage_offset
    need(len(size) == len(stride), "the sizes {} and strides {} must pair up", size, stride)
    positive = all_of(*(n >= 0 for n in (*size, *stride, start)))
    need(positive, "sizes {}, strides {} and offset {} must not be negative", size, stride, start)
    if 0 in size:
        return fill(0, x.dtype, size)
    last = start + sum((count - 1) * step for count, step in zip(size, stride))
    inside = any_of(equal(product(size), 0), last < x.numel)
    need(inside, "the view reaches element {} of only {}", last, x.numel)
    return reshape(restride(flat(x), 0, start, (1, 0), *zip(size, stride)), size)


@op("aten.as_strided_scatter.default")
def as_strided_scatter(
    x: Tensor,
    source: Tensor,
    size: Sequence[Size],
    stride: Sequence[Size],
    storage_offset: Size | None = None,
) -> Tensor:
    places = as_strided(count_up(x.numel), size, stride, storage_offset)
    values = expand(cast(source, x.dtype), size)
    return reshape(index_copy(flat(x), 0, flat(places), flat(values)), x.shape)


@op("aten.resize.default", "aten.resize_.default")
def resize(x: Tensor, size: Sequence[Size], memory_format: Ignored = None) -> Tensor:
    """New elements, which PyTorch leaves undefined, are zeros."""
    checked_shape(size)
    if x.numel == 0:
        return fill(0, x.dtype, size)
    return reshape(pad(flat(x), [(0, product(size) - x.numel)]), size)


def _matrices(x: Tensor, offset: int, dim1: int, dim2: int) -> tuple[list[int], Size]:
    """The order that puts the two dims last, and the length of their diagonal."""
    pair = [axis(dim1, x.rank), axis(dim2, x.rank)]
    need(pair[0] != pair[1], "the dims {} and {} must differ", dim1, dim2)
    rows, columns = x.shape[pair[0]] + min(offset, 0), x.shape[pair[1]] - max(offset, 0)
    return [*(d for d in range(x.rank) if d not in pair), *pair], maximum(minimum(rows, columns), 0)


@op("aten.diagonal.default", "aten.diagonal_copy.default")
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    order, length = _matrices(x, offset, dim1, dim2)
    places = (integers("a + b", count_up(length), max(shift, 0)) for shift in (-offset, offset))
    return take_at(permute(x, order), x.rank - 2, *places)


@op("aten.diagonal_scatter.default")
def diagonal_scatter(
    x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    order, length = _matrices(x, offset, dim1, dim2)
    if length == 0:
        return x
    x = permute(x, order)
    row, column = count_up(x.shape[-2], 1), count_up(x.shape[-1])
    source = expand(cast(source, x.dtype), (*x.shape[:-2], length))
    values = take_grid(source, [clamped(integers("a + b", row, min(offset, 0)), length)])
    return permute(where(flags("b - a == c", row, column, offset), values, x), inverse(order))


@op("aten.roll.default")
def roll(x: Tensor, shifts: Size | Sequence[Size], dims: int | Sequence[int] = ()) -> Tensor:
    amounts = shifts if isinstance(shifts, Sequence) else [shifts]
    named = dims if isinstance(dims, Sequence) else [dims]
    if not named:
        return reshape(roll(flat(x), amounts, [0]), x.shape)
    need(len(amounts) == len(named), "the shifts {} and dims {} must pair up", shifts, dims)
    for amount, dim in zip(amounts, [axis(dim, x.rank) for dim in named]):
        if x.rank and x.numel != 0:
            size = x.shape[dim]
            places = integers("a - b + select(0, c, b > a)", count_up(size), amount % size, size)
            x = take_at(x, dim, places)
    return x


def _split(size: Size, factor: int, what: str) -> Size:
    need(factor > 0, "the factor must be positive, but it is {}", factor)
    need(equal(size % factor, 0), "{} {} is no multiple of {}", what, size, factor)
    return size // factor


def _images(x: Tensor) -> Tensor:
    """`x` with one batch dim."""
    need(x.rank >= 3, "expected channels, a height and a width, found {}", x)
    return merge(x, x.rank - 3, 1, 1, 1)


@op("aten.pixel_shuffle.default")
def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    batch, channels, height, width = _images(x).shape
    channels = _split(channels, factor * abs(factor), "the channel count")
    blocks = permute(
        reshape(x, (batch, channels, factor, factor, height, width)), [0, 1, 4, 2, 5, 3]
    )
    return reshape(blocks, (*x.shape[:-3], channels, height * factor, width * factor))


@op("aten.pixel_unshuffle.default")
def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    batch, channels, height, width = _images(x).shape
    height, width = _split(height, factor, "the height"), _split(width, factor, "the width")
    blocks = permute(
        reshape(x, (batch, channels, height, factor, width, factor)), [0, 1, 3, 5, 2, 4]
    )
    return reshape(blocks, (*x.shape[:-3], channels * factor * factor, height, width))


@op("aten.channel_shuffle.default", "aten.native_channel_shuffle.default")
def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    need(x.rank >= 3, "expected a batch, channels and a spatial dim, found {}", x)
    members = _split(x.shape[1], groups, "the channel count")
    return reshape(move(reshape(x, (x.shape[0], groups, members, *x.shape[2:])), 1, 2), x.shape)


@op("aten.im2col.default")
def im2col(
    x: Tensor, kernel_size: PerAxis, dilation: PerAxis, padding: PerAxis, stride: PerAxis
) -> Tensor:
    need(x.rank in (3, 4), "expected an image or a batch of them, found {}", x)
    patches = slide(_images(x), windows(2, kernel_size, stride, padding, dilation))
    columns = merge(permute(patches, [0, 1, 4, 5, 2, 3]), 1, 3, 2)
    return reshape(columns, (*x.shape[:-3], *columns.shape[1:]))


@op("aten.col2im.default")
def col2im(
    x: Tensor,
    output_size: Sequence[Size],
    kernel_size: PerAxis,
    dilation: PerAxis,
    padding: PerAxis,
    stride: PerAxis,
) -> Tensor:
    need(x.rank in (2, 3) and len(output_size) == 2, "cannot fold {} into {}", x, output_size)
    need(all_of(*(n >= 0 for n in output_size)), "the sizes {} are negative", output_size)
    axes = windows(2, kernel_size, stride, padding, dilation)
    kernel = [window.kernel for window in axes]
    counts = [window.count(size) for window, size in zip(axes, output_size)]
    channels = _split(x.shape[-2], kernel[0] * kernel[1], "the row count")
    need_equal(x.shape[-1], product(counts), "the numbers of columns and of windows")
    patches = reshape(x, (product(x.shape[:-2]) * channels, *kernel, *counts))
    images = overlap_add(permute(patches, [0, 3, 4, 1, 2]), axes, output_size)
    return cast(reshape(images, (*x.shape[:-2], channels, *output_size)), x.dtype)
