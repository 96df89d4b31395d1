"""Decides which routes are checked and timed on which layers, within a deadline."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from delegate.compiler.ir.plan import Dispatch
from delegate.ops.ir.sizes import highest
from delegate.ops.kernels.tuning.costs import reference, split_variant
from delegate.runtime.devices import Device
from delegate.runtime.pacing import SUBMIT_SECONDS
from delegate.schema.errors import DeviceError, UnsupportedError
from delegate.selftest.cases import (
    Check,
    Layer,
    is_split,
    route_checks,
    route_of,
    split_checks,
    with_caps,
)
from delegate.tuning.cases import shares_shaders, shrunk, work_of
from delegate.tuning.fitting import estimate
from delegate.tuning.timing import Sample, Stopwatch

_CASE_SECONDS = 0.02  # of a shrunk layer, on its fastest route
_FEWEST_SHAPES = 9  # that a fit needs, of which a third are held out
_MOST_BEHIND = 3  # a route that is expected to be so many times slower than the best is not timed
_OVERRUN = 0.6  # the share of all the time that is left which one family may take
_COMPILING = 0.7  # the share of that for its first layer
_UNSLICED_FLOPS = 1e15  # a peak speed at which no timed dispatch would be cut into slices


class Survey:
    """Times every route on the layers as they are listed."""

    def __init__(self, device: Device, announce: Callable[[str], None]) -> None:
        self._device, self._announce = device, announce
        # With sizes as parameters, one shader serves nearly all of a route's shapes.
        self._timed_device = with_caps(device, specialise=False)
        self._checks = {check.routes[0]: check for check in route_checks(device)}
        self._seconds_per_flop: dict[str, float] = {}  # by route, within the current family
        self.samples: list[Sample] = []
        self.checked, self.wrong = set[str](), set[str]()

    def cover(self, layers: list[Layer], deadline: float, end: float) -> None:
        """Times one family. Its share of the time lasts until `deadline`, and the last family's
        until `end`. The first layer is small, and finds each route's pace."""
        self._seconds_per_flop = {}
        self._time(layers[0], list, deadline)
        for layer in _mixed(layers[1:]):
            self._time(layer, self._affordable, deadline)

    def check_splits(self, deadline: float) -> None:
        """The routes that were nearest to the fastest on some layer come first."""
        best: dict[str, float] = {}
        for sample in self.samples:
            best[sample.case] = min(sample.nanoseconds, best.get(sample.case, math.inf))
        ranked = sorted(self.samples, key=lambda sample: sample.nanoseconds / best[sample.case])
        checks = split_checks(self._device)
        for route in dict.fromkeys(sample.route for sample in ranked):
            if route in checks and time.monotonic() < deadline:
                self._announce(split_variant(route))
                self._is_right(split_variant(route), checks[route])

    def _affordable(self, dispatches: Sequence[Dispatch]) -> list[Dispatch]:
        def seconds(dispatch: Dispatch) -> float:
            pace = self._seconds_per_flop.get(route_of(dispatch), math.inf)
            return pace * highest(dispatch.launch.flops)

        return [dispatch for dispatch in dispatches if seconds(dispatch) < SUBMIT_SECONDS]

    def _time(
        self, layer: Layer, pick: Callable[[Sequence[Dispatch]], list[Dispatch]], deadline: float
    ) -> list[Sample]:
        """Times those of the layer's routes that `pick` keeps, and returns the new samples."""
        if time.monotonic() > deadline:
            return []
        program, planned = layer.every_candidate(self._timed_device)
        if not pick([dispatch for dispatch in planned if not is_split(dispatch)]):
            return []
        paces, count = self._seconds_per_flop, len(self.samples)
        try:
            with program:
                stopwatch = Stopwatch(program, str(layer))
                wanted = pick([d for d in stopwatch.candidates if not is_split(d)])
                stopwatch.compile([dispatch for dispatch in wanted if route_of(dispatch) in paces])
                for dispatch in wanted:
                    route = route_of(dispatch)
                    self._announce(f"{layer}, {route}")
                    check = self._checks.get(route, layer.check(route))
                    if time.monotonic() > deadline or not self._is_right(route, check):
                        continue
                    self.samples.append(stopwatch.sample(dispatch))
                    pace = self.samples[-1].nanoseconds / 1e9 / highest(dispatch.launch.flops)
                    paces[route] = min(pace, paces.get(route, pace))
        except (DeviceError, UnsupportedError):  # this shape is too large for the device
            self._device.gpu.check()
        return self.samples[count:]

    def _is_right(self, name: str, check: Check) -> bool:
        if name not in self.checked:
            outcome = check.outcome(self._device)
            self._device.gpu.check()
            self.checked.add(name)
            self.wrong.update([name] * (not outcome.passed))
        return name not in self.wrong


