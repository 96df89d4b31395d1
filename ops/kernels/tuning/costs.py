"""How a kernel chooses its route: by the least estimated time, or with `first_of` by shape.

A kernel lists candidates, each with its workgroups and the steps of its loop. The device's cost
table turns those into nanoseconds. Sizes may be symbolic, so a choice is a condition on a launch.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from delegate.ops.ir.caps import Caps, Cost, CostTable, MergeCost
from delegate.ops.ir.kernel import Work
from delegate.ops.ir.sizes import (
    Condition,
    Size,
    all_of,
    ceil_div,
    clamp,
    equal,
    maximum,
    minimum,
    negate,
    select,
)
from delegate.schema.errors import UnsupportedError

Variant = TypeVar("Variant")

REFERENCE_FILE = Path(__file__).with_name("reference.json")
# Among `Caps.forced_routes`: every subgroup-matrix route; and for tuning, every candidate at once.
ANY_MATRIX, EVERY_CANDIDATE = "matrix", "every candidate"
REFERENCE_CORES = 132
_NEVER = 1 << 62
_HELPER_NANOSECONDS = 2500


class Split(NamedTuple):
    """How a candidate's loop may be divided among workgroups, as in split-K."""

    options: Sequence[Size]
    merge: str  # the key of the merging launch's cost
    floats: Size  # the float32 values that each part leaves to be merged


class Candidate(NamedTuple, Generic[Variant]):
    variant: Variant
    route: str
    groups: Size
    steps: Size
    step_length: int = 1  # scales the steps, if their cost varies, as with the head size
    split: Split | None = None
    applies: Condition = True  # where it is worth considering; it must be right for any size
    cost: str = ""  # the key into the cost table, if that is not the route
    helpers: int = 0  # further dispatches that it needs, as to lay out its operand


class Choice(NamedTuple, Generic[Variant]):
    variant: Variant
    when: Condition
    splits: Size
    work: Work


@cache
def reference() -> CostTable:
    """An H100's costs, as `benchmarks/tune.py` fits them."""
    data = json.loads(REFERENCE_FILE.read_text(encoding="utf-8"))
    return CostTable(
        {route: Cost(*numbers) for route, numbers in data["kernels"].items()},
        {route: MergeCost(*numbers) for route, numbers in data["merges"].items()},
    )


def nanoseconds(cost: Cost, cores: int, groups: Size, steps: Size) -> Size:
    per_core = ceil_div(groups, cores)
    waves = ceil_div(per_core, cost.resident)
    return waves * (cost.wave + steps * cost.wave_step) + per_core * (
        cost.group + steps * cost.group_step
    )


