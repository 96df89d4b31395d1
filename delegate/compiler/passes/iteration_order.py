"""Iteration order: which element of a pointwise job each thread takes."""

from collections.abc import Iterator
from functools import partial

from delegate.compiler.ir import expressions
from delegate.compiler.ir.expressions import FusedExpr, Load
from delegate.compiler.ir.schedule import Job
from delegate.ops.ir.layout import Layout, Shape, inner_stride, memory_order, permuted, reshaped
from delegate.ops.ir.sizes import Size, divides, highest, product

_LEAST_TILED = 1 << 16  # elements; fewer stay in the cache, in any order
_STRIPS = (32, 16, 8)  # tile widths in elements, which fill whole cache lines


def flattened(job: Job) -> tuple[FusedExpr, Load]:
    """The copy's source and target in one dim: the target's memory order, or else tiles."""
    count, order = product(job.shape), memory_order(job.target.layout)

    def flat(shape: Shape, order: tuple[int, ...], layout: Layout) -> Layout | None:
        split = reshaped(layout, shape) if shape != job.shape else layout
        return split and reshaped(permuted(split, order), (count,))

    for tiling in (*_tilings(job, order), (job.shape, order)):
        expr, target = (
            expressions.viewed(t, partial(flat, *tiling)) for t in (*job.operands, job.target)
        )
        if expr is not None and isinstance(target, Load):
            return expr, target
    raise AssertionError("any layout can be flattened")


def _tilings(job: Job, order: tuple[int, ...]) -> Iterator[tuple[Shape, tuple[int, ...]]]:
    """Tiled iteration orders for a transposition, so that both sides touch whole cache lines.

    Each is a shape that splits a strip off one side's contiguous dim, and an order whose innermost
    dims are the other side's contiguous dim and then that strip.
    """
    dims = [dim for dim in order if job.shape[dim] != 1]
    if len(dims) < 2 or highest(product(job.shape)) < _LEAST_TILED or job.written.dtype.bits < 16:
        return
    written = dims[-1]
    loads = (t for t in expressions.walk(*job.operands) if isinstance(t, Load) and t.storage)
    across = [t.layout.dims for t in loads if inner_stride(t.layout.dims[written]) >= min(_STRIPS)]
    for read in (dim for dim in dims[:-1] if any(inner_stride(each[dim]) == 1 for each in across)):
        # For 16-bit results only the written dim is split, or two threads would write one word.
        for split, along in [(written, read), (read, written)][: job.written.dtype.bits // 16]:
            if strip := _strip_of(job.shape[split], widest=split == written):
                shape = list(job.shape)
                shape[split : split + 1] = shape[split] // strip, strip
                outer = [dim + (dim > split) for dim in (*(d for d in order if d != along), along)]
                yield tuple(shape), (*outer, split + 1)


def _strip_of(size: Size, widest: bool) -> int:
    strips = _STRIPS if widest else _STRIPS[-1:]
    return next((strip for strip in strips if divides(strip, size)), 0)
