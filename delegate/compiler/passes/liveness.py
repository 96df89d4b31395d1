"""Shares memory between tensors that are never alive together.

Tensors share whole buffers, not ranges of one: a dispatch may not read and write the same buffer.
"""

from bisect import bisect_left, insort
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from itertools import count, groupby

from delegate.compiler.ir.expressions import Storage
from delegate.compiler.ir.plan import Dispatch, Plan
from delegate.ops.ir.evaluation import evaluator
from delegate.ops.ir.sizes import highest

_BATCH_BYTES = 32 << 20
_SEARCHED_SLOTS = 64  # keeps planning linear in a graph with very many live tensors


def lifetimes(plan: Plan) -> dict[Storage, tuple[int, int]]:
    """Each transient storage's live range: the first and the last step that uses it."""
    spans: dict[Storage, tuple[int, int]] = {}
    moments = count(1)

    def use(storages: Iterable[Storage | None]) -> None:
        moment = next(moments)
        for storage in storages:
            if storage and not storage.is_lasting:
                spans[storage] = spans.get(storage, (moment,))[0], moment

    for segment in plan.segments:
        use(segment.uploads)
        for loop, dispatches in groupby(segment.dispatches, lambda dispatch: dispatch.loop):
            uses = [dispatch.reads + dispatch.writes for dispatch in dispatches]
            if loop is not None:  # outer values stay live for the whole loop
                uses.append([storage for used in uses for storage in used if storage in spans])
            for used in uses:
                use(used)
        use(load.storage for _, load in segment.results if load)
    return spans


def constants_to_make(
    plan: Plan, needed: Collection[Storage], present: Container[Storage]
) -> tuple[list[Dispatch], set[Storage]]:
    """The load-time dispatches that compute `needed`, and the absent storages that they use."""
    wanted = {storage for storage in needed if storage not in present}
    dispatches: list[Dispatch] = []
    for dispatch in reversed(plan.at_load):
        if wanted.intersection(dispatch.writes):
            dispatches.append(dispatch)
            wanted.update(storage for storage in dispatch.reads if storage not in present)
    return dispatches[::-1], wanted


def batches(dispatches: Sequence[Dispatch]) -> Iterator[list[Dispatch]]:
    """Groups load-time dispatches, so that source weights can be freed between the groups."""
    batch: list[Dispatch] = []
    nbytes = 0
    for dispatch in dispatches:
        batch.append(dispatch)
        nbytes += sum(highest(storage.nbytes) for storage in dispatch.reads)
        if nbytes >= _BATCH_BYTES or dispatch is dispatches[-1]:
            yield batch
            batch, nbytes = [], 0


def planned_slots(plan: Plan) -> tuple[list[list[Storage]], dict[Storage, int]]:
    """The storages that share each slot, and the bytes of each at the planned sizes."""
    spans = lifetimes(plan)
    planned = evaluator([s.nbytes for s in spans])(plan.trace.tracing.planning_values)
    nbytes = {s: max(n, s.reserve * s.dtype.bits // 8) for s, n in zip(spans, planned)}
    return assign_slots(spans, nbytes), nbytes


def assign_slots(
    spans: Mapping[Storage, tuple[int, int]], nbytes: Mapping[Storage, int]
) -> list[list[Storage]]:
    """Groups storages with disjoint lifetimes, by the better of two greedy rules."""
    options = [_largest_first(spans, nbytes, by_time) for by_time in (False, True)]
    return min(options, key=lambda slots: sum(nbytes[members[0]] for members in slots))


def _largest_first(
    spans: Mapping[Storage, tuple[int, int]], nbytes: Mapping[Storage, int], by_time: bool
) -> list[list[Storage]]:
    """Greedy by size: a storage takes the smallest free slot, or with `by_time` the tightest."""
    slots: list[tuple[list[Storage], list[tuple[int, int]]]] = []
    for storage in sorted(spans, key=lambda storage: -nbytes[storage]):
        span, smallest = spans[storage], slots[: -_SEARCHED_SLOTS - 1 : -1]
        free = [(idle, slot) for slot in smallest if (idle := _idle_time(slot[1], span)) > 0]
        if free:
            _, (members, taken) = min(free, key=lambda option: option[0]) if by_time else free[0]
            members.append(storage)
            insort(taken, span)
        else:
            slots.append(([storage], [span]))
    return [members for members, _ in slots]


def _idle_time(taken: list[tuple[int, int]], span: tuple[int, int]) -> int:
    """How far `span` is from the nearest of `taken`; not above 0 if they overlap."""
    place = bisect_left(taken, span)
    before = [span[0] - taken[place - 1][1]] if place else []
    return min(before + [first - span[1] for first, _ in taken[place : place + 1]])
