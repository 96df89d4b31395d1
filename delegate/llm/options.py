"""The options of a reply, and their checks. docs/llm.md says what each does."""

import math
import operator
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from delegate.schema.errors import InputError

_NUMBERS = (int, float, np.integer, np.floating)
_LARGEST_BIAS = 1e30  # leaves float32 room for the penalties


@dataclass
class Options:
    max_new_tokens: int | None = None
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop_ids: Iterable[int] | None = None
    stop: str | Iterable[str] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[Any, float] | None = None
    logprobs: int | None = None
    json_schema: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "top_k", "seed", "logprobs"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | np.integer) and value >= 0):
                raise _unexpected(name, "None or an integer of 0 or more", value)
        if not _is_between(self.temperature, 0, sys.float_info.max):
            raise _unexpected("temperature", "a number of 0 or more", self.temperature)
        for name, low, high in (
            ("top_p", 0, 1),
            ("min_p", 0, 1),
            ("repetition_penalty", 1e-6, 1e6),
            ("presence_penalty", -1e6, 1e6),
            ("frequency_penalty", -1e6, 1e6),
        ):
            if (value := getattr(self, name)) is not None and not _is_between(value, low, high):
                raise _unexpected(name, f"None or a number from {low:g} to {high:g}", value)
        if self.stop_ids is not None:
            self.stop_ids = token_ids("stop_ids", self.stop_ids)
        is_many = isinstance(self.stop, Iterable) and not isinstance(self.stop, str)
        given: Any = self.stop if is_many else [] if self.stop is None else [self.stop]
        self.stop = self.stop_strings = list(given)
        if not all(isinstance(stop, str) and stop for stop in self.stop_strings):
            raise _unexpected("stop", "strings that are not empty", self.stop)

    def biases(self, vocabulary: int) -> dict[int, float]:
        if not isinstance(self.logit_bias, Mapping | None):
            raise _unexpected("logit_bias", "a dict by token id", self.logit_bias)
        biases = {}
        for key, value in (self.logit_bias or {}).items():
            try:
                token = int(key) if isinstance(key, str) else operator.index(key)  # str in JSON
            except (TypeError, ValueError):
                token = -1
            if not 0 <= token < vocabulary:
                raise _unexpected("logit_bias", f"ids from 0 to {vocabulary - 1}", key)
            if not _is_between(value, -math.inf, _LARGEST_BIAS):
                raise _unexpected("logit_bias", f"numbers up to {_LARGEST_BIAS:g}", value)
            biases[token] = max(value, -_LARGEST_BIAS)
        return biases


def token_ids(name: str, given: Any) -> list[int]:
    try:
        return [operator.index(token) for token in given]
    except TypeError as error:
        raise InputError(f"{name}: expected a flat sequence of token ids: {error}") from None


def _is_between(value: Any, low: float, high: float) -> bool:
    plain = value.item() if isinstance(value, np.generic) else value
    return isinstance(value, _NUMBERS) and bool(low <= plain <= high)


def _unexpected(name: str, expected: str, found: Any) -> InputError:
    return InputError(f"{name}: expected {expected}, found {found!r:.80}")
