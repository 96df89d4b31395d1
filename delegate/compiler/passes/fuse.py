"""Passes over a schedule that save dispatches and memory traffic."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from delegate.compiler.ir import expressions
from delegate.compiler.ir.expressions import Load, Produced, Storage, Term
from delegate.compiler.ir.steps import Job, Schedule, Step
from delegate.compiler.passes.half_range import beyond_half
from delegate.compiler.passes.schedule import binding_budget, bindings_for
from delegate.ops.ir.kernel import Caps, Kernel
from delegate.ops.ir.layout import Layout, inverse, permuted, reshaped
from delegate.ops.ir.sizes import Size, product
from delegate.schema.dtypes import DType

_MOST_SIBLINGS = 4


def _outputs(schedule: Schedule) -> list[Storage]:
    return expressions.storages(*filter(None, schedule.outputs))


def fuse_epilogues(schedule: Schedule, caps: Caps) -> None:
    """Moves pointwise work into the store of the kernel whose result only it reads."""
    readers = Counter(storage for step in schedule.steps for storage in step.reads)
    readers.update(_outputs(schedule))
    producers: dict[Storage, Job] = {}
    fused: set[Step] = set()
    overwritten: set[Storage] = set()  # states are updated last, so every kernel reads the old ones
    for position, step in enumerate(schedule.steps):
        if not isinstance(step, Job):
            continue
        if step.written.is_updated:
            overwritten.add(step.written)
        if step.node is not None:
            kernel = step.node.primitive
            if isinstance(kernel, Kernel) and kernel.stores_once and not kernel.updates_first:
                producers[step.written] = step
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
    (term,) = consumer.operands
    loads = [t for t in expressions.walk(term) if isinstance(t, Load) and t.storage is storage]
    if any(t.picks or t.reinterpreted or t.layout != loads[0].layout for t in loads):
        return None
    view = _view_back(loads[0].layout, producer)
    layout = view(consumer.target.layout) if view else None
    if view is None or layout is None:
        return None
    produced = Produced(loads[0].dtype)

    def change(load: Load) -> Term | None:
        if load.storage is storage:
            return produced
        moved = view(load.layout)
        load.layout = moved or load.layout
        return load if moved else None

    epilogue = expressions.transformed(term, change)
    if epilogue is None:
        return None
    target = Load(consumer.written, layout, consumer.target.dtype)
    node, operands, shape = producer.node, producer.operands, producer.shape
    return Job(node, operands, shape, target, epilogue, producer.narrow, producer.source)


def _view_back(layout: Layout, producer: Job) -> Callable[[Layout], Layout | None] | None:
    """If `layout` shows each of the producer's results once, the view that undoes it."""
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


def siblings_together(
    steps: Sequence[Step], caps: Caps, unrelated_too: bool
) -> Iterator[Step | list[Job]]:
    """The steps, with each run of copies that can share a launch as a list.

    Related copies read one temporary, as the rotary embeddings and cache writes read Q, K and V.
    """
    siblings: list[Job] = []
    for step in steps:
        copy = step if isinstance(step, Job) and step.node is None else None
        if siblings and not (copy and _joins(siblings, copy, caps, unrelated_too)):
            yield siblings
            siblings = []
        if copy:
            siblings.append(copy)
        else:
            yield step
    if siblings:
        yield siblings


def _joins(siblings: list[Job], job: Job, caps: Caps, unrelated_too: bool) -> bool:
    earlier = {storage for sibling in siblings for storage in sibling.reads}
    reads, writes = earlier.union(job.reads), [each.written for each in (*siblings, job)]
    related = unrelated_too or any(s.role == "temporary" for s in earlier.intersection(job.reads))
    independent = len(set(writes)) == len(writes) and reads.isdisjoint(writes)
    # One binding is kept for the failure flag. Sizes that vary may come to take several each.
    most = sum(s.most_parts(caps.binding_bytes) for s in (*reads, *writes))
    fits = most < caps.storage_bindings and len(writes) <= _MOST_SIBLINGS
    return caps.fuse and related and independent and fits


def update_in_place(schedule: Schedule) -> None:
    """Drops a whole copy whose source is not read again, so that updates go to the source."""
    last_read = {s: position for position, step in enumerate(schedule.steps) for s in step.reads}
    last_read.update(dict.fromkeys(_outputs(schedule), len(schedule.steps)))
    merged: dict[Storage, Storage] = {}

    def final(storage: Storage) -> Storage:
        while storage in merged:
            storage = merged[storage]
        return storage

    # A later copy would undo what earlier jobs wrote there, and those must not reach its source.
    first_writes: dict[Storage, tuple[int, Job]] = {}
    for position, step in enumerate(schedule.steps):
        if isinstance(step, Job):
            first_writes.setdefault(step.written, (position, step))
    copies = [(i, job, source) for i, job in first_writes.values() if (source := _copied(job))]
    dropped: set[Step] = set()
    # Temporaries go first: a chain of updates must be one storage before it can become a state.
    for role in ("temporary", "state", "carried"):
        feeds = {(final(source), job.written) for _, job, source in copies}
        for position, job, original in copies:
            source, target = final(original), final(job.written)
            is_free = source.role == role and last_read[source] <= position
            returns = role == "temporary" or (target, source) in feeds
            if target.role == "temporary" and source is not target and is_free and returns:
                merged[target] = source
                source.exact |= target.exact
                last_read[source] = last_read.get(target, position)
            if final(source) is final(target):
                dropped.add(job)
    schedule.steps = [step for step in schedule.steps if step not in dropped]
    roots: list[Term] = [term for step in schedule.steps for term in step.terms]
    roots += [step.target for step in schedule.steps if isinstance(step, Job)]
    for term in expressions.walk(*roots, *filter(None, schedule.outputs)) if merged else ():
        if isinstance(term, Load) and term.storage:
            term.storage = final(term.storage)


def _copied(job: Job) -> Storage | None:
    """The storage that a job copies whole and as it lies."""
    source = job.operands[0] if job.node is None else None
    if not isinstance(source, Load) or source.storage is None or source.children:
        return None
    whole = source.storage.count == job.written.count == product(job.shape)
    same = source.layout == job.target.layout and source.storage.dtype is job.written.dtype
    return source.storage if whole and same and not source.reinterpreted else None


def narrow_storage(schedule: Schedule) -> None:
    """Keeps as float16 the float32 activations that stem from float16 weights.

    Masks, statistics, rotary angles and the like stay float32: they are small, and float16 has
    neither the range nor the digits for them.
    """
    narrowed: set[Storage] = set()
    from_half: set[Storage] = set()
    for job in schedule.jobs():
        storage, reads = job.written, job.reads
        stems = any(s.dtype is DType.FLOAT16 or s in from_half for s in reads)
        from_half.update([storage] * stems)
        inherits = job.node is None and storage.role == "temporary" and narrowed.intersection(reads)
        if (job.narrow and stems) or inherits:
            narrowed.add(storage)
        elif job.node is not None:  # such a kernel may add to the storage in place
            narrowed.discard(storage)
    for storage in narrowed - beyond_half(schedule.jobs()):
        if storage.dtype is DType.FLOAT32 and storage.role != "state" and not storage.exact:
            storage.dtype = DType.FLOAT16
