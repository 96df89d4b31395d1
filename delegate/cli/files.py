"""The program that a command works on, and the arguments that name it."""

import argparse
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from delegate import loading
from delegate.cli.terminal import progress
from delegate.compiler.ir.host import Branch, Loop
from delegate.compiler.ir.plan import Plan
from delegate.compiler.ir.trace import Trace
from delegate.compiler.pipeline import make_plan
from delegate.ops.ir.caps import Caps
from delegate.program import Program
from delegate.schema.errors import InputError


def add_file_arguments(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    count: dict[str, Any] = {"nargs": "?"} if optional else {}
    parser.add_argument("file", type=Path, metavar="FILE", help="a .pte file", **count)
    parser.add_argument(
        "--data",
        type=Path,
        action="append",
        metavar="PTD",
        help="a .ptd file with its weights; may be repeated (default: those beside FILE)",
    )
    add_register_argument(parser)


def add_register_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--register",
        type=Path,
        metavar="SCRIPT",
        help="a Python file to run first, which registers the model's custom ops",
    )


def register_ops(options: argparse.Namespace) -> None:
    if script := getattr(options, "register", None):
        try:
            # A `torch.library.Library` takes its ops away when it is freed, so the names are kept.
            options.registered = runpy.run_path(str(script))
        except Exception as error:  # it is the user's own code
            raise InputError(f"{script} failed: {type(error).__name__}: {error}") from error


def add_device_argument(parser: argparse.ArgumentParser, default: str = "the fastest") -> None:
    parser.add_argument(
        "--device", help=f"an adapter's index or part of its name (default: {default})"
    )


def check_output(output: Path | None, source: Path) -> None:
    if output and output.exists() and source.exists() and source.samefile(output):
        raise InputError(f"{output} is the model itself; choose another output")


def read_program(options: argparse.Namespace) -> Program:
    """Checks the whole file, its weights' checksums included, and opens no device."""
    register_ops(options)
    progress(f"Reading {options.file}")
    device = getattr(options, "device", None)
    return loading.read_program(options.file, options.data, device, verify_weights=True)


def plans(trace: Trace, caps: Caps) -> Iterator[Plan]:
    """A method's plan, then those of its branches and loops."""
    yield make_plan(trace, caps, {})
    for call in trace.tracing.host_calls:
        if isinstance(call.function, Branch | Loop):
            for block in call.function.blocks:
                yield from plans(block, caps)
