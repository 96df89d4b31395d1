"""Estimates how long dispatches take on this device, and learns from the times that it sees.

Systems end a submit that runs too long: Windows after 2 s, and macOS after a fraction of that.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from delegate.compiler.ir.plan import Dispatch
from delegate.ops.ir.evaluation import evaluator
from delegate.ops.ir.sizes import Size, highest
from delegate.ops.kernels.tuning.costs import ANY_MATRIX

SUBMIT_SECONDS = 0.1
_CAUTION = 16  # a kernel that has not been timed is taken to reach this fraction of the peak
_MATRIX_GAIN = 16  # how far subgroup matrices can pass the peak of multiply-adds
# Effort is counted in floating-point operations. These convert a kernel's other work.
_PER_BYTE, _PER_THREAD_ITERATION = 8, 256
_MOST_BYTES_PER_FLOP = 2  # a kernel may read only a part of a tensor, as of a cache
_LEAST_IN_LOOP = 10e-6  # seconds for a repeated dispatch, which bounds how many are queued
_SLICING_MARGIN = 8  # how far a kernel may fall short of the cautious speed


@dataclass(eq=False, slots=True)
class Pace:
    """The speed of dispatches that are alike, such as those of a model's repeated layers."""

    numbers: int  # where its sizes start among those that `Pacer` evaluates
    threads: int
    seconds_per_effort: float
    fastest: float  # the least that `seconds_per_effort` can be
    count: int = 0
    is_measured: bool = False


class Effort(NamedTuple):
    """What one dispatch has to do at a call's sizes, and how often it runs."""

    amount: float
    times: int


class Pacer:
    """Knows the pace of each of a segment's dispatches."""

    def __init__(self, peak_flops: float, dispatches: Iterable[Dispatch]) -> None:
        self.generation = 0  # rises when a pace changes
        self.pace_of: dict[Dispatch, Pace] = {}
        alike: dict[tuple[object, ...], Pace] = {}
        numbers: list[Size] = []
        for dispatch in dispatches:
            launch, sizes = dispatch.launch, _sizes(dispatch)
            key = launch.route, launch.threads, dispatch.when, *sizes
            if key not in alike:
                fastest = 1 / peak_flops / (_MATRIX_GAIN if ANY_MATRIX in launch.route else 1)
                alike[key] = Pace(len(numbers), launch.threads, _CAUTION / peak_flops, fastest)
                numbers += sizes
            alike[key].count += 1
            self.pace_of[dispatch] = alike[key]
        self._evaluate = evaluator(numbers)

    def efforts(self, running: Iterable[Dispatch], symbols: Sequence[Any]) -> dict[Pace, Effort]:
        values, efforts = self._evaluate(symbols), {}
        for pace in set(map(self.pace_of.__getitem__, running)):
            *sizes, times = values[pace.numbers : pace.numbers + 5]
            efforts[pace] = Effort(_effort(pace.threads, *sizes), times)
        return efforts

    def learn(self, done: Mapping[Pace, float], seconds: float) -> None:
        """Scales the paces so that the efforts `done` would have been estimated at `seconds`."""
        factor = seconds / sum(pace.seconds_per_effort * effort for pace, effort in done.items())
        for pace in done:
            # A small kernel among large ones shares their factor, and must not become free by it.
            pace.seconds_per_effort = max(pace.seconds_per_effort * factor, pace.fastest)
            pace.is_measured = True
        self.generation += 1


def seconds_of(pace: Pace, effort: Effort) -> float:
    """The estimate for one dispatch."""
    seconds = pace.seconds_per_effort * effort.amount
    return max(seconds, _LEAST_IN_LOOP) if effort.times > 1 else seconds


def may_be_too_long(peak_flops: float, dispatch: Dispatch) -> bool:
    """Whether the dispatch, at its largest, may need several submits."""
    effort = _effort(dispatch.launch.threads, *map(highest, _sizes(dispatch)[:-1]))
    return effort * _CAUTION * _SLICING_MARGIN > SUBMIT_SECONDS * peak_flops


def _sizes(dispatch: Dispatch) -> list[Size]:
    launch = dispatch.launch
    is_arithmetic = not isinstance(launch.flops, int) or launch.flops > 0
    nbytes = sum(s.nbytes for s in dispatch.reads + dispatch.writes) if is_arithmetic else 0
    loops, times = 0 if is_arithmetic else launch.loops, dispatch.loop.count if dispatch.loop else 1
    return [launch.groups, loops, launch.flops, nbytes, times]


def _effort(threads: int, groups: int, loops: int, flops: int, nbytes: int) -> float:
    if flops > 0:
        return flops + _PER_BYTE * min(nbytes, _MOST_BYTES_PER_FLOP * flops)
    return _PER_THREAD_ITERATION * groups * threads * (1 + max(loops, 0))
