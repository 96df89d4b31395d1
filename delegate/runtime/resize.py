"""Evaluates a segment's sizes for one set of symbol values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from delegate.compiler.ir.expressions import Storage, check_count
from delegate.compiler.ir.plan import Dispatch, Segment
from delegate.ops.ir.evaluation import evaluator
from delegate.ops.ir.sizes import Expr, Number, Real, last_symbol
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import Check
from delegate.runtime.devices import Device
from delegate.schema.errors import InputError, UnsupportedError

_T = TypeVar("_T")


class Run(NamedTuple):
    """`length` consecutive dispatches, repeated `times` times as a group."""

    length: int
    times: int


def unrolled(items: Sequence[_T], runs: Sequence[Run]) -> Iterator[_T]:
    """Repeats `items`, one for each dispatch, as `runs` says. Any left over come once."""
    start = 0
    for length, times in runs:
        for _ in range(times):
            yield from items[start : start + length]
        start += length
    yield from items[start:]


class Sizes(NamedTuple):
    dispatches: list[Dispatch]  # those that run
    groups: list[int]
    counts: list[int]  # of each of `Resizer.storages`
    results: list[Any]  # a tensor's shape, or a number, or a fixed value
    runs: list[Run]  # empty unless a loop repeats some dispatch
    iterations: int


def check_limits(device: Device, dispatch: Dispatch, loops: int) -> None:
    budget = device.caps.loop_budget
    if budget is not None and loops > budget:
        raise UnsupportedError(
            f"{dispatch.source}: at this size a thread loops {loops:,} times, "
            f"and {device.name} would silently stop after {budget:,}"
        )


class Resizer:
    """Evaluates all of a segment's sizes in one generated function, each distinct one once."""

    def __init__(self, device: Device, segment: Segment, storages: Sequence[Storage]) -> None:
        self._device = device
        self._segment = segment
        self.storages = storages
        numbers: dict[tuple[type, Number], int] = {}

        def index(number: Number) -> int:
            return numbers.setdefault((type(number), number), len(numbers))

        self._checks = [index(check.condition) for check in segment.checks]
        self._launches = [
            (dispatch, index(dispatch.when), index(dispatch.launch.groups))
            for dispatch in segment.dispatches
        ]
        self._loops = {
            (index(dispatch.when), index(dispatch.launch.loops)): dispatch
            for dispatch in segment.dispatches
            if device.caps.loop_budget is not None
        }
        self._iterations = {d.loop: index(d.loop.count) for d in segment.dispatches if d.loop}
        self._counts = [index(storage.count) for storage in storages]
        self._results = [
            [index(size) for size in value.shape]
            if isinstance(value, Tensor)
            else (index(value) if isinstance(value, Expr | Real) else None)
            for value, _ in segment.results
        ]
        every = [number for _, number in numbers]
        self._evaluate = evaluator(every)
        # The last symbol may be a decoding position, which changes on every call but seldom changes
        # a size. So what depends on it is also evaluated apart.
        self._last_symbol = last = last_symbol(every)
        shapes = (getattr(value, "shape", [value]) for value, _ in segment.results)
        self._has_position = last_symbol(size for shape in shapes for size in shape) < last
        self._moving = [i for i, number in enumerate(every) if last_symbol([number]) == last]
        moving = [every[i] for i in self._moving] if self._has_position else []
        self._evaluate_moving = evaluator(moving)
        self._previous: tuple[str, list[Any], Sizes] | None = None

    def __call__(self, symbols: Sequence[Any]) -> Sizes:
        """Returns the previous object itself if only the position changed, and no size did."""
        others = repr(symbols[: self._last_symbol])
        try:
            previous = self._previous
            if previous and previous[0] == others and previous[1] == self._evaluate_moving(symbols):
                return previous[2]
            values = self._evaluate(symbols)
        except (OverflowError, ValueError) as error:
            raise InputError(f"a size cannot be computed from these inputs: {error}") from None
        sizes = self._sizes(values, symbols)
        if self._has_position:
            self._previous = others, [values[i] for i in self._moving], sizes
        return sizes

    def _sizes(self, values: list[Any], symbols: Sequence[Any]) -> Sizes:
        for check, holds in zip(self._segment.checks, self._checks):
            if not values[holds]:
                raise InputError(_explained(check, symbols))
        counts = [values[count] for count in self._counts]
        if counts:
            check_count(self.storages[counts.index(max(counts))], max(counts))
        for (when, loops), dispatch in self._loops.items():
            check_limits(self._device, dispatch, values[when] and values[loops])
        running = [
            (d, values[n]) for d, when, n in self._launches if values[when] and values[n] > 0
        ]
        results = [
            tuple([values[size] for size in where])
            if isinstance(where, list)
            else (value if where is None else values[where])
            for where, (value, _) in zip(self._results, self._segment.results)
        ]
        dispatches = [d for d, _ in running]
        times = {loop: values[count] for loop, count in self._iterations.items()}
        iterations = sum(n for n in times.values() if n > 1)  # a branch is no iteration
        by_loop = groupby(dispatches, lambda dispatch: dispatch.loop) if iterations else ()
        runs = [Run(len(list(run)), times[loop] if loop else 1) for loop, run in by_loop]
        return Sizes(dispatches, [n for _, n in running], counts, results, runs, iterations)


def _explained(check: Check, symbols: Sequence[Any]) -> str:
    def live(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [live(item) for item in value]
        return evaluator([value])(symbols)[0] if isinstance(value, Expr | Real) else value

    return f"{check.source}: {check.message.format(*map(live, check.values))}"
