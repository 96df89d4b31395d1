"""ATen's views, and the ops that only join or repeat tensors."""

from collections.abc import Sequence

from delegate.ops.aten.casts import cast
from delegate.ops.ir import sizes, view
from delegate.ops.ir.addressing import checked_shape
from delegate.ops.ir.arguments import Ignored, ResultDType
from delegate.ops.ir.build import assemble, fill, reinterpret
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import Size, all_of, ceil_div, product
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import fixed, need, need_equal


def _with_copies(*names: str) -> list[str]:
    """The full op name of each view, and of its `_copy` variant."""
    parts = [name.split(".") for name in names]
    return [f"aten.{base}{twin}.{overload}" for base, overload in parts for twin in ("", "_copy")]


@op(*_with_copies("alias.default", "detach.default", "lift_fresh.default"))
@op("aten.clone.default", "aten.contiguous.default", "dim_order_ops._clone_dim_order.default")
def identity(x: Tensor, *ignored: Ignored) -> Tensor:
    return x


@op("aten.copy.default")
def copy(target: Tensor, source: Tensor, *ignored: Ignored) -> Tensor:
    return view.expand(cast(source, target.dtype), target.shape)


@op(*_with_copies("view.default"), "aten._unsafe_view.default", "aten.reshape.default")
def reshape(x: Tensor, size: Sequence[Size]) -> Tensor:
    need(size.count(-1) <= 1, "only one size may be -1, but the sizes are {}", size)
    known = [n for n in size if n != -1]
    checked_shape(known)
    need(-1 not in size or product(known) != 0, "the -1 in {} could be anything", size)
    shape = [x.numel // product(known) if n == -1 else n for n in size]
    need(sizes.equal(product(shape), x.numel), "cannot view {} as {}", x.shape, size)
    return view.reshape(x, shape)


@op(*_with_copies("view.dtype"))
def view_as_dtype(x: Tensor, dtype: ResultDType) -> Tensor:
    if dtype is x.dtype:
        return x
    need(min(dtype.bits, x.dtype.bits) >= 8, "cannot view {} as {}", x.dtype, dtype)
    if dtype.bits == x.dtype.bits:
        return reinterpret(x, dtype, x.shape)
    need(x.rank > 0, "cannot view a scalar {} as {}", x.dtype, dtype)
    row_bytes, width = x.shape[-1] * (x.dtype.bits // 8), dtype.bits // 8
    need(sizes.equal(row_bytes % width, 0), "a row of {} bytes is no row of {}", row_bytes, dtype)
    return reinterpret(x, dtype, (*x.shape[:-1], row_bytes // width))


@op(*_with_copies("unsqueeze.default"))
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    return view.unsqueeze(x, dim)


@op(*_with_copies("squeeze.default", "squeeze.dim", "squeeze.dims"))
def squeeze(x: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    dims = range(x.rank) if dim is None else [dim] if isinstance(dim, int) else dim
    chosen = {view.axis(d, x.rank) for d in dims}
    return view.reshape(x, [n for d, n in enumerate(x.shape) if n != 1 or d not in chosen])


@op(*_with_copies("permute.default"))
def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    order = [view.axis(dim, x.rank) for dim in dims]
    need(sorted(order) == list(range(x.rank)), "{} is no order of {} dims", dims, x.rank)
    return view.permute(x, order)


@op(*_with_copies("transpose.int", "t.default"))
def transpose(x: Tensor, dim0: int = 0, dim1: int = -1) -> Tensor:
    a, b = view.axis(dim0, x.rank), view.axis(dim1, x.rank)
    return view.permute(x, [{a: b, b: a}.get(dim, dim) for dim in range(x.rank)])


@op(*_with_copies("expand.default"))
def expand(x: Tensor, size: Sequence[Size], implicit: Ignored = None) -> Tensor:
    added = len(size) - x.rank
    need(added >= 0 and -1 not in size[:added], "cannot expand {} to {}", x.shape, size)
    shape = [x.shape[dim - added] if n == -1 else n for dim, n in enumerate(size)]
    return view.expand(x, checked_shape(shape))


def from_front(index: Size, length: Size) -> Size:
    return sizes.select(index < 0, index + length, index)


def checked_index(x: Tensor, dim: int, index: Size) -> tuple[int, Size]:
    """The dim and the index that a subscript means, counted from the front."""
    need(x.rank > 0, "cannot index a scalar")
    dim = view.axis(dim, x.rank)
    length = x.shape[dim]
    inside = all_of(-length <= index, index < length)
    need(inside, "index {} is out of range for size {}", index, length)
    return dim, from_front(index, length)


@op(*_with_copies("select.int"))
def select(x: Tensor, dim: int, index: Size) -> Tensor:
    dim, index = checked_index(x, dim, index)
    return view.reshape(view.narrow(x, dim, index, 1), x.shape[:dim] + x.shape[dim + 1 :])


def slice_range(
    x: Tensor, dim: int, start: Size | None, end: Size | None, step: Size
) -> tuple[int, Size, Size]:
    """The dim, first index and count that a slice means."""
    need(x.rank > 0, "cannot slice a scalar")
    need(step > 0, "argument 'step' must be positive, but it is {}", step)
    dim = view.axis(dim, x.rank)
    length = x.shape[dim]
    first = 0 if start is None else sizes.clamp(from_front(start, length), 0, length)
    last = length if end is None else sizes.clamp(from_front(end, length), 0, length)
    return dim, first, ceil_div(sizes.maximum(last - first, 0), step)


@op(*_with_copies("slice.Tensor"))
def slice_(
    x: Tensor, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Tensor:
    dim, first, count = slice_range(x, dim, start, end, step)
    return view.restride(x, dim, first, (count, step))


@op("aten.slice_scatter.default")
def slice_scatter(
    x: Tensor,
    source: Tensor,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> Tensor:
    dim, first, count = slice_range(x, dim, start, end, step)
    piece = view.expand(cast(source, x.dtype), (*x.shape[:dim], count, *x.shape[dim + 1 :]))
    if piece.shape == x.shape:
        return piece
    return assemble(x.shape, [(x, {}), (piece, {dim: (first, step)})])


@op("aten.select_scatter.default")
def select_scatter(x: Tensor, source: Tensor, dim: int, index: Size) -> Tensor:
    dim, index = checked_index(x, dim, index)
    piece = view.expand(cast(source, x.dtype), x.shape[:dim] + x.shape[dim + 1 :])
    return assemble(x.shape, [(x, {}), (view.unsqueeze(piece, dim), {dim: (index, 1)})])


@op(*_with_copies("split_with_sizes.default"))
def split_with_sizes(x: Tensor, split_sizes: Sequence[Size], dim: int = 0) -> list[Tensor]:
    need(x.rank > 0, "cannot split a scalar")
    dim = view.axis(dim, x.rank)
    need(all_of(*(n >= 0 for n in split_sizes)), "sizes {} must not be negative", split_sizes)
    start: Size = 0
    pieces = []
    for size in split_sizes:
        pieces.append(view.narrow(x, dim, start, size))
        start = start + size
    need_equal(start, x.shape[dim], "the pieces' total and the dim's size")
    return pieces


@op(*_with_copies("split.Tensor"))
def split(x: Tensor, split_size: int, dim: int = 0) -> list[Tensor]:
    need(x.rank > 0, "cannot split a scalar")
    length = fixed(x.shape[view.axis(dim, x.rank)], "the size of the split dim")
    need(split_size > 0 or length == 0, "the size must be positive, but it is {}", split_size)
    starts = range(0, length, max(split_size, 1))
    need(len(starts) <= 2**16, "{} pieces are too many", len(starts))
    return split_with_sizes(x, [min(split_size, length - start) for start in starts] or [0], dim)


@op("aten.flip.default")
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in [view.axis(dim, x.rank) for dim in dims] if x.rank else []:
        x = view.restride(x, dim, x.shape[dim] - 1, (x.shape[dim], -1))
    return x


@op("aten.repeat.default")
def repeat(x: Tensor, repeats: Sequence[Size]) -> Tensor:
    need(len(repeats) >= x.rank, "{} repeats are too few for rank {}", len(repeats), x.rank)
    need(all_of(*(n >= 0 for n in repeats)), "repeats {} must not be negative", repeats)
    shape = (1,) * (len(repeats) - x.rank) + x.shape
    x = view.reshape(x, [n for size in shape for n in (1, size)])
    x = view.expand(x, [n for pair in zip(repeats, shape) for n in pair])
    return view.merge(x, *[2] * len(shape))


@op(*_with_copies("unfold.default"))
def unfold(x: Tensor, dimension: int, size: Size, step: int) -> Tensor:
    dim = view.axis(dimension, x.rank)
    length = x.shape[dim] if x.rank else 1
    need(step > 0, "argument 'step' must be positive, but it is {}", step)
    need(all_of(size >= 0, size <= length), "a window of {} does not fit in {}", size, length)
    if x.rank == 0:
        return view.expand(x, [size])
    windows = view.restride(x, dim, 0, ((length - size) // step + 1, step), (size, 1))
    return view.move(windows, dim + 1, -1)


def concatenate(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """Joins tensors of one dtype and rank."""
    shape = list(tensors[0].shape)
    for x in tensors:
        need(x.rank == len(shape), "ranks must agree, but they are {} and {}", len(shape), x.rank)
        for other in set(range(x.rank)) - {dim}:
            shape[other] = need_equal(shape[other], x.shape[other], "sizes off the joined dim")
    start: Size = 0
    pieces: list[tuple[Tensor, dict[int, tuple[Size, Size]]]] = []
    for x in tensors:
        shape[dim] = x.shape[dim]
        if shape[dim] != 0:
            pieces.append((view.reshape(x, shape), {dim: (start, 1)}))
        start = start + shape[dim]
    shape[dim] = start
    if len(pieces) <= 1:
        return pieces[0][0] if pieces else fill(0, tensors[0].dtype, shape)
    return assemble(tuple(shape), pieces)


@op("aten.cat.default")
def cat(tensors: Sequence[Tensor], dim: int = 0, *, dtype: ResultDType) -> Tensor:
    need(len(tensors) > 0 and all(x.rank for x in tensors), "needs tensors of rank 1 or more")
    # PyTorch lets a tensor of shape [0] stand beside those of any rank.
    kept = [cast(x, dtype) for x in tensors if x.shape != (0,)]
    return concatenate(kept, view.axis(dim, kept[0].rank)) if kept else fill(0, dtype, [0])
