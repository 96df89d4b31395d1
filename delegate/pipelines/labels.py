"""From a classifier's scores to its labels."""

from typing import Any

import numpy as np

from delegate.schema.errors import FormatError, InputError

FUNCTIONS = ("none", "sigmoid", "softmax")  # of the logits: the outputs of the method `classify`


def output_of(function: Any) -> int:
    if not isinstance(function, str) or function.lower() not in FUNCTIONS:
        raise InputError(f"function_to_apply: expected one of {FUNCTIONS}, found {function!r:.40}")
    return FUNCTIONS.index(function.lower())


def label_at(labels: list[Any], index: int) -> Any:
    if not 0 <= index < len(labels):
        raise FormatError(f"the file has {len(labels)} labels, and its model gives class {index}")
    return labels[index]


def best(scores: np.ndarray, labels: list[Any], count: int | None) -> list[dict[str, Any]]:
    order = np.argsort(-scores, kind="stable")[:count].tolist()
    return [{"label": label_at(labels, index), "score": float(scores[index])} for index in order]
