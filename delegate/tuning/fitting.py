"""Fits the cost model's constants to timed samples, and judges the choices that they lead to."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from delegate.ops.ir.caps import Cost
from delegate.ops.ir.sizes import highest
from delegate.ops.kernels.tuning import costs
from delegate.tuning.timing import Sample

LAUNCH_NANOSECONDS = 2000  # the same for every route, so no part of the choice
_FEWEST_FOR_OCCUPANCY = 8  # samples; with fewer, only a route's throughput is fitted
_LEAST_GAIN = 1.05  # below this, a new fit may only be following noise


class Fit(NamedTuple):
    kernel: str
    routes: int
    shapes: int
    gain: float  # over the reference's choices, on shapes that the costs were not fitted to
    is_adopted: bool


def estimate(cost: Cost, cores: int, groups: int, steps: int) -> int:
    return highest(costs.nanoseconds(cost, cores, groups, steps)) + LAUNCH_NANOSECONDS


def fitted(samples: Sequence[Sample]) -> tuple[float, Cost]:
    """For one route: the least relative error, and the cost that has it, with no negative part."""
    times = np.array([sample.nanoseconds for sample in samples])
    weight = times**0.25 / np.mean(times**0.25)  # a wrong choice costs more in a long kernel
    wanted = weight * np.maximum(1 - LAUNCH_NANOSECONDS / times, 0.1)
    residents, subsets = range(1, 17), list(itertools.product((0, 1), repeat=4))
    if len(samples) < _FEWEST_FOR_OCCUPANCY:
        residents, subsets = range(1, 2), [(0, 0, 0, 1), *[(0, 0, 1, 1)] * (len(samples) > 2)]
    fits = []
    for resident in residents:
        units = [Cost(resident, *unit) for unit in np.eye(4, dtype=int).tolist()]
        parts = np.array(
            [[costs.nanoseconds(u, s.cores, s.groups, s.steps) for u in units] for s in samples]
        )
        for used in subsets:
            scaled = parts * used * (weight / times)[:, None]
            numbers = np.linalg.lstsq(scaled, wanted)[0].round().clip(0)
            error = float(np.sqrt(np.mean((scaled @ numbers - wanted) ** 2)))
            fits.append((error, Cost(resident, *map(int, numbers))))
    return min(fits)


def fit_kernel(kernel: str, samples: Sequence[Sample]) -> tuple[Fit, dict[str, Cost]]:
    """The costs of all the kernel's routes, or none if the reference's choose about as well."""
    cases = list(dict.fromkeys(sample.case for sample in samples))
    folds = min(len(cases), 3)
    gains = []
    for fold in range(folds if folds > 1 else 0):
        held_out = cases[fold::folds]
        table = _table(kernel, [sample for sample in samples if sample.case not in held_out])
        for case in held_out:
            timed = [sample for sample in samples if sample.case == case]
            gains.append(
                _chosen_time(costs.reference().kernels, timed) / _chosen_time(table, timed)
            )
    gain = statistics.geometric_mean(gains or [1])
    fit = Fit(kernel, len({s.route for s in samples}), len(cases), gain, gain > _LEAST_GAIN)
    return fit, _table(kernel, samples) if fit.is_adopted else {}


def kernel_of(route: str) -> str:
    return route.partition("/")[0]


def _table(kernel: str, samples: Sequence[Sample]) -> dict[str, Cost]:
    """A route that was not timed keeps the reference's cost, scaled as the others' times are."""
    reference = costs.reference().kernels
    scale = statistics.median(s.nanoseconds / _estimate(reference, s) for s in samples)
    table = {}
    for route in (route for route in reference if kernel_of(route) == kernel):
        resident, *numbers = reference[route]
        own = [sample for sample in samples if sample.route == route]
        table[route] = fitted(own)[1] if own else Cost(resident, *(int(n * scale) for n in numbers))
    return table


def _chosen_time(table: Mapping[str, Cost], timed: Sequence[Sample]) -> float:
    return min(timed, key=lambda sample: _estimate(table, sample)).nanoseconds


def _estimate(table: Mapping[str, Cost], sample: Sample) -> int:
    return estimate(table[sample.route], sample.cores, sample.groups, sample.steps)
