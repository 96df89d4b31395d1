"""A call as the command line gives it: a method, and inputs from files or made up."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from delegate.cli import files
from delegate.cli.terminal import Report, tensor_type
from delegate.compiler.frontend import formulas
from delegate.schema.errors import InputError
from delegate.schema.graph import Formula, Method, NumberInfo, Ref, Tree

INPUT_FORMS = """\
An INPUT is a .npy file or a number, in the method's order; NAME=FILE.npy or NAME=NUMBER;
or a .npz file that holds inputs by name. Inputs that were fixed at export are left out."""
MADE_UP_INPUTS = """\
With no INPUT, floats are random and integers are 0, at the sizes of the export's example."""


def add_call_arguments(parser: argparse.ArgumentParser) -> None:
    files.add_file_arguments(parser)
    parser.add_argument("inputs", nargs="*", default=[], metavar="INPUT", help="see below")
    parser.add_argument("--method", default="forward", help="the method (default: forward)")
    files.add_device_argument(parser)
    parser.epilog = INPUT_FORMS


def read_inputs(method: Method, arguments: Sequence[str]) -> list[Any]:
    """The method's flat inputs."""
    names = [item.name for item in method.inputs if isinstance(item.value, Ref)]
    given = [pair for argument in arguments for pair in _values(argument, method)]
    named = [name for name, _ in given if name is not None]
    unnamed = [name for name in names if name not in named]
    if len(given) != len(names) or len(given) - len(named) != len(unnamed):
        found = f"{len(given) - len(named)} by position" + (f" and {named}" if named else "")
        raise InputError(f"{method.name} takes the inputs {names}, but got {found}")
    values = {unnamed.pop(0) if name is None else name: value for name, value in given}
    return [values[i.name] if isinstance(i.value, Ref) else i.value for i in method.inputs]


def given_or_made_up(method: Method, arguments: Sequence[str]) -> list[Any]:
    if arguments:
        return read_inputs(method, arguments)
    random = np.random.default_rng(0)
    examples = {name: symbol.example for name, symbol in method.symbols.items()}

    def size(formula: Formula | None, otherwise: int) -> Any:
        if formula is None or formulas.symbols_in(formula) - examples.keys():
            return otherwise
        return formulas.to_size(formula, examples)

    def made_up(ref: Ref) -> Any:
        info = method.values[ref.id]
        if isinstance(info, NumberInfo):
            return size(info.formula, 1)
        shape = [*map(size, info.sizes or info.shape, info.shape)]
        if info.dtype.is_float or info.dtype.is_complex:
            return np.asarray(random.standard_normal(shape), info.dtype.numpy)
        return np.full(shape, not info.dtype.is_integer, info.dtype.numpy)

    return [made_up(i.value) if isinstance(i.value, Ref) else i.value for i in method.inputs]


def describe_inputs(method: Method, inputs: Sequence[Any]) -> dict[str, str]:
    return {
        item.name: tensor_type(x.dtype, x.shape) if isinstance(x, np.ndarray) else repr(x)
        for item, x in zip(method.inputs, inputs)
    }


def setting(report: Report) -> list[tuple[str, str]]:
    """The table rows that name the device and the inputs of a timing."""
    inputs = ", ".join(f"{name}: {kind}" for name, kind in report["inputs"].items())
    return [("device", report["device"]), ("inputs", inputs or "none")]


def output_names(method: Method) -> list[str]:
    """A result's field or key where each has a plain one; otherwise output_0, output_1, ..."""
    numbered = [f"output_{position}" for position in range(len(method.outputs))]
    paths = list(_paths(method.output_tree, ())) if method.output_tree else []
    named = [
        "_".join(map(str, path)) if path and isinstance(path[0], str) else number
        for path, number in zip([()] * method.mutated_inputs + paths, numbered)
    ]
    # These become the names of an archive's members.
    usable = len(set(named)) == len(numbered) and all(map(str.isidentifier, named))
    return named if usable else numbered


def _paths(tree: Tree, path: tuple[str | int, ...]) -> Iterator[tuple[str | int, ...]]:
    if tree.kind == "leaf":
        yield path
    for key, child in zip(tree.keys or range(len(tree.children)), tree.children):
        yield from _paths(child, (*path, key))


def _values(argument: str, method: Method) -> list[tuple[str | None, Any]]:
    """What one argument gives, each with its name if it has one."""
    name, equals, rest = argument.partition("=")
    is_named = bool(equals) and any(item.name == name for item in method.inputs)
    if equals and not is_named and name.isidentifier():
        names = [item.name for item in method.inputs]
        raise InputError(f"{method.name} has no input {name!r}; it has {names}")
    value = _number_or_file(rest if is_named else argument)
    if not isinstance(value, dict):
        return [(name if is_named else None, value)]
    if is_named:
        raise InputError(f"{argument}: a .npz file names its own arrays, so give it alone")
    # numpy.savez numbers the arrays that it is given by position.
    by_position = list(value) == [f"arr_{position}" for position in range(len(value))]
    return [(None if by_position else key, array) for key, array in value.items()]


def _number_or_file(text: str) -> Any:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            pass
    with open(text, "rb") as file:
        if not file.peek(6).startswith((b"\x93NUMPY", b"PK")):
            raise InputError(f"{text} is not a .npy or .npz file")
        try:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        except Exception as error:  # damage fails in numpy, zipfile, zlib or Python's tokenizer
            raise InputError(f"{text} cannot be read: {error}") from None
