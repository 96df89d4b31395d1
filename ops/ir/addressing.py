"""Index tensors: checking them, computing them and reading through them."""

from collections.abc import Sequence

from delegate.ops.ir.build import compute, iota, require, take
from delegate.ops.ir.sizes import Size, all_of, any_of, equal
from delegate.ops.ir.tensor import Operand, Tensor
from delegate.ops.ir.tracing import need
from delegate.ops.ir.view import permute, reshape
from delegate.schema.dtypes import DType


def integers(code: str, *operands: Operand) -> Tensor:
    """An int32 tensor from WGSL that is cheap enough for each reader to recompute."""
    return compute(code, *operands, dtype=DType.INT32, cheap=True)


def flags(code: str, *operands: Operand) -> Tensor:
    """A bool tensor from WGSL that is cheap enough for each reader to recompute."""
    return compute(code, *operands, dtype=DType.BOOL, cheap=True)


def count_up(size: Size, trailing: int = 0) -> Tensor:
    """0 to size - 1 as int32, followed by `trailing` dims of size 1."""
    return iota((size, *[1] * trailing))


def trailed(x: Tensor, count: int) -> Tensor:
    """`x` followed by `count` dims of size 1."""
    return reshape(x, (*x.shape, *[1] * count))


def flat(x: Tensor) -> Tensor:
    return reshape(x, [x.numel])


def at_least_1d(x: Tensor) -> Tensor:
    return x if x.rank else flat(x)


def checked_shape(size: Sequence[Size]) -> tuple[Size, ...]:
    need(all_of(*(n >= 0 for n in size)), "sizes must not be negative, but they are {}", size)
    return tuple(size)


def clamped(index: Tensor, size: Size) -> Tensor:
    return integers("max(min(a, b - 1), 0)", index, size)


def checked(index: Tensor, size: Size, wraps: bool = False, problem: str = "") -> Tensor:
    """The caller's `index` as an int32 below `size`; one out of range fails the call.

    With `wraps`, negative indices count from the end.
    """
    is_index = index.dtype in (DType.INT32, DType.INT64)
    need(is_index, "indices must be int32 or int64, but they are {}", index.dtype)
    need(any_of(size > 0, equal(index.numel, 0)), "cannot index a dim of size 0")
    value, fits = "a", "true"
    if index.dtype is DType.INT64:
        value = "bitcast<i32>(a.x)"
        fits = f"(a.y == bitcast<u32>({value} >> 31u))"
    valid = flags(f"{fits} & ({value} >= b) & (c > {value})", index, -size if wraps else 0, size)
    bound = f" for size {size}" if isinstance(size, int) else ""
    index = integers(value, require(index, valid, problem or "index {} is out of range" + bound))
    return clamped(integers("select(a + b, a, a >= 0)", index, size) if wraps else index, size)


def linear_index(indices: Sequence[Tensor], sizes: Sequence[Size]) -> Tensor:
    """The row-major position of the coordinates `indices` in `sizes`."""
    total = indices[0]
    for index, size in zip(indices[1:], sizes[1:]):
        total = integers("a * b + c", total, size, index)
    return total


def take_at(x: Tensor, dim: int, *indices: Tensor) -> Tensor:
    """Replaces the dims from `dim` on, one for each index, with the indices' broadcast shape."""
    end = dim + len(indices)
    source = permute(x, [*range(dim, end), *range(dim), *range(end, x.rank)])
    gap = [1] * max(index.rank for index in indices)
    source = reshape(source, (*x.shape[dim:end], *x.shape[:dim], *gap, *x.shape[end:]))
    return take(source, *(trailed(index, x.rank - end) for index in indices))


def take_along(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Indexes `dim` element by element; the other dims of `x` broadcast against `index`."""
    source = permute(x, [dim, *range(dim), *range(dim + 1, x.rank)])
    shape = (x.shape[dim], *x.shape[:dim], 1, *x.shape[dim + 1 :])
    return take(reshape(source, shape), index)


def crossed(tables: Sequence[Tensor]) -> list[Tensor]:
    """Reshapes tensors of one rank so that they broadcast to their outer product, as in meshgrid.

    [a, b] and [c, d] become [a, 1, b, 1] and [1, c, 1, d].
    """
    places = range(len(tables))
    return [
        reshape(table, [size if other == own else 1 for size in table.shape for other in places])
        for own, table in enumerate(tables)
    ]


def take_grid(x: Tensor, tables: Sequence[Tensor]) -> Tensor:
    """Indexes the last dims of `x`, each through its own table; see `crossed` for the shape."""
    return take_at(x, x.rank - len(tables), *crossed(tables))
