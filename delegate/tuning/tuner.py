"""`delegate tune`: checks and times as many routes and shapes as fit into a given time."""

import math
import random
import time
from collections.abc import Callable
from dataclasses import replace

from delegate.compiler.ir.plan import Dispatch
from delegate.ops.ir.caps import Cost
from delegate.ops.ir.sizes import highest
from delegate.runtime import tunings
from delegate.runtime.devices import Device
from delegate.runtime.pacing import SUBMIT_SECONDS
from delegate.runtime.tunings import Tuning
from delegate.schema.errors import DeviceError, UnsupportedError
from delegate.selftest.cases import Layer, route_checks, route_of, with_caps
from delegate.tuning.cases import FAMILIES
from delegate.tuning.fitting import Fit, fit_kernel, kernel_of
from delegate.tuning.timing import Sample, Stopwatch


def tune(
    device: Device, seconds: float, on_progress: Callable[[float, str], None]
) -> tuple[Tuning, list[Fit]]:
    """`on_progress` gets the share of the time that has passed, and what is being timed."""
    if "timestamp-query" not in device.gpu.features:
        raise DeviceError("tuning needs timestamp queries, which this device lacks")
    start, tuning = time.monotonic(), tunings.calibrated(device.gpu, tunings.of(device.gpu))
    survey = _Survey(
        with_caps(device, cores=tuning.cores, barred_routes=frozenset()),
        lambda name: on_progress(min((time.monotonic() - start) / seconds, 1), name),
    )
    for place, family in enumerate(FAMILIES):
        share = family.share / sum(later.share for later in FAMILIES[place:])
        now = time.monotonic()
        survey.cover(family.layers, deadline=now + share * (start + seconds - now))
    fits, kernels = [], dict[str, Cost]()
    for kernel in dict.fromkeys(kernel_of(sample.route) for sample in survey.samples):
        fit, table = fit_kernel(kernel, [s for s in survey.samples if kernel_of(s.route) == kernel])
        fits.append(fit)
        kernels |= table
    # A route that there was no time to check again stays barred.
    barred = (device.caps.barred_routes - survey.checked) | survey.wrong
    return replace(tuning, recounts=0, kernels=kernels, barred_routes=barred), fits


class _Survey:
    def __init__(self, device: Device, announce: Callable[[str], None]) -> None:
        self._device, self._announce = device, announce
        # With sizes as parameters, one shader serves nearly all of a route's shapes.
        self._timed_device = with_caps(device, specialise=False)
        self._checks = {check.routes[0]: check for check in route_checks(device)}
        self.samples: list[Sample] = []
        self.checked, self.wrong = set[str](), set[str]()

    def cover(self, layers: list[Layer], deadline: float) -> None:
        """The first layer is small, and finds each pace. The others come in a mixed order,
        so that they span the sizes whenever time runs out."""
        first, *others = layers
        random.Random(0).shuffle(others)
        seconds_per_flop: dict[str, float] = {}

        def is_affordable(dispatch: Dispatch) -> bool:
            pace = seconds_per_flop.get(route_of(dispatch), math.inf)
            return pace * highest(dispatch.launch.flops) < SUBMIT_SECONDS

        for layer in (first, *others):
            if time.monotonic() > deadline:
                return
            program, planned = layer.every_candidate(self._timed_device)
            if layer is not first and not any(map(is_affordable, planned)):
                continue
            try:
                with program:
                    stopwatch = Stopwatch(program, str(layer))
                    whole = [d for d in stopwatch.candidates if "split" not in d.launch.route]
                    wanted = [d for d in whole if layer is first or is_affordable(d)]
                    stopwatch.compile(wanted if layer is not first else [])
                    for dispatch in wanted:
                        route = route_of(dispatch)
                        self._announce(f"{layer}, {route}")
                        if time.monotonic() > deadline or not self._is_right(layer, route):
                            continue
                        self.samples.append(stopwatch.sample(dispatch))
                        pace = self.samples[-1].nanoseconds / 1e9 / highest(dispatch.launch.flops)
                        seconds_per_flop[route] = min(pace, seconds_per_flop.get(route, pace))
            except (DeviceError, UnsupportedError):  # this shape is too large for the device
                self._device.gpu.check()

    def _is_right(self, layer: Layer, route: str) -> bool:
        if route not in self.checked:
            outcome = self._checks.get(route, layer.check(route)).outcome(self._device)
            self._device.gpu.check()
            self.checked.add(route)
            self.wrong.update([route] * (not outcome.passed))
        return route not in self.wrong
