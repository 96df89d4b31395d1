"""`delegate tune`: checks and times as many routes and shapes as fit into a given time."""

import time
from collections.abc import Callable
from dataclasses import replace

from delegate.ops.ir.caps import Cost
from delegate.runtime import tunings
from delegate.runtime.devices import Device
from delegate.runtime.tunings import Tuning
from delegate.schema.errors import DeviceError
from delegate.selftest.cases import with_caps
from delegate.tuning.cases import FAMILIES
from delegate.tuning.fitting import Fit, fit_kernel, kernel_of
from delegate.tuning.survey import FrugalSurvey, Survey

_SLOW_FLOPS = 5e12  # a peak below this, as of most integrated GPUs, is too slow for the full sizes
_SPLITS_SHARE = 0.1  # of the time, kept for checking the routes' split variants


def tune(
    device: Device, seconds: float, on_progress: Callable[[float, str], None]
) -> tuple[Tuning, list[Fit]]:
    """`on_progress` gets the share of the time that has passed, and what is being timed."""
    if "timestamp-query" not in device.gpu.features:
        raise DeviceError("tuning needs timestamp queries, which this device lacks")
    start, tuning = time.monotonic(), tunings.calibrated(device.gpu, tunings.of(device.gpu))
    survey = (FrugalSurvey if tuning.peak_flops < _SLOW_FLOPS else Survey)(
        with_caps(device, cores=tuning.cores, barred_routes=frozenset()),
        lambda name: on_progress(min((time.monotonic() - start) / seconds, 1), name),
    )
    end = start + (1 - _SPLITS_SHARE) * seconds
    for place, family in enumerate(FAMILIES):
        share = family.share / sum(later.share for later in FAMILIES[place:])
        now = time.monotonic()
        survey.cover(family.layers, deadline=now + share * (end - now), end=end)
    survey.check_splits(deadline=start + seconds)
    fits, kernels = [], dict[str, Cost]()
    for kernel in dict.fromkeys(kernel_of(sample.route) for sample in survey.samples):
        fit, table = fit_kernel(kernel, [s for s in survey.samples if kernel_of(s.route) == kernel])
        fits.append(fit)
        kernels |= table
    # A route that there was no time to check again stays barred.
    barred = (device.caps.barred_routes - survey.checked) | survey.wrong
    return replace(tuning, recounts=0, expires=None, kernels=kernels, barred_routes=barred), fits
