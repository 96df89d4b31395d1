"""Ops that read through index tensors."""

from collections.abc import Sequence

from delegate.ops.aten.masks import coordinates_of
from delegate.ops.ir.addressing import at_least_1d, checked, flat, linear_index, take_along, take_at
from delegate.ops.ir.arguments import Ignored, UnusedIntegers
from delegate.ops.ir.build import fill
from delegate.ops.ir.layout import Shape
from delegate.ops.ir.registry import op
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import need, need_equal, supported
from delegate.ops.ir.view import axis, merge, narrow, permute, reshape
from delegate.schema.dtypes import DType

_MOST_INDICES = 3  # more index tensors are linearized first, as each takes a binding


@op("aten.embedding.default")
def embedding(
    weight: Tensor, indices: Tensor, padding_idx: UnusedIntegers = None, *ignored: Ignored
) -> Tensor:
    need(weight.rank == 2, "the weight must have rank 2, but it is {}", weight)
    return take_at(weight, 0, checked(indices, weight.shape[0]))


@op("aten.index_select.default")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    need(index.rank <= 1, "the index must be a vector, but it is {}", index)
    dim = axis(dim, x.rank)
    if x.rank == 0:
        need_equal(index.numel, 1, "the index's and a scalar's element counts")
        return take_at(flat(x), 0, checked(reshape(index, ()), 1))
    return take_at(x, dim, checked(flat(index), x.shape[dim]))


@op("aten.take.default")
def take(x: Tensor, index: Tensor) -> Tensor:
    return take_at(flat(x), 0, checked(index, x.numel, wraps=True))


def corner(x: Tensor, shape: Shape, but: int | None = None) -> Tensor:
    """The leading part of `x` that an index of `shape` covers, in every dim but one."""
    need(x.rank == len(shape), "an index of shape {} does not have the rank of {}", shape, x)
    for dim, size in enumerate(shape):
        if dim != but:
            need(size <= x.shape[dim], "an index of shape {} is larger than {}", shape, x.shape)
            x = narrow(x, dim, 0, size)
    return x


@op("aten.gather.default")
def gather(x: Tensor, dim: int, index: Tensor, sparse_grad: Ignored = None) -> Tensor:
    dim = axis(dim, x.rank)
    if index.numel == 0:
        return fill(0, x.dtype, index.shape)
    places = at_least_1d(index)
    source = corner(at_least_1d(x), places.shape, but=dim)
    return reshape(take_along(source, dim, checked(places, source.shape[dim])), index.shape)


def is_mask(index: Tensor) -> bool:
    return index.dtype in (DType.BOOL, DType.UINT8)


def fitted_mask(mask: Tensor, x: Tensor, dim: int) -> Tensor:
    """`mask` with the sizes of the dims of `x` that it covers, from `dim` on."""
    covered = x.shape[dim : dim + mask.rank]
    for size, wanted in zip(mask.shape, covered):
        need_equal(size, wanted, "the mask's and the tensor's sizes")
    return reshape(mask, covered)


def subscripts(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[dict[int, Tensor], int]:
    """The checked int32 index of each indexed dim, and the position of their dims in the result."""
    found: dict[int, Tensor] = {}
    dim = 0
    for index in indices:
        count = index.rank if index is not None and is_mask(index) else 1
        need(dim + count <= x.rank, "there are too many indices for {}", x)
        if index is not None and is_mask(index):
            supported(count > 0, "cannot index with a scalar mask")
            found.update(enumerate(coordinates_of(fitted_mask(index, x, dim)), dim))
        elif index is not None:
            found[dim] = checked(index, x.shape[dim], wraps=True)
        dim += count
    need(len(found) > 0, "needs at least one index")
    adjacent = max(found) - min(found) == len(found) - 1
    return found, min(found) if adjacent else 0


@op("aten.index.Tensor", "aten._unsafe_index.Tensor")
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    found, place = subscripts(x, indices)
    others = [dim for dim in range(x.rank) if dim not in found]
    source, chosen = permute(x, [*others[:place], *found, *others[place:]]), list(found.values())
    if len(chosen) > _MOST_INDICES:
        source = merge(source, *[1] * place, len(chosen), *[1] * (len(others) - place))
        chosen = [linear_index(chosen, [x.shape[dim] for dim in found])]
    return take_at(source, place, *chosen)
