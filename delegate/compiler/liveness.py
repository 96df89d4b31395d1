"""Shares memory between tensors that are never alive together.

Tensors share whole buffers, not ranges of one: a dispatch may not read and write the same buffer.
"""

from bisect import bisect_left
from collections.abc import Mapping

from delegate.compiler.plan import Plan
from delegate.compiler.terms import Storage

_TRANSIENT = ("input", "host", "temporary")


def lifetimes(plan: Plan) -> dict[Storage, tuple[int, int]]:
    """The first and the last moment at which each transient storage holds something needed."""
    spans: dict[Storage, tuple[int, int]] = {}
    moment = 0
    for segment in plan.segments:
        moments = [[s for s in segment.uploads if s]]
        moments += [dispatch.reads + dispatch.writes for dispatch in segment.dispatches]
        moments.append([load.storage for _, load in segment.results if load and load.storage])
        for used in moments:
            moment += 1
            for storage in used:
                if storage.role in _TRANSIENT:
                    spans[storage] = spans.get(storage, (moment,))[0], moment
    return spans


def assign_slots(
    spans: Mapping[Storage, tuple[int, int]], nbytes: Mapping[Storage, int]
) -> list[list[Storage]]:
    """Groups storages with disjoint lifetimes. Largest first, each joins the smallest that fits."""
    slots: list[tuple[list[Storage], list[tuple[int, int]]]] = []
    for storage in sorted(spans, key=lambda storage: -nbytes[storage]):
        span = spans[storage]
        for members, taken in reversed(slots[-256:]):  # bounded, to stay linear in a large graph
            place = bisect_left(taken, span)
            before_ends = place == 0 or taken[place - 1][1] < span[0]
            if before_ends and (place == len(taken) or span[1] < taken[place][0]):
                members.append(storage)
                taken.insert(place, span)
                break
        else:
            slots.append(([storage], [span]))
    return [members for members, _ in slots]
