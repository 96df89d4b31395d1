"""One sequence's sampling options, as the inputs of the graphs in `sampling_graphs.py`."""

import math
from array import array
from typing import NamedTuple

import numpy as np

from delegate.llm.grammar import Grammar
from delegate.llm.options import Options
from delegate.ops.ir.sizes import LARGEST_SIZE

FEWEST_RANKED = 128


class Form(NamedTuple):
    """The sampling options that change the graph. The rest are inputs, so few graphs are needed."""

    draws: bool  # whether some row draws from the whole vocabulary, unsorted
    ranked: int  # how many of the likeliest tokens are sorted, for top-k and top-p


class Penalties:
    """For each token whose logit changes: its bias, its repetition penalty, and what is then
    subtracted for its presence and its frequency in the reply."""

    def __init__(self, options: Options, prompt: list[int], vocabulary: int) -> None:
        self._repetition = options.repetition_penalty or 1.0
        self._presence = options.presence_penalty or 0.0
        self._frequency = options.frequency_penalty or 0.0
        self._ids, self._values = array("i"), array("f")
        self._offsets: dict[int, int] = {}
        self._generated: set[int] = set()
        self._counted = len(prompt)
        for token, value in options.biases(vocabulary).items():
            self._values[self._offset(token)] = value
        for token in prompt if self._repetition != 1 else ():
            self._values[self._offset(token) + 1] = self._repetition
        self._counts = bool(self._repetition != 1 or self._presence or self._frequency)

    def __bool__(self) -> bool:
        return self._counts or bool(self._ids)

    def table(self, tokens: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The ids [n] and their values [n, 3], for the token that follows `tokens`."""
        for token in tokens[self._counted :] if self._counts else ():
            offset, is_new = self._offset(token), token not in self._generated
            self._values[offset + 1] = self._repetition
            self._values[offset + 2] += self._frequency + self._presence * is_new
            self._generated.add(token)
        self._counted = len(tokens)
        return np.array(self._ids, np.int32), np.array(self._values, np.float32).reshape(-1, 3)

    def _offset(self, token: int) -> int:
        if token not in self._offsets:
            self._offsets[token] = len(self._values)
            self._ids.append(token)
            self._values.extend((0, 1, 0))
        return self._offsets[token]


class Sampler:
    def __init__(
        self,
        options: Options,
        vocabulary: int,
        penalties: Penalties | None = None,
        grammar: Grammar | None = None,
    ) -> None:
        temperature, top_k, top_p = options.temperature, options.top_k, options.top_p
        self.logprobs, self.penalties, self.grammar = options.logprobs, penalties or None, grammar
        self.is_greedy = temperature == 0 or top_k == 1 or top_p == 0
        # Whether it needs nothing from the host between tokens, and so fits in the model's call.
        self.fuses = self.logprobs is None and self.penalties is None and grammar is None
        kept, ranked = 1, 0
        # The inverse temperature, top-p, the least score that min-p keeps, and the noise's weight.
        self.reals = np.array([[1, 2, -math.inf, 0]], np.float32)
        if not self.is_greedy:
            kept = min(int(top_k or LARGEST_SIZE), LARGEST_SIZE)
            if top_k or top_p not in (None, 1):
                # Ranking at least twice top-k leaves room for tokens that tie with the k-th.
                ranked = min(max(FEWEST_RANKED, 2 << (kept - 1).bit_length()), vocabulary)
            share = 2 if top_p in (None, 1) else top_p  # rounding must not cut what p = 1 keeps
            scale = 1 / min(max(float(temperature), 1e-30), 1e30)
            floor = math.log(options.min_p) if options.min_p else -math.inf
            self.reals[0] = scale, share, floor, 1
        self.form = Form(not (self.is_greedy or ranked), ranked)
        key = int(np.random.default_rng(options.seed).integers(LARGEST_SIZE))
        # Top-k, how many sorted tokens it looks at (none if it draws unsorted), and the seed.
        self.integers = kept, ranked + self.is_greedy, key

    def inputs(self, position: int) -> list[np.ndarray]:
        """The inputs that `with_choice` adds. A draw depends only on the seed and the position."""
        if self.is_greedy:
            return []
        return [self.reals, np.array([[*self.integers, position]], np.int32)]
