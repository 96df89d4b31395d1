"""Write a static folder that runs a file in a browser, through WebGPU.

It holds the weights, the planned dispatches, the player delegate.js, and an index.html that tries
the model. It is replaced whole or not at all, and only if it holds nothing but an earlier result.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from delegate.cli import calls, files, folders, summary
from delegate.cli.terminal import Report, progress, show, size
from delegate.program import Program
from delegate.web.folder import files_as_written, site_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    files.add_file_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER")


def run(options: argparse.Namespace) -> None:
    folder = options.output
    ours = files_as_written(folder)
    folders.check_replaceable(folder, lambda path: path.name in ours)
    program = files.read_program(options)
    progress("Planning")
    page = {"title": options.file.name, "methods": [_method(program, m) for m in program.methods]}
    folders.replace_folder(folder, site_files(program._traces, page))
    written = {path.name: path.stat().st_size for path in sorted(folder.iterdir())}
    show(options, {"folder": str(folder), "files": written}, _lines)


def _method(program: Program, name: str) -> Report:
    """What the page says of a method, and the call that it starts with."""
    method = program._method(name)
    signature = summary.signature(method, program._traces[name])
    return {
        "name": name,
        "signature": summary.signature_rows(signature),
        "inputs": [*map(_example, method.inputs, calls.given_or_made_up(method, []))],
        "outputs": calls.output_names(method),
    }


def _example(item: Any, value: Any) -> Report:
    if isinstance(value, np.ndarray):
        return {"name": item.name, "dtype": value.dtype.name, "shape": value.shape}
    return {"name": item.name, "value": json.dumps(value, default=str)}


def _lines(report: Report) -> Iterator[str]:
    total = size(sum(report["files"].values()))
    yield f"Wrote {len(report['files'])} files ({total}) to {report['folder']}"
    yield f"To try it: python -m http.server --bind 127.0.0.1 --directory {report['folder']}"
