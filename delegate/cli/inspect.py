"""Describe a file: its methods, inputs and their bounds, ops, fusions, weights and memory.

This needs no GPU. Dispatches and memory are planned for WebGPU's portable limits, at the largest
declared sizes; a dim with no maximum counts at the size of the export's example.
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

from delegate.cli import files, summary
from delegate.cli.page import render_page
from delegate.cli.terminal import Report, progress, show, size, table
from delegate.ops.ir.caps import Caps
from delegate.schema.atomic import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    files.add_file_arguments(parser)
    parser.add_argument(
        "--html", type=Path, metavar="PAGE", help="also draw the graph, as one self-contained page"
    )


def run(options: argparse.Namespace) -> None:
    files.check_output(options.html, options.file)
    program = files.read_program(options)
    progress("Planning")
    methods, traces = program._methods, program._traces
    plans = {name: list(files.plans(trace, Caps())) for name, trace in traces.items()}
    report = {
        "file": str(options.file),
        "bytes": len(program._content),
        "weight_bytes": summary.weight_bytes(methods.values()),
        "methods": [
            summary.signature(method, traces[name]) | summary.work(method, plans[name])
            for name, method in methods.items()
        ],
    }
    if options.html:
        page = render_page(report, _heading(report), methods, plans)
        write_atomically(options.html, [page.encode()])
    show(options, report, _lines)


def _heading(report: Report) -> str:
    weights = [f"{size(nbytes)} of {dtype}" for dtype, nbytes in report["weight_bytes"].items()]
    return f"{size(report['bytes'])}; weights: {', '.join(weights) or 'none'}"


def _lines(report: Report) -> Iterator[str]:
    yield f"{report['file']}: {_heading(report)}"
    if constants := [*filter(summary.is_constant, report["methods"])]:
        rows = [(m["name"], ", ".join(x["value"] for x in m["outputs"])) for m in constants]
        yield from ("", "methods that return constants", *table(rows, "<<", indent=2))
    for method in itertools.filterfalse(summary.is_constant, report["methods"]):
        yield from summary.signature_lines(method)
        if not method["ops"]:
            continue
        yield ""
        yield from table(summary.totals(method), "<<", indent=2)
        yield from ("", "  ops")
        yield from table([(count, op) for op, count in method["ops"].items()], "><", indent=4)
        if method["fusions"]:
            yield from ("", "  fused into one dispatch")
            yield from table(summary.fusion_counts(method), "><", indent=4)
