"""The `delegate` command.

Each subcommand is a module of this package, imported only when it is chosen. Its docstring is its
help, and it defines `add_arguments(parser)` and `run(options)`.
"""

import argparse
import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn, TextIO

from delegate.cli.terminal import note, one_line
from delegate.schema.errors import DelegateError

COMMANDS = {
    "devices": "list the GPU adapters and test each",
    "check": "check this GPU's results, on built-in cases or a file's example",
    "tune": "measure this GPU, so that later runs choose its fastest kernels",
    "export": "make a .pte file from a .pt2 file or a transformers model",
    "inspect": "describe a file; needs no GPU",
    "run": "run a file on .npy or .npz inputs",
    "bench": "time whole calls",
    "chat": "talk to a language model",
    "serve": "serve models through OpenAI's API",
    "profile": "show where a call's GPU time goes",
    "shaders": "write out the WGSL of a file, or of every kernel; needs no GPU",
    "web": "write a folder that runs a file in a browser; needs no GPU",
}
_FAILED, _MISUSED, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISUSED, f"error: {one_line(message)}; see '{self.prog} --help'\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command line, and returns its exit code."""
    _open_closed_streams()
    try:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                _run(list(sys.argv[1:] if arguments is None else arguments))
        finally:
            _flush(sys.stdout)
    except SystemExit as stop:  # from argparse
        return int(stop.code or 0)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        return _PIPE_CLOSED
    except (DelegateError, OSError, ModuleNotFoundError, MemoryError) as error:
        note(f"error: {one_line(_explained(error))}")
        return _FAILED
    finally:
        with contextlib.suppress(OSError):
            _flush(sys.stderr)
    return 0


def _open_closed_streams() -> None:
    """After `>&-` or `<&-` the stream is None, and the next file opened would take its number."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115


def _flush(stream: TextIO) -> None:
    try:
        stream.flush()
    except OSError:  # drop what is buffered, or Python reports the failure again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


def _run(arguments: list[str]) -> None:
    if not arguments or arguments[0] not in COMMANDS:
        _answer_without_command(arguments)
    name, *rest = arguments
    command = importlib.import_module(f"{__name__}.{name}")
    parser = _parser(f"delegate {name}", command.__doc__)
    command.add_arguments(parser)
    if getattr(command, "REPORTS", True):
        parser.add_argument("--json", action="store_true", help="print the report as JSON")
    command.run(parser.parse_intermixed_args(rest))


def _answer_without_command(arguments: list[str]) -> NoReturn:
    parser = _parser("delegate", "Export a PyTorch model once, then run it on any GPU.")
    parser.epilog = "Each command has its own --help."
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    if parser.parse_args(arguments).version:
        from delegate.runtime.cache import version

        print("delegate", version())
        parser.exit()
    parser.print_help(sys.stderr)
    parser.exit(_MISUSED)


def _parser(name: str, description: str | None) -> _Parser:
    # An abbreviation that works today would break when a flag is added.
    raw = argparse.RawDescriptionHelpFormatter
    return _Parser(name, description=description, formatter_class=raw, allow_abbrev=False)


def _explained(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__


def _show_warning(message: Warning | str, *place: Any, **more: Any) -> None:
    note(f"warning: {one_line(str(message))}")
