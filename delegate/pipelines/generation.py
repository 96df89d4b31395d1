"""Generation by an encoder-decoder model: its options, and the loop over its decoder."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from delegate.llm.model import MethodModel
from delegate.loading import run
from delegate.pipelines.base import Pipeline, T
from delegate.program import Program
from delegate.schema.errors import FormatError, InputError

LONGEST_NGRAM = 16
_LARGEST = 2**31 - 1
_REALS = ("repetition_penalty", "temperature", "top_p")
_LIMITS = {"no_repeat_ngram_size": LONGEST_NGRAM, "top_p": 1, "seed": 2**64 - 1}
_TURNS: weakref.WeakKeyDictionary[Program, threading.Lock] = weakref.WeakKeyDictionary()


class Rules(NamedTuple):
    """The input `rules` of `decode`. Lengths count the decoder's tokens, its prompt included."""

    begin: Any = 1  # the length at which the answer begins; before it, only a language may follow
    min_length: Any = 0
    max_length: Any = 0
    forced_bos_token_id: Any = -1
    no_repeat_ngram_size: Any = 0
    timestamps: Any = 0


class Generation(NamedTuple):
    """The options of transformers' `generate` that a call may set, with their defaults there."""

    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    forced_bos_token_id: int | None = None
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    seed: int | None = None

    def updated(self, options: Mapping[str, Any]) -> Generation:
        given = {name: value for name, value in options.items() if value is not None}
        if given.pop("num_beams", 1) != 1:
            raise InputError("num_beams: there is no beam search, so it must be 1")
        for name, value in given.items():
            _check(name, value)
        return self._replace(**given)


def _check(name: str, value: Any) -> None:
    if name not in Generation._fields:
        raise InputError(f"there is no option {name!r}; there are {', '.join(Generation._fields)}")
    most = _LIMITS.get(name, _LARGEST)
    is_number = isinstance(value, Real if name in _REALS else Integral)
    is_valid = is_number and 0 <= value <= most
    expected = f"{'a number' if name in _REALS else 'an integer'} from 0 to {most}"
    if name == "do_sample":
        is_valid, expected = value in (True, False), "True or False"
    elif name == "repetition_penalty":
        is_valid, expected = is_number and 1e-6 <= value <= 1e6, "a number from 1e-6 to 1e6"
    if not is_valid:
        raise InputError(f"{name}: expected {expected}, found {value!r:.60}")


class Generator:
    """Runs `encode`, and then `decode` token by token. Hold `turn` from the one to the other."""

    def __init__(self, pipe: Pipeline) -> None:
        self._program = pipe.program
        self.turn = _TURNS.setdefault(pipe.program, threading.Lock())
        self.capacity = pipe._count("capacity")
        self.source_capacity = pipe._count("source_capacity")
        self.start_token = pipe._setting("start_token", int)
        self.end_tokens = token_setting(pipe, "end_tokens")
        self._lacking_when_sampling = pipe._setting("lacking_when_sampling", str)
        try:
            self._defaults = Generation().updated(pipe._setting("generation", dict))
        except InputError as error:
            raise FormatError(f"the file's generation settings: {error}") from None
        self._loop = MethodModel(pipe.program, "decode", self.capacity)
        self._source_length = self.source_capacity

    def options(self, given: Mapping[str, Any]) -> Generation:
        """The model's own, updated. A temperature above 0 implies `do_sample`."""
        options = self._defaults.updated(given)
        if given.get("do_sample") is None:
            options = options._replace(do_sample=bool(given.get("temperature")))
        if options.do_sample and self._lacking_when_sampling:
            raise InputError(
                f"do_sample: the model samples with {self._lacking_when_sampling}, which we lack"
            )
        if (options.forced_bos_token_id or 0) >= self._loop._signature.logits.shape[-1]:
            raise InputError(
                f"forced_bos_token_id: there is no token {options.forced_bos_token_id}"
            )
        return options

    def encode(self, source: Any, length: int) -> None:
        """`length` is how many rows the encoder makes of it."""
        # It waits, or the loop would take its failure for its own, and retry on a spoiled cache.
        run(self._program, [source], "encode", outputs=[])
        self._source_length = length

    def generate(
        self, prompt: list[int], options: Generation, max_length: int, begin: int, timestamps: bool
    ) -> list[int]:
        """The tokens after the prompt, up to and with an end token. See `Rules` for `begin`."""
        fewest, forced = options.min_new_tokens, options.forced_bos_token_id
        rules = Rules(
            begin,
            min(options.min_length if fewest is None else len(prompt) + fewest, _LARGEST),
            min(max_length, _LARGEST),
            -1 if forced is None else forced,
            options.no_repeat_ngram_size,
            timestamps,
        )
        self._loop.extra_inputs = [
            np.array([self._source_length], np.int64),
            np.array(rules, np.int32),
            np.array([options.repetition_penalty], np.float32),
        ]
        sampling: dict[str, Any] = {}
        if options.do_sample:
            sampling = {n: getattr(options, n) for n in ("temperature", "top_k", "top_p", "seed")}
        count = max(0, min(max_length, self.capacity + 1) - len(prompt))
        tokens = []
        for token in self._loop.generate(prompt, count, stop_ids=[], **sampling):
            tokens.append(token)
            if token in self.end_tokens:
                return tokens
        if max_length > self.capacity + 1:
            raise InputError(
                f"the answer has not ended after {count} tokens, which is all that the decoder "
                f"holds; pass max_new_tokens={count} to get those"
            )
        return tokens


def token_setting(pipe: Pipeline, name: str) -> list[int]:
    tokens = pipe._setting(name, list)
    if not all(type(token) is int for token in tokens):
        raise FormatError(f"the setting {name}: expected token ids, found {tokens!r:.60}")
    return tokens


def token_table(pipe: Pipeline, name: str) -> dict[str, int]:
    table = pipe._setting(name, dict)
    if not all(type(token) is int for token in table.values()):
        raise FormatError(f"the setting {name}: expected token ids, found {table!r:.60}")
    return table


def optional_setting(pipe: Pipeline, name: str, kind: type[T]) -> T | None:
    return None if pipe._settings.get(name) is None else pipe._setting(name, kind)


def tidy_spaces(text: str) -> str:
    """As transformers' `clean_up_tokenization_spaces`."""
    for untidy in (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"):
        text = text.replace(untidy, untidy.strip())
    return text
