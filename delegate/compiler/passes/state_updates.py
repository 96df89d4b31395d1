"""Pointwise updates of a state, such as an optimizer's, overwrite it with no temporary and no copy.

They move to the end of the call, where nothing else needs the old values. By then every check
has run, so a call that fails one, as by a label out of range, can leave the state as it was.
"""

from collections import Counter, defaultdict
from dataclasses import replace

from delegate.compiler.ir import expressions
from delegate.compiler.ir.expressions import Apply, Load, Storage
from delegate.compiler.ir.schedule import Job, Schedule, Step
from delegate.compiler.passes.in_place import copied
from delegate.ops.ir.caps import Caps
from delegate.ops.ir.primitives import UnlessFailed


def update_states_directly(schedule: Schedule, caps: Caps) -> None:
    readers: dict[Storage, list[Step]] = defaultdict(list)
    for step in schedule.steps:
        for storage in step.reads:
            readers[storage].append(step)
    copies = _movable(schedule, readers)
    if not copies:
        return
    # The updates of one level are independent, so they can share launches.
    levels: dict[Step, int] = {}
    earliest: Counter[Step] = Counter()
    for update, copy in copies.items():
        before = [levels[step] + 1 for step in readers[copy.written] if step in levels]
        levels[update] = max([earliest[update], *before])
        for reader in readers[update.written]:
            earliest[reader] = max(earliest[reader], levels[update] + 1)

    states = {update.written: copy.written for update, copy in copies.items()}
    for expr in expressions.walk(*(x for job in copies for x in (*job.operands, job.target))):
        if isinstance(expr, Load) and expr.storage in states:
            expr.storage = states[expr.storage]
    moved = {*copies, *copies.values()}
    kept = [step for step in schedule.steps if step not in moved]
    end = next((i for i, step in enumerate(kept) if _writes_state(step)), len(kept))
    schedule.steps = [*kept[:end], *sorted(copies, key=levels.__getitem__), *kept[end:]]
    _skip_after_a_failure(schedule)


def _skip_after_a_failure(schedule: Schedule) -> None:
    """For all of the state or for none: not if `update_in_place` may write some of it earlier."""
    jobs = list(schedule.jobs())
    writes = [job for job in jobs if _writes_state(job)]
    failing = [job for job in jobs if any(map(expressions.can_fail, job.exprs))]
    is_copied = any(source.role == "state" for source in filter(None, map(copied, jobs)))
    is_packed = any(job.written.dtype.bits < 32 for job in writes)
    if failing and not (is_copied or is_packed or any(map(_writes_state, failing))):
        for job in writes:
            operands = job.operands[0], replace(job.target)
            job.operands = [Apply(UnlessFailed(), operands, job.target.dtype, job.source)]


def _movable(schedule: Schedule, readers: dict[Storage, list[Step]]) -> dict[Job, Job]:
    """Each update that may overwrite its state, in order, with the copy that this replaces."""
    jobs = [step for step in schedule.steps if isinstance(step, Job)]
    writers = Counter(job.written for job in jobs)
    to_state = {copied(job): job for job in jobs if _writes_state(job)}
    returned = set(schedule.returned)
    copies = {
        job: to_state[job.written]
        for job in jobs
        if job.written in to_state
        and writers[job.written] == 1
        and job.written not in returned
        and _is_elementwise(job, to_state[job.written].target)
    }
    position = {step: place for place, step in enumerate(schedule.steps)}

    def is_stuck(update: Job, copy: Job) -> bool:
        """Whether a step that stays needs the new values, or a later update the old ones."""
        of_new, of_old = readers[update.written], readers[copy.written]
        return any(step is not copy and step not in copies for step in of_new) or any(
            step in copies and position[step] > position[update] for step in of_old
        )

    while stuck := [update for update, copy in copies.items() if is_stuck(update, copy)]:
        for update in stuck:
            del copies[update]
    return copies


def _writes_state(step: Step) -> bool:
    return isinstance(step, Job) and step.written.role == "state"


def _is_elementwise(job: Job, state: Load) -> bool:
    """Whether the job reads the state, and each thread only the whole words that it would write."""
    loads = [x for x in expressions.walk(*job.operands) if isinstance(x, Load)]
    own = [load for load in loads if load.storage is state.storage]
    in_place = all(
        load.layout == job.target.layout and not load.gathers and not load.reinterpreted
        for load in own
    )
    return job.node is None and bool(own) and in_place and state.dtype.bits >= 32
