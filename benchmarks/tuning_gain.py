"""Times models with only the first-use calibration, and with the costs that `delegate tune` fits.

python benchmarks/tuning_gain.py [--seconds N] [--precision fp16]

It neither reads nor changes an earlier tuning.
"""

import argparse
from functools import partial

import numpy as np
import torch
from common import hold_clocks, median_ms
from models import build

import delegate
from delegate.export import export
from delegate.runtime import tunings
from delegate.runtime.devices import open_device
from delegate.selftest.cases import with_caps
from delegate.tuning.tuner import tune

CASES = [("minilm", 1, 128), ("resnet50", 1, 224)]
TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=120, help="of tuning")
    parser.add_argument("--precision", choices=TOLERANCES, default="fp32")
    options = parser.parse_args()
    hold_clocks()
    device = open_device()
    before = tunings.calibrated(device.gpu)
    after, fits = tune(device, options.seconds, lambda *progress: None)
    print(f"{device.name}, {after.cores} cores", *fits, sep="\n")
    for case in CASES:
        model, x = build(*case)
        with torch.no_grad():
            want = model(x).numpy()
        exported, times = export(model, (x,), precision=options.precision, check=False), []
        for tuning in (before, after):
            tuned = with_caps(device, cores=tuning.cores, costs=tuning.costs)
            with delegate.load(bytes(exported._content), device=tuned) as program:
                call = partial(delegate.run, program, [x.numpy()])
                error = np.abs(call()[0] - want).max() / np.abs(want).max()
                assert error < TOLERANCES[options.precision], error
                times.append(median_ms(call))
        print(f"{case[0]}: {times[0]:.2f} ms, then {times[1]:.2f} ms; {times[0] / times[1]:.2f}x")


if __name__ == "__main__":
    main()
