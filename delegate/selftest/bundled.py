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
            results = run(program, list(map(value_of, example.inputs)), example.method)
        except DelegateError as failure:
            yield Outcome(example.method, "the call", 0, 0, str(failure))
            continue
        # Inputs that the call wrote come first.
        first = max(0, len(results) - len(example.outputs))
        for place, (expected, limit) in enumerate(zip(example.outputs, example.tolerances), first):
            found = results[place] if place < len(results) else None
            if limit is not None:
                yield Outcome(
                    example.method, f"output {place}", error(found, value_of(expected)), limit
                )
        if not any(limit is not None for limit in example.tolerances):
            yield Outcome(example.method, "the call, with no output to compare", 0, 0)


def value_of(stored: Any) -> Any:
    if not isinstance(stored, TensorInfo):
        return stored
    assert stored.data is not None
    return np.frombuffer(read(stored.data), stored.dtype.numpy).reshape(stored.shape)


def error(found: Any, expected: Any) -> float:
    if isinstance(expected, np.ndarray | float) and found is not None:
        return array_error(found, expected)
    return 0.0 if np.array_equal(found, expected) else np.inf
