"""Measure this GPU's kernels, so that later runs choose the fastest. It takes about two minutes.

Each route is checked against numpy before it is timed, and is never used again if it is wrong.
The result is kept in the user's cache folder; delete that file to undo it. Close other programs
that use the GPU first.
"""

import argparse
from collections.abc import Iterator

from delegate.cli import check, files
from delegate.cli.terminal import Report, counted, meter, show, table
from delegate.runtime import tunings
from delegate.runtime.devices import open_device
from delegate.tuning.tuner import tune


def add_arguments(parser: argparse.ArgumentParser) -> None:
    files.add_device_argument(parser)
    parser.add_argument(
        "--seconds", type=_positive, default=120.0, help="about how long to take (default: 120)"
    )


def run(options: argparse.Namespace) -> None:
    device = open_device(options.device)
    tunings.save(device.gpu, tunings.of(device.gpu))  # fails before the work, not after it
    path = tunings.path_of(device.gpu)
    with meter() as update:
        tuning, fits = tune(device, options.seconds, update)
    tunings.save(device.gpu, tuning)
    kernels = [fit._asdict() for fit in fits]
    report = {**check.setting(open_device(options.device)), "file": str(path), "kernels": kernels}
    show(options, report, _lines)


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"expected a number above 0, found {text!r}")
    return float(text)


def _lines(report: Report) -> Iterator[str]:
    yield from check.setting_lines(report)
    yield ""
    rows = [
        (
            fit["kernel"],
            f"{counted(fit['routes'], 'route')} on {counted(fit['shapes'], 'shape')}",
            f"{fit['gain']:.2f}x as fast" if fit["is_adopted"] else "the built-in costs serve",
        )
        for fit in report["kernels"]
    ]
    yield from table(rows, "<<<")
    yield f"Wrote {report['file']}"
