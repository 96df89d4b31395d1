"""Epilogue fusion: pointwise work runs in the store of the kernel before it."""

from collections.abc import Callable

from delegate.compiler.ir import expressions
from delegate.compiler.ir.expressions import FusedExpr, Load, Produced, Storage
from delegate.compiler.ir.schedule import Job, Schedule, Step
from delegate.compiler.passes.scheduler import binding_budget, bindings_for
from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Kernel
from delegate.ops.ir.layout import Layout, inverse, permuted, reshaped
from delegate.ops.ir.sizes import Size


def fuse_epilogues(schedule: Schedule, caps: Caps) -> None:
    """Moves pointwise work into the store of the kernel whose result only it reads."""
    readers = schedule.readers()
    producers: dict[Storage, Job] = {}
    fused: set[Step] = set()
    # A kernel that reads an old state cannot move past that state's update.
    overwritten: set[Storage] = set()
    # Nor can a kernel that carries a state move past a reader of the new one.
    carriers: dict[Storage, Job] = {}
    for position, step in enumerate(schedule.steps):
        for storage in carriers.keys() & step.reads:
            producers.pop(carriers[storage].written, None)
        if not isinstance(step, Job):
            continue
        if step.written.is_updated:
            overwritten.add(step.written)
        if step.node is not None:
            kernel = step.node.primitive
            if isinstance(kernel, Kernel) and kernel.stores_once and not kernel.updates_first:
                producers[step.written] = step
                if kernel.carries_first:
                    carriers[expressions.storages(step.operands[0])[0]] = step
            continue
        if step.is_in_place:  # a kernel may store a result twice, which would update it twice
            continue
        for storage in step.reads:
            producer = producers.get(storage)
            if producer and readers[storage] == 1 and overwritten.isdisjoint(producer.reads):
                joined = _joined(producer, step)
                if joined and bindings_for(joined.reads, caps) <= binding_budget(caps) + 1:
                    fused.add(producer)
                    schedule.steps[position] = joined
                    break
    schedule.steps = [step for step in schedule.steps if step not in fused]


def _joined(producer: Job, consumer: Job) -> Job | None:
    storage = producer.written
    (expr,) = consumer.operands
    loads = [t for t in expressions.walk(expr) if isinstance(t, Load) and t.storage is storage]
    if any(t.gathers or t.reinterpreted or t.layout != loads[0].layout for t in loads):
        return None
    view = _view_back(loads[0].layout, producer)
    target = expressions.viewed(consumer.target, view) if view else None
    if view is None or not isinstance(target, Load):
        return None
    produced = Produced(loads[0].dtype)

    def change(load: Load) -> FusedExpr | None:
        if load.storage is storage:
            return produced
        moved = view(load.layout)
        load.layout = moved or load.layout
        return load if moved else None

    epilogue = expressions.transformed(expr, change)
    if epilogue is None:
        return None
    node, operands, shape = producer.node, producer.operands, producer.shape
    return Job(node, operands, shape, target, epilogue, producer.half_storage, producer.source)


def _view_back(layout: Layout, producer: Job) -> Callable[[Layout], Layout | None] | None:
    """The inverse of the view `layout`, if that reads each of the producer's results exactly
    once."""
    assert producer.node is not None
    runs = [run for dim in layout.dims for run in dim]
    inner_first: list[int] = []
    stride: Size = 1
    while len(inner_first) < len(runs):
        fitting = (i for i, run in enumerate(runs) if run[1] == stride and i not in inner_first)
        found = next(fitting, None)
        if found is None:
            return None
        inner_first.append(found)
        stride = stride * runs[found][0]
    if layout.offset != 0 or stride != producer.written.count:
        return None
    order = producer.node.order
    as_stored = tuple(producer.shape[dim] for dim in order)

    def view(old: Layout) -> Layout | None:
        split = reshaped(old, tuple(size for size, _ in runs))
        flat = split and reshaped(permuted(split, tuple(reversed(inner_first))), as_stored)
        return flat and permuted(flat, inverse(order))

    return view
