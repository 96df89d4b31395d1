"""Runs the example calls that `export(..., bundle=True)` stored in a file."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from delegate.loading import run
from delegate.program import Program
from delegate.schema.content import read
from delegate.schema.errors import DelegateError, InputError
from delegate.schema.examples import load_examples
from delegate.schema.graph import TensorInfo
from delegate.selftest.cases import Outcome
from delegate.selftest.distance import array_error


def outcomes(program: Program) -> Iterator[Outcome]:
    if program._examples is None:
        raise InputError(
            "the file has no example: export it with bundle=True, or leave the file out to run "
            "the built-in checks"
        )
    for example in load_examples(program._examples):
        program.reset()
        try:
            results = run(program, list(map(_value, example.inputs)), example.method)
        except DelegateError as error:
            yield Outcome(example.method, "the call", 0, example.tolerance, str(error))
            continue
        # Inputs that the call wrote come first.
        first = max(0, len(results) - len(example.outputs))
        for place, expected in enumerate(example.outputs, first):
            error_found = _error(results[place] if place < len(results) else None, _value(expected))
            yield Outcome(example.method, f"output {place}", error_found, example.tolerance)


def _value(stored: Any) -> Any:
    if not isinstance(stored, TensorInfo):
        return stored
    assert stored.data is not None
    return np.frombuffer(read(stored.data), stored.dtype.numpy).reshape(stored.shape)


def _error(found: Any, expected: Any) -> float:
    if isinstance(expected, np.ndarray | float) and found is not None:
        return array_error(found, expected)
    return 0.0 if np.array_equal(found, expected) else np.inf
