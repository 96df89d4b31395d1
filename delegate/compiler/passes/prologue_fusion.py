"""Prologue fusion: pointwise work runs in the loads of a matmul with few columns.

It follows epilogue fusion, which is better where it applies: a product computes its prologue
again for each column of tiles.
"""

from collections import Counter

from delegate.compiler.ir import expressions
from delegate.compiler.ir.expressions import FusedExpr, Load, Storage
from delegate.compiler.ir.schedule import Job, Schedule
from delegate.compiler.passes.scheduler import binding_budget, bindings_for
from delegate.ops.ir.caps import Caps
from delegate.ops.ir.layout import (
    Layout,
    Shape,
    dense,
    inner_stride,
    memory_order,
    permuted,
    reshaped,
)
from delegate.ops.ir.sizes import highest, product
from delegate.ops.kernels.matmul.kernel import Matmul

_MOST_COLUMNS = 128
_MOST_NODES = 8


def fuse_prologues(schedule: Schedule, caps: Caps) -> None:
    readers = schedule.readers()
    jobs = [step for step in schedule.steps if isinstance(step, Job)]
    writers = Counter(job.written for job in jobs)
    pointwise: dict[Storage, Job] = {}
    fused: set[Job] = set()
    for job in jobs:
        if job.written.is_updated:  # earlier jobs may read its old values, so none moves past it
            pointwise.clear()
        elif job.node is None and readers[job.written] == writers[job.written] == 1:
            pointwise[job.written] = job
        if job.node is None or not isinstance(job.node.primitive, Matmul):
            continue
        rows, *others = job.operands
        if (
            not isinstance(rows, Load)
            or rows.storage not in pointwise
            or highest(job.shape[2]) > _MOST_COLUMNS
        ):
            continue
        producer, shape = pointwise[rows.storage], job.node.args[0].shape
        prologue = _as_rows(producer, rows, shape)
        rest = expressions.storages(*job.exprs[1:])
        if prologue and rows.storage not in rest:
            reads = [*rest, *expressions.storages(prologue)]
            if bindings_for(reads, caps) <= binding_budget(caps):
                job.operands, job.source = [prologue, *others], f"{job.source}+{producer.source}"
                fused.add(producer)
    schedule.steps = [step for step in schedule.steps if step not in fused]


def _as_rows(producer: Job, rows: Load, shape: Shape) -> FusedExpr | None:
    """The producer's expression viewed as `rows`, if it is short and its loads follow each row."""
    is_whole = product(shape) == product(producer.shape) == producer.written.count
    if not is_whole or rows.layout != dense(shape) or rows.gathers or rows.reinterpreted:
        return None
    order = memory_order(producer.target.layout)

    def view(layout: Layout) -> Layout | None:
        return reshaped(permuted(layout, order), shape)

    prologue = expressions.viewed(producer.operands[0], view)
    if prologue is None or view(producer.target.layout) != rows.layout:
        return None
    nodes = list(expressions.walk(prologue))
    loads = [node for node in nodes if isinstance(node, Load)]
    is_along = all(not load.gathers and inner_stride(load.layout.dims[2]) <= 1 for load in loads)
    is_short = len(nodes) <= _MOST_NODES and not expressions.can_fail(prologue)
    return prologue if is_along and is_short else None