class FrugalSurvey(Survey):
    """For a slow device. Layers shrink to its speed, and hopeless routes are left out. Routes that
    were compiled but timed on too few shapes give no fit, so a family may overrun its share to get
    one, at the expense of the later families, which matter less."""

    def __init__(self, device: Device, announce: Callable[[str], None]) -> None:
        super().__init__(device, announce)
        # Sliceable shaders differ, so each route would be compiled again for the larger layers.
        self._timed_device = replace(self._timed_device, peak_flops=_UNSLICED_FLOPS)

    def cover(self, layers: list[Layer], deadline: float, end: float) -> None:
        now, first = time.monotonic(), layers[0]
        latest = max(deadline, now + _OVERRUN * (end - now))
        self._seconds_per_flop = {}
        # A route has one cost, whatever its operands' storage, so it is timed with only one.
        twin = str(first._replace(half=not first.half))
        known = {sample.route for sample in self.samples if sample.case == twin}
        samples = self._time(
            first,
            lambda dispatches: [d for d in dispatches if route_of(d) not in known],
            now + _COMPILING * (latest - now),
        )
        if not samples:
            return
        speed, timed, tried = _speed(first, samples), 1, {first}
        for listed in sorted(_mixed(layers[1:]), key=lambda x: not shares_shaders(x, first)):
            layer = shrunk(listed, speed * _CASE_SECONDS)
            if layer in tried:
                continue
            tried.add(layer)
            until = latest if timed < _FEWEST_SHAPES else deadline
            if samples := self._time(layer, self._promising, until):
                speed, timed = max(speed, _speed(layer, samples)), timed + 1

    def _promising(self, dispatches: Sequence[Dispatch]) -> list[Dispatch]:
        """The routes that may win, and the built-in costs' choice, which a fit is judged by."""
        paced = [d for d in dispatches if route_of(d) in self._seconds_per_flop]
        expected = {dispatch: self._expected(dispatch) for dispatch in paced}
        limit = _MOST_BEHIND * min(expected.values(), default=0)
        built_in = min(paced, key=self._built_in, default=None)
        wanted = [d for d in paced if expected[d] <= limit or d is built_in]
        return [dispatch for dispatch in wanted if expected[dispatch] < SUBMIT_SECONDS * 1e9]

    def _expected(self, dispatch: Dispatch) -> float:
        """The built-in estimate in nanoseconds, scaled as the route's times have been."""
        route = route_of(dispatch)
        cost, own = reference().kernels[route], (s for s in self.samples if s.route == route)
        scales = (s.nanoseconds / estimate(cost, s.cores, s.groups, s.steps) for s in own)
        return statistics.median(scales) * self._built_in(dispatch)

    def _built_in(self, dispatch: Dispatch) -> int:
        launch, cost = dispatch.launch, reference().kernels[route_of(dispatch)]
        assert launch.work is not None
        cores = self._device.caps.cores
        return estimate(cost, cores, highest(launch.groups), highest(launch.work.steps))


def _mixed(layers: list[Layer]) -> list[Layer]:
    """In an order that spans the sizes whenever time runs out."""
    random.Random(0).shuffle(layers := list(layers))
    return layers


def _speed(layer: Layer, samples: Sequence[Sample]) -> float:
    """The work a second of the fastest route."""
    return work_of(layer) * 1e9 / min(sample.nanoseconds for sample in samples)
