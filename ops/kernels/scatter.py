"""Writes through an index tensor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from delegate.ops.ir.addressing import flat, integers
from delegate.ops.ir.build import iota
from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Kernel, Launch
from delegate.ops.ir.layout import Layout, Shape, dense
from delegate.ops.ir.sizes import ceil_div, product
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.view import expand, permute

_THREADS = 64


@dataclass(frozen=True)
class Scatter(Kernel):
    """Takes the target, a vector of values, and a vector of coordinates for each dim."""

    stores_once = False
    updates_first = True

    update: str | None

    def layout(self, shape: Shape, args: tuple[Tensor, ...]) -> Layout:
        return dense(shape, args[0].order)

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        _, values, *coordinates = args
        yield Launch(
            "scatter",
            "scatter",
            {"values": Access(values), **{f"at{d}": Access(c) for d, c in enumerate(coordinates)}},
            {"out": Access(out, update=self.update)},
            ceil_div(values.numel, _THREADS),
            _THREADS,
            {"width": _THREADS, "rank": out.rank},
            {"total": values.numel},
        )


def scatter(
    target: Tensor,
    follows: Sequence[int | None],
    index: Tensor,
    values: Tensor,
    update: str | None = None,
) -> Tensor:
    """`target`, with each of `values` written into it.

    A value's coordinate in a dim of `target` is its own in the dim that `follows` names. The dims
    with None are addressed together, row-major, by the int32 `index`; a negative one skips the
    value. Values that meet must be equal, unless the atomic `update` combines them.
    """
    if values.numel == 0 or target.numel == 0:
        return target
    indexed = [dim for dim, followed in enumerate(follows) if followed is None]

    def coordinate(dim: int, followed: int | None) -> Tensor:
        if followed is not None:
            return iota(values.shape, followed)
        if len(indexed) == 1:
            return index
        stride = product(target.shape[other] for other in indexed if other > dim)
        return integers("select(-1, max(a, 0) / b % c, a >= 0)", index, stride, target.shape[dim])

    operands = [values, *(coordinate(*each) for each in enumerate(follows))]
    args = (flat(permute(expand(x, values.shape), values.order)) for x in operands)
    return Tensor(Scatter(update), (target, *args), target.shape, target.dtype)
