"""Time each dispatch of one call on the GPU, after a call that warms up.

The table adds up the dispatches that do the same ops by the same route, slowest first.
--json and --trace list every dispatch in order, with its shapes.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import delegate
from delegate.cli import calls, files
from delegate.cli.terminal import Report, counted, duration, progress, short_ops, show, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    calls.add_call_arguments(parser)
    parser.epilog = f"{parser.epilog}\n{calls.MADE_UP_INPUTS}"
    parser.add_argument("--trace", type=Path, help="write a JSON trace that Perfetto opens")


def run(options: argparse.Namespace) -> None:
    files.check_output(options.trace, options.file)
    with files.read_program(options) as program:
        method = program._method(options.method)
        inputs = calls.given_or_made_up(method, options.inputs)
        progress("Compiling")
        delegate.run(program, inputs, method.name)
        program.reset()
        progress("Timing")
        profile = program.profile(inputs, method.name)
        report = {
            "device": program._open().device.name,
            "inputs": calls.describe_inputs(method, inputs),
            "seconds": profile.seconds,
            "dispatches": [asdict(dispatch) for dispatch in profile.dispatches],
        }
    if options.trace:
        profile.save(options.trace)
    show(options, report, _lines)


def _lines(report: Report) -> Iterator[str]:
    groups: dict[tuple[str, str], list[Report]] = defaultdict(list)
    for dispatch in report["dispatches"]:
        groups[dispatch["route"], short_ops(dispatch["ops"])].append(dispatch)

    def total(group: tuple[str, str], field: str = "seconds") -> float:
        return sum(dispatch[field] for dispatch in groups[group])

    rows = [("time", "share", "count", "GFLOP/s", "GB/s", "route", "ops")]
    for group in sorted(groups, key=total, reverse=True):
        seconds = total(group)
        flops, moved = (
            f"{total(group, field) / seconds / 1e9:,.1f}" if seconds and total(group, field) else ""
            for field in ("flops", "bytes")
        )
        share = f"{seconds / (report['seconds'] or 1):.1%}"
        rows.append((duration(seconds), share, str(len(groups[group])), flops, moved, *group))
    dispatches = counted(len(report["dispatches"]), "dispatch", "dispatches")
    spent = f"{duration(report['seconds'])} in {dispatches}"
    yield from table([*calls.setting(report), ("GPU time", spent)], "<<")
    yield ""
    yield from table(rows, ">>>>><<")
