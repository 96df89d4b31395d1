"""Views. They cost nothing: they fold into the indexing of whatever reads them."""

from collections.abc import Sequence

from delegate.ops.ir.layout import Shape
from delegate.ops.ir.primitives import Expand, Permute, Reshape, Restride
from delegate.ops.ir.sizes import LARGEST_SIZE, Size, lowest, product
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import need, need_equal, supported


def axis(dim: int, rank: int) -> int:
    """`dim` counted from the front. As in PyTorch, a scalar has the dims 0 and -1."""
    span = max(rank, 1)
    need(-span <= dim < span, "dim {} is out of range for rank {}", dim, rank)
    return dim % span


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """`x` as `shape`. The caller checks that the element counts agree."""
    if isinstance(x.primitive, Reshape):
        x = x.args[0]
    return x if tuple(shape) == x.shape else Tensor(Reshape(), (x,), tuple(shape), x.dtype)


def unsqueeze(x: Tensor, dim: int) -> Tensor:
    dim = axis(dim, x.rank + 1)
    return reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))


def merge(x: Tensor, *counts: int) -> Tensor:
    """Merges consecutive dims in groups: merge(x, 2, 0, 1) turns [a, b, c] into [a*b, 1, c]."""
    sizes = iter(x.shape)
    shape = [product([next(sizes) for _ in range(count)]) for count in counts]
    for size in shape:  # a broadcast takes no memory, but kernels still count it in 32 bits
        supported(lowest(size) <= LARGEST_SIZE, f"a kernel cannot index {size} elements")
        need(size <= LARGEST_SIZE, "a kernel cannot index {} elements", size)
    return reshape(x, shape)


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    if isinstance(x.primitive, Permute):
        order = [x.primitive.order[dim] for dim in order]
        x = x.args[0]
    if list(order) == list(range(x.rank)):
        return x
    return Tensor(Permute(tuple(order)), (x,), tuple(x.shape[dim] for dim in order), x.dtype)


def move(x: Tensor, source: int, target: int) -> Tensor:
    """Moves one dim, keeping the others in order."""
    if x.rank == 0:
        return x
    order = list(range(x.rank))
    order.insert(axis(target, x.rank), order.pop(axis(source, x.rank)))
    return permute(x, order)


def expand(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Broadcasts to `shape`. A dim that varies between calls is never taken for a 1."""
    need(x.rank <= len(shape), "cannot broadcast {} to {}", x.shape, tuple(shape))
    x = reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    for size, wanted in zip(x.shape, shape):
        if size != 1:
            need_equal(size, wanted, "broadcast sizes")
    x = reshape(x, [1 if size == 1 else wanted for size, wanted in zip(x.shape, shape)])
    return x if x.shape == tuple(shape) else Tensor(Expand(), (x,), tuple(shape), x.dtype)


def broadcast_shape(*shapes: Shape) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size != 1:
                result[dim] = need_equal(result[dim], size, "broadcast sizes")
    return tuple(result)


def restride(
    x: Tensor, dim: int, start: Size, *axes: tuple[Size, Size], overreads: bool = False
) -> Tensor:
    """Replaces `dim` with a dim for each (size, step): index i, j reads start + i*step + j*step.

    Slices, flips and sliding windows use this. Bounds are not checked. With `overreads` the view
    may reach outside `x`, where it has arbitrary values that the caller must mask.
    """
    if start == 0 and axes == ((x.shape[dim], 1),):
        return x
    shape = (*x.shape[:dim], *(size for size, _ in axes), *x.shape[dim + 1 :])
    return Tensor(Restride(dim, start, axes, overreads), (x,), shape, x.dtype)


def narrow(x: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    """`length` elements of `dim` from `start`; the caller checks the bounds."""
    return restride(x, dim, start, (length, 1))


def unviewed(x: Tensor) -> Tensor:
    """The tensor beneath any reshapes, permutes and broadcasts of `x`."""
    while isinstance(x.primitive, Reshape | Permute | Expand):
        x = x.args[0]
    return x
