"""Draws a token by transformers' rules: temperature, then top-k, then top-p."""

import math
from typing import Any

import numpy as np

from delegate.schema.errors import InputError

_NUMBERS = (int, float, np.integer, np.floating)


def check_count(name: str, value: Any) -> None:
    if value is not None and not (isinstance(value, int | np.integer) and value >= 0):
        raise InputError(f"{name}: expected None or an integer of 0 or more, found {value!r}")


class Sampler:
    def __init__(
        self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None
    ) -> None:
        if not (isinstance(temperature, _NUMBERS) and 0 <= temperature < math.inf):
            raise InputError(f"temperature: expected a number of 0 or more, found {temperature!r}")
        if top_p is not None and not (isinstance(top_p, _NUMBERS) and 0 <= top_p <= 1):
            raise InputError(f"top_p: expected None or a number from 0 to 1, found {top_p!r}")
        check_count("top_k", top_k)
        check_count("seed", seed)
        self.is_greedy = temperature == 0 or top_k == 1 or top_p == 0
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed)

    def draw(self, logits: np.ndarray) -> int:
        tokens, weights = self.candidates(logits)
        sums = np.cumsum(weights, dtype=np.float64)
        return int(tokens[np.searchsorted(sums, self._random.random() * sums[-1], side="right")])

    def candidates(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that may be drawn, and their odds."""
        if self._top_k and self._top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
            logits = logits[tokens]
        else:
            tokens = np.arange(len(logits))
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits.max()) / np.float32(max(self._temperature, 1e-30)))
        if self._top_p is None or self._top_p == 1:
            return tokens, weights
        total = weights.sum(dtype=np.float64)
        # Lighter tokens cannot together fill the tail that is cut, so they need no sorting.
        heavy = np.flatnonzero(weights >= np.float32((1 - self._top_p) * total / len(weights) / 2))
        order = heavy[np.argsort(-weights[heavy])]
        count = np.searchsorted(np.cumsum(weights[order], dtype=np.float64), self._top_p * total)
        return tokens[order[: count + 1]], weights[order[: count + 1]]
