"""Times every route over many shapes, and fits the cost model's reference table to this GPU.

python benchmarks/tune.py [--only PATTERN] [--samples FILE]

It rewrites ops/kernels/tuning/reference.json, for the routes that this device and backend have.
"""

import argparse
import json
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from common import hold_clocks
from taking_turns import alone, in_processes

from delegate.compiler.ir.plan import Dispatch
from delegate.ops.kernels.tuning import costs
from delegate.runtime.devices import Device, open_device
from delegate.selftest.cases import Layer, route_of, with_caps
from delegate.selftest.layers import convolution
from delegate.tuning.cases import CONVOLUTIONS, FAMILIES
from delegate.tuning.fitting import estimate, fitted
from delegate.tuning.timing import Sample, Stopwatch

_MOST_BEHIND = 3  # a route that the old table thinks so many times slower is not timed


def prepared(layer: Layer, device: Device, pattern: str) -> tuple[Stopwatch, list[Dispatch]]:
    """Compiles each candidate that is worth timing."""

    def old_estimate(dispatch: Any) -> int:
        route, steps = dispatch.launch.work
        cost = costs.reference().kernels[route]
        return estimate(cost, device.caps.cores, dispatch.launch.groups, steps)

    stopwatch = Stopwatch(layer.every_candidate(device)[0], str(layer))
    most = _MOST_BEHIND * min(map(old_estimate, stopwatch.candidates))
    wanted = [d for d in stopwatch.candidates if re.search(pattern, route_of(d))]
    dispatches = [dispatch for dispatch in wanted if old_estimate(dispatch) <= most]
    stopwatch.compile(dispatches)
    return stopwatch, dispatches


def measure(pattern: str, layers: list[Layer]) -> list[Sample]:
    device, jobs = open_device(), []
    for layer in layers:
        jobs.append(prepared(layer, device, pattern))
        if layer.half and layer.make is not convolution:
            # The routes that subgroup matrices displace are timed without them.
            stopwatch, found = prepared(layer, with_caps(device, matrix=None), pattern)
            jobs.append((stopwatch, [d for d in found if re.search("f16|int8", d.launch.route)]))
    with alone():
        return [stopwatch.sample(d) for stopwatch, dispatches in jobs for d in dispatches]


def save(samples: list[Sample]) -> None:
    kernels: dict[str, Any] = dict(costs.reference().kernels)
    for route in sorted({sample.route for sample in samples}):
        own = [sample for sample in samples if sample.route == route]
        error, kernels[route] = fitted(own)
        print(f"{route:36} off by {error:4.0%} over {len(own)} samples")

    def lines(table: Any) -> str:
        return ",\n".join(f'  "{route}": {list(table[route])}' for route in sorted(table))

    kernels_text, merges_text = lines(kernels), lines(costs.reference().merges)
    text = f'{{"kernels": {{\n{kernels_text}\n}}, "merges": {{\n{merges_text}\n}}}}\n'
    costs.REFERENCE_FILE.write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the routes")
    parser.add_argument(
        "--samples", type=Path, help="is only fitted to if it exists, and else written"
    )
    options = parser.parse_args()
    if options.samples and options.samples.exists():
        save([Sample(*row) for row in json.loads(options.samples.read_text())])
        return
    hold_clocks()
    count, samples = os.cpu_count() or 1, []
    layers = [layer for family in FAMILIES for layer in family.layers] + CONVOLUTIONS
    shares = [layers[first::count] for first in range(count)]
    for result in in_processes(partial(measure, options.only), shares, count):
        if isinstance(result, BaseException):
            raise result
        samples += result
    if options.samples:
        options.samples.write_text(json.dumps(samples))
    save(samples)


if __name__ == "__main__":
    main()