def split_options(
    caps: Caps, forcing: str, waves: Iterable[int], groups: Size, most: Size
) -> list[Size]:
    """Split counts to consider: 1, and for each of `waves` the count that gives every core that
    many workgroups. A test that forces the route `forcing` gets three splits."""
    if forcing in caps.forced_routes:
        return [3]
    count = maximum(groups, 1)
    return list(dict.fromkeys([1, *(clamp(n * caps.cores // count, 1, most) for n in waves)]))


def choose(caps: Caps, candidates: Sequence[Candidate[Variant]]) -> list[Choice[Variant]]:
    """The candidates that may run. At any size, exactly one does."""
    candidates = _allowed(caps, candidates)
    if EVERY_CANDIDATE in caps.forced_routes:
        every = [(c, n) for c in candidates if c.applies for n in _options(c)]
        return [_choice(c, True, n) for c, n in sorted(every, key=lambda pair: pair[1])]
    forced = [c for c in candidates if caps.forced_routes & {c.route, c.cost}]
    if not forced and ANY_MATRIX in caps.forced_routes:
        forced = [c for c in candidates if ANY_MATRIX in c.route]
    candidates = [c._replace(applies=True) for c in forced] or candidates
    timed = [(c, *_fastest_split(caps, c)) for c in candidates if c.applies is not False]
    times = [(select(c.applies, time, _NEVER), place) for place, (c, time, _) in enumerate(timed)]
    _, best = _least(times)
    choices = (_choice(c, equal(best, place), n) for place, (c, _, n) in enumerate(timed))
    return [choice for choice in choices if choice.when is not False]


def first_of(caps: Caps, routes: Mapping[str, Condition]) -> dict[str, Condition]:
    """When each route runs, if the first whose condition holds is taken. This is for memory-bound
    kernels, whose routes only suit different shapes. A forced route must be right at any shape."""
    for name in routes:
        if name in caps.forced_routes:
            return {name: True}
    chosen: dict[str, Condition] = {}
    remaining: Condition = True
    for name, wanted in routes.items():
        chosen[name] = all_of(remaining, wanted)
        remaining = all_of(remaining, negate(wanted))
    return {name: when for name, when in chosen.items() if when is not False}


def splits_taken(choices: Iterable[Choice[Variant]]) -> Size:
    """How many parts there are to merge; 0 if the choice that runs is not split."""
    splits: Size = 0
    for choice in choices:
        splits = select(all_of(choice.when, choice.splits > 1), choice.splits, splits)
    return splits


def whole_and_split(choice: Choice[Variant]) -> Iterable[tuple[bool, Condition]]:
    """A choice's launches, each with whether it is the split one and when it runs."""
    cases = ((False, choice.splits <= 1), (True, choice.splits > 1))
    launches = ((is_split, all_of(choice.when, holds)) for is_split, holds in cases)
    return [launch for launch in launches if launch[1] is not False]


def split_variant(route: str) -> str:
    """Its name among `Caps.barred_routes`. The route still runs whole if only this is barred."""
    return f"{route} split"


def _allowed(caps: Caps, candidates: Sequence[Candidate[Variant]]) -> Sequence[Candidate[Variant]]:
    barred = caps.barred_routes
    kept = [
        c._replace(split=None) if split_variant(c.cost or c.route) in barred else c
        for c in candidates
        if (c.cost or c.route) not in barred
    ]
    if len(kept) == len(candidates) or any(c.applies is True for c in kept):
        return kept
    if not kept:
        routes = ", ".join(dict.fromkeys(c.route for c in candidates))
        raise UnsupportedError(f"`delegate tune` found every route wrong on this device: {routes}")
    return [c._replace(applies=True) for c in kept]


def _options(candidate: Candidate[Variant]) -> Sequence[Size]:
    return candidate.split.options if candidate.split else [1]


def _work(candidate: Candidate[Variant], splits: Size) -> Work:
    steps = ceil_div(candidate.steps, splits) * candidate.step_length
    return Work(candidate.cost or candidate.route, steps)


def _choice(candidate: Candidate[Variant], when: Condition, splits: Size) -> Choice[Variant]:
    return Choice(candidate.variant, when, splits, _work(candidate, splits))


def _fastest_split(caps: Caps, candidate: Candidate[Variant]) -> tuple[Size, Size]:
    def time(splits: Size) -> Size:
        key, steps = _work(candidate, splits)
        cost = caps.costs.kernels.get(key) or reference().kernels[key]
        working = nanoseconds(cost, caps.cores, candidate.groups * splits, steps)
        working += candidate.helpers * _HELPER_NANOSECONDS
        if not (split := candidate.split):
            return working
        fixed, rate = caps.costs.merges.get(split.merge) or reference().merges[split.merge]
        return working + select(splits > 1, fixed + splits * split.floats // rate, 0)

    return _least([(time(splits), splits) for splits in _options(candidate)])


def _least(options: Sequence[tuple[Size, Size]]) -> tuple[Size, Size]:
    """The least time, and the option that takes it."""
    least, best = options[0]
    for time, option in options[1:]:
        least, best = minimum(time, least), select(time < least, option, best)
    return least, best
