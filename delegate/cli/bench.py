"""Time whole calls, from numpy inputs to numpy outputs.

The first call uploads the weights and compiles the shaders, and is reported apart.
"""

import argparse
import statistics
import time
from collections.abc import Iterator

import delegate
from delegate.cli import calls, files
from delegate.cli.terminal import Report, counted, duration, progress, show, table

_SECONDS, _FEWEST_RUNS = 2.0, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    calls.add_call_arguments(parser)
    parser.epilog = f"{parser.epilog}\n{calls.MADE_UP_INPUTS}"
    parser.add_argument(
        "--runs", type=_positive, help=f"calls to time (default: {_SECONDS:g} seconds' worth)"
    )


def run(options: argparse.Namespace) -> None:
    with files.read_program(options) as program:
        method = program._method(options.method)
        inputs = calls.given_or_made_up(method, options.inputs)
        device = program._open().device

        def timed_call() -> float:
            start = time.perf_counter()
            delegate.run(program, inputs, method.name)
            return time.perf_counter() - start

        progress("Compiling")
        first = timed_call()
        progress("Timing")
        end = time.perf_counter() + (0 if options.runs else _SECONDS)
        times: list[float] = []
        while len(times) < (options.runs or _FEWEST_RUNS) or time.perf_counter() < end:
            times.append(timed_call())
    report = {
        "device": device.name,
        "inputs": calls.describe_inputs(method, inputs),
        "runs": len(times),
        "first_call_seconds": first,
        "median_seconds": statistics.median(times),
        "min_seconds": min(times),
        "max_seconds": max(times),
    }
    show(options, report, _lines)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, found {text!r}")
    return int(text)


def _lines(report: Report) -> Iterator[str]:
    median, low, high = (duration(report[f"{key}_seconds"]) for key in ("median", "min", "max"))
    rows = [
        *calls.setting(report),
        ("first call", duration(report["first_call_seconds"])),
        ("median", f"{median} ({low} to {high} in {counted(report['runs'], 'run')})"),
    ]
    return table(rows, "<<")
