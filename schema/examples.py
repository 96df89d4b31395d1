"""Example calls with PyTorch's results, stored as a constant method that programs do not list.

Its first output is JSON that describes the examples, and the rest are their inputs and outputs.
"""

import json
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from delegate.schema.errors import FormatError
from delegate.schema.graph import Argument, Method, Ref, TensorInfo

EXAMPLES = "delegate.examples"


class Example(NamedTuple):
    """A method's first call. Each value is a `TensorInfo` with data, a number, text or None."""

    method: str
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    # For each output, a share of its largest magnitude; None if rounding alone can decide it.
    tolerances: Sequence[float | None]


def dump_examples(examples: Sequence[Example]) -> Method:
    headings = [[e.method, len(e.inputs), list(e.tolerances)] for e in examples]
    method = Method(EXAMPLES, [], [], [], [json.dumps(headings)])
    for value in (x for example in examples for x in (*example.inputs, *example.outputs)):
        if isinstance(value, TensorInfo):
            method.values.append(value)
            value = Ref(len(method.values) - 1)
        method.outputs.append(value)
    return method


def load_examples(method: Method) -> list[Example]:
    def stored(output: Argument) -> Any:
        value = method.values[output.id] if isinstance(output, Ref) else output
        if isinstance(output, Ref) and getattr(value, "data", None) is None:
            raise ValueError("a value is no constant")
        return value

    try:
        values = iter([stored(output) for output in method.outputs])
        return [
            Example(
                str(name),
                [*islice(values, inputs)],
                [*islice(values, len(limits))],
                [None if limit is None else float(limit) for limit in limits],
            )
            for name, inputs, limits in json.loads(next(values, ""))
        ]
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError(f"the file's examples are damaged: {error}") from None
