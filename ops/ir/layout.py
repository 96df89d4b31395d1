"""Where each element of a tensor lies, and the views that only change that.

A dim is a list of (size, stride) runs, outermost first, so merging dims that are not adjacent in
memory is as free as a permute.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from delegate.ops.ir.sizes import Size, exact_quotient, highest, lowest, memoized, product

Shape: TypeAlias = tuple[Size, ...]
Runs: TypeAlias = tuple[tuple[Size, Size], ...]  # no runs: a dim of size 1


class Layout(NamedTuple):
    dims: tuple[Runs, ...]
    offset: Size = 0


@memoized
def dense(shape: Shape, order: tuple[int, ...] | None = None) -> Layout:
    """A layout without gaps; `order` lists the dims from outermost to innermost."""
    dims: list[Runs] = [()] * len(shape)
    stride: Size = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        if shape[dim] != 1:
            dims[dim] = ((shape[dim], stride),)
        stride = stride * shape[dim]
    return Layout(tuple(dims))


def inner_stride(runs: Runs) -> int:
    """A dim's innermost nonzero stride, at its largest; 0 if the dim is broadcast."""
    strides = (max(highest(stride), -lowest(stride)) for _, stride in reversed(runs))
    return next((stride for stride in strides if stride), 0)


def order_by_stride(strides: Sequence[int]) -> tuple[int, ...]:
    """Sorts the dims by falling stride. Broadcast dims, whose stride is 0, keep their place."""
    moving = iter(sorted((d for d, p in enumerate(strides) if p), key=lambda d: -strides[d]))
    return tuple(next(moving) if p else d for d, p in enumerate(strides))


@memoized
def memory_order(layout: Layout) -> tuple[int, ...]:
    return order_by_stride([inner_stride(runs) for runs in layout.dims])


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=lambda position: order[position]))


def coalesced(runs: Iterable[tuple[Size, Size]]) -> Runs:
    """Merges the runs that are contiguous with each other, and drops those of size 1."""
    merged: list[tuple[Size, Size]] = []
    for size, stride in runs:
        if size == 1:
            continue
        if merged and merged[-1][1] == size * stride:
            size = size * merged.pop()[0]
        merged.append((size, stride))
    return tuple(merged)


def permuted(layout: Layout, order: tuple[int, ...]) -> Layout:
    return Layout(tuple(layout.dims[dim] for dim in order), layout.offset)


def expanded(layout: Layout, shape: Shape) -> Layout:
    dims = (runs or coalesced([(size, 0)]) for runs, size in zip(layout.dims, shape))
    return Layout(tuple(dims), layout.offset)


@memoized
def reshaped(layout: Layout, shape: Shape) -> Layout | None:
    """The layout after a reshape. None if that needs a copy, because a run cannot be split."""
    if 0 in shape:
        return dense(shape)
    runs = list(coalesced(run for dim in layout.dims for run in dim))
    outermost = next((dim for dim, size in enumerate(shape) if size != 1), None)
    dims: list[Runs] = []
    for dim in reversed(range(len(shape))):
        taken: list[tuple[Size, Size]] = []
        wanted = shape[dim]
        while wanted != 1:
            size, stride = runs.pop() if runs else (1, 0)
            if dim == outermost and runs:
                taken += [(size, stride), *reversed(runs)]
                break
            if not runs:  # the outermost run takes no remainder, so its size does not matter
                taken.append((wanted, stride))
                runs.append((size, stride * wanted))
                break
            if (rest := exact_quotient(wanted, size)) is not None:
                taken.append((size, stride))
                wanted = rest
            elif (rest := exact_quotient(size, wanted)) is not None:
                taken.append((wanted, stride))
                runs.append((rest, stride * wanted))
                break
            else:
                return None
        dims.append(tuple(reversed(taken)))
    return Layout(tuple(reversed(dims)), layout.offset)


def restrided(layout: Layout, dim: int, start: Size, axes: Runs) -> Layout | None:
    """Replaces `dim` with one dim for each (size, step) of `axes`, counted from `start`."""
    runs = layout.dims[dim]
    if len(runs) <= 1:
        stride = runs[0][1] if runs else 0
        new = tuple(coalesced([(size, step * stride)]) for size, step in axes)
        shift = start * stride
    elif len(axes) == 1 and (axes[0][0] == 1 or axes[0][1] == 1):
        inner = product(size for size, _ in runs[1:])
        count = exact_quotient(axes[0][0], inner)
        if axes[0][0] == 1:
            new = ((),)
        elif count is not None and exact_quotient(start, inner) is not None:
            new = (coalesced([(count, runs[0][1]), *runs[1:]]),)
        else:
            return None
        shift = 0
        for size, stride in reversed(runs[1:]):
            shift, start = shift + start % size * stride, start // size
        shift = shift + start * runs[0][1]
    else:
        return None
    return Layout((*layout.dims[:dim], *new, *layout.dims[dim + 1 :]), layout.offset + shift)
