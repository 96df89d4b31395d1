"""Copy elision: an update writes to its source, if nothing reads the old values later."""

from delegate.compiler.ir import expressions
from delegate.compiler.ir.expressions import FusedExpr, Load, Storage
from delegate.compiler.ir.schedule import Job, Schedule, Step
from delegate.ops.ir.caps import Caps
from delegate.ops.ir.sizes import product


def update_in_place(schedule: Schedule, caps: Caps) -> None:
    """Drops a whole copy whose source is not read again, so that updates go to the source."""
    last_read = {s: position for position, step in enumerate(schedule.steps) for s in step.reads}
    last_read.update(dict.fromkeys(schedule.returned, len(schedule.steps)))
    merged: dict[Storage, Storage] = {}

    def final(storage: Storage) -> Storage:
        while storage in merged:
            storage = merged[storage]
        return storage

    # Only a storage's first write can be elided. Otherwise its earlier writes would land in the
    # copy's source.
    first_writes: dict[Storage, tuple[int, Job]] = {}
    for position, step in enumerate(schedule.steps):
        if isinstance(step, Job):
            first_writes.setdefault(step.written, (position, step))
    copies = [(i, job, source) for i, job in first_writes.values() if (source := copied(job))]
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
    roots: list[FusedExpr] = [expr for step in schedule.steps for expr in step.exprs]
    roots += [step.target for step in schedule.steps if isinstance(step, Job)]
    for expr in expressions.walk(*roots, *filter(None, schedule.outputs)) if merged else ():
        if isinstance(expr, Load) and expr.storage:
            expr.storage = final(expr.storage)


def copied(job: Job) -> Storage | None:
    """The job's source, if the job copies a whole storage with its layout and dtype unchanged."""
    source = job.operands[0] if job.node is None else None
    if not isinstance(source, Load) or source.storage is None or source.children:
        return None
    whole = source.storage.count == job.written.count == product(job.shape)
    same = source.layout == job.target.layout and source.storage.dtype is job.written.dtype
    return source.storage if whole and same and not source.reinterpreted else None
