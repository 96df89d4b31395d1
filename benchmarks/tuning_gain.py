"""Times models with only the first-use calibration, and with the costs that `delegate tune` fits.

python benchmarks/tuning_gain.py [--seconds N] [--precision fp16]

It neither reads nor changes an earlier tuning.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from common import hold_clocks
from models import build

import delegate
from delegate.export import export
from delegate.runtime import tunings
from delegate.runtime.devices import open_device
from delegate.selftest.cases import with_caps
from delegate.tuning.tuner import tune

CASES = [("minilm", 1, 128), ("resnet50", 1, 224)]
TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2}


def medians_in_turns(
    calls: Sequence[Callable[[], object]], clock: Callable[[], float]
) -> list[float]:
    """In milliseconds. The calls take turns, so that a drift in speed affects them alike."""
    times: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + 2
    while len(times[0]) < 5 or time.perf_counter() < deadline:
        for call, own in zip(calls, times):
            start = clock()
            call()
            own.append(1e3 * (clock() - start))
    return [statistics.median(own) for own in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=120, help="of tuning")
    parser.add_argument("--precision", choices=TOLERANCES, default="fp32")
    options = parser.parse_args()
    hold_clocks()
    device = open_device()
    before = tunings.calibrated(device.gpu)
    after, fits = tune(device, options.seconds, lambda *progress: None)
    print(f"{device.name}, {after.cores} cores", *fits, sep="\n", flush=True)
    # Other programs disturb a software adapter's CPU time less than its wall time.
    is_software = device.gpu.adapter.kind == "CPU"
    clock, unit = (time.process_time, "ms of CPU") if is_software else (time.perf_counter, "ms")
    for case in CASES:
        model, x = build(*case)
        with torch.no_grad():
            want = model(x).numpy()
        exported = export(model, (x,), precision=options.precision, check=False)
        with ExitStack() as programs:
            calls = []
            for tuning in (before, after):
                tuned = with_caps(device, cores=tuning.cores, costs=tuning.costs)
                program = programs.enter_context(
                    delegate.load(bytes(exported._content), device=tuned)
                )
                calls.append(partial(delegate.run, program, [x.numpy()]))
                error = np.abs(calls[-1]()[0] - want).max() / np.abs(want).max()
                assert error < TOLERANCES[options.precision], error
            old, new = medians_in_turns(calls, clock)
        print(f"{case[0]}: {old:.2f} {unit}, then {new:.2f}; {old / new:.2f}x", flush=True)


if __name__ == "__main__":
    main()
