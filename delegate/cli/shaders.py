"""Write out every shader that a file can run, or with no FILE, every variant of every kernel.

The folder gets one .wgsl file for each distinct shader, and index.json, which lists the ops that
each serves. It is replaced whole or not at all, and only if it holds nothing but an earlier result.
"""

import argparse
import json
import re
from collections.abc import Iterator
from pathlib import Path

from delegate.cli import files, folders
from delegate.cli.terminal import Report, counted, progress, show
from delegate.compiler import variants
from delegate.compiler.codegen.listing import of_plans
from delegate.ops.ir.caps import Caps
from delegate.runtime.devices import open_device
from delegate.schema.errors import InputError

_INDEX = "index.json"
_OURS = re.compile(r"index\.json|\d{4,}_\w+\.wgsl")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    files.add_file_arguments(parser, optional=True)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER")
    files.add_device_argument(parser, "none, for WebGPU's portable limits")


def run(options: argparse.Namespace) -> None:
    folders.check_replaceable(options.output, lambda path: bool(_OURS.fullmatch(path.name)))
    if options.file is None and (options.data or options.register):
        raise InputError("--data and --register need a FILE")
    program = options.file and files.read_program(options)
    caps = Caps() if options.device is None else open_device(options.device).caps
    progress("Writing shaders")
    if program:
        plans = (plan for trace in program._traces.values() for plan in files.plans(trace, caps))
        found = of_plans(plans, caps)
    else:
        found = variants.every_variant(caps)
    entries = [
        {
            "file": f"{number:04}_{re.sub(r'[^a-zA-Z0-9]+', '_', variant.route)}.wgsl",
            "route": variant.route,
            "at_load": variant.at_load,
            "ops": variant.ops,
        }
        for number, variant in enumerate(found)
    ]
    texts = {str(entry["file"]): variant.shader.code for entry, variant in zip(entries, found)}
    index = {"shaders": entries}
    texts[_INDEX] = json.dumps(index, indent=2)
    folders.replace_folder(options.output, ((name, text.encode()) for name, text in texts.items()))
    show(options, {"folder": str(options.output), **index}, _lines)


def _lines(report: Report) -> Iterator[str]:
    yield f"Wrote {counted(len(report['shaders']), 'shader')} and {_INDEX} to {report['folder']}"
