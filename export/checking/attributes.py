"""Finds the plain attributes through which one call of a model affects a later one.

A program starts every call from the attributes that the model had at export. That is right for a
cache or for statistics, and wrong for anything that results depend on. Two eager runs tell which:
one as usual, and one in which the changes are undone after each call.
"""

import functools
import itertools
import numbers
from typing import Any

from delegate.export.checking.branches import constants
from delegate.export.checking.runs import Calls, Run, Runner, differences
from delegate.export.snapshot import Snapshot

_TOLERANCE = 1e-6  # both runs are eager; and a slow moving average has to show
_MOST_SUSPECTS = 16  # attributes that are tried one by one, to name those that matter
_LATE_CALL = 1008 * 10**6  # a multiple of the periods that counters are commonly tested for


def attributes_that_matter(runner: Runner, calls: Calls, most_calls: int) -> list[str] | None:
    """Their paths; None if the model or the graph raises on these calls."""
    if len(runner.graph(calls).results) < len(calls):
        return None
    usual, steps = _changes_of_second_call(runner, calls)
    if not usual.results:
        return None
    if steps:  # it does not settle after one call, as a cache does
        calls = list(itertools.islice(itertools.cycle(calls), most_calls))
        usual = runner.eager(calls)

    def forgetting(*kept: str) -> Run:
        def undo(call: int) -> None:
            for change in runner.lost_changes():
                if change.path not in kept:
                    change.undo()

        return runner.eager(calls, between=undo)

    def differs(run: Run) -> bool:
        """Apart from results that vary between equal runs, such as uninitialized memory."""
        found = differences(run, fresh, _TOLERANCE)
        return bool(found and found.keys() - differences(forgetting(), fresh, 0.0).keys())

    def skip_ahead(count: int, call: int) -> None:
        for (attributes, name), step in counters.values() if call == 0 else ():
            attributes[name] = step * (count - 1)

    fresh = forgetting()
    if len(usual.results) < 2:  # the second call raises, perhaps because of what the first changed
        return usual.changed[:_MOST_SUSPECTS] if len(fresh.results) == len(calls) else None
    if differs(usual):
        suspects = usual.changed[:_MOST_SUSPECTS] or list(steps)
        return [path for path in suspects if differs(forgetting(path))] or suspects
    counters = {path: (slot, step) for path, (slot, step) in steps.items() if step is not None}
    for count in _counts(runner, calls, counters)[:most_calls] if counters else ():
        if differs(runner.eager(calls[:4], between=functools.partial(skip_ahead, count))):
            return list(counters)
    return []


def _counts(runner: Runner, calls: Calls, counters: dict[str, tuple[Any, Any]]) -> list[int]:
    """Numbers of calls that a counter may be compared with: those beside it, and in the code."""
    beside = [x for (owner, _), _ in counters.values() for x in owner.values() if type(x) is int]
    written = constants(lambda: runner.eager(calls[:1]))
    return [_LATE_CALL, *(n for n in dict.fromkeys(beside + written) if n >= len(calls))]


def _changes_of_second_call(runner: Runner, calls: Calls) -> tuple[Run, dict[str, tuple[Any, Any]]]:
    """A run, and what its second call changed: the slot, and for a number, by how much."""
    snapshots: list[Snapshot] = []
    steps = {}

    def watch(call: int) -> None:
        if call == 0:
            snapshots.append(Snapshot(runner.model))
        for path, _, old, slot in runner.lost_changes(snapshots[0]) if call == 1 else ():
            new = slot[0].get(slot[1]) if slot else None
            is_number = _is_number(new) and _is_number(old)
            steps[path] = slot, new - old if is_number else None

    return runner.eager(calls, between=watch), steps


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
