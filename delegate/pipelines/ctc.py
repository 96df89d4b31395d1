"""Transcribes with a CTC model, such as wav2vec2, which gives a token for each frame."""

import itertools
import math
import warnings
from collections.abc import Iterator
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from delegate.loading import run
from delegate.pipelines.base import Pipeline
from delegate.pipelines.generation import tidy_spaces
from delegate.schema.errors import FormatError, InputError, UnsupportedError

_CHUNK_SECONDS = 30
_OVERLAP = 6  # a chunk's length over that of each margin, whose frames are dropped
_GREEDY = {"num_beams": 1, "temperature": 0, "do_sample": False}


class _Span(NamedTuple):
    text: str
    start: int  # frames
    end: int


class Ctc:
    def __init__(self, pipe: Pipeline) -> None:
        self._program = pipe.program
        sizes = map(pipe._count, ("sampling_rate", "hop_length", "shortest", "longest"))
        self._rate, self._hop, self._shortest, self._longest = sizes
        self._spellings = pipe._setting("spellings", list)
        if not all(isinstance(text, str) for text in self._spellings):
            raise FormatError("the setting spellings: expected strings")
        self._delimiter = pipe._setting("word_delimiter", str)
        self._lowers_case = pipe._setting("lowers_case", bool)
        self._tidies_spaces = pipe._setting("tidies_spaces", bool)

    def transcribe(
        self,
        samples: np.ndarray,
        /,
        return_timestamps: Any = False,
        return_language: Any = False,
        chunk_length_s: Any = None,
        **options: Any,
    ) -> dict[str, Any]:
        for name, value in options.items():
            if name not in ("seed", "show_progress_bar") and (
                name not in _GREEDY or value != _GREEDY[name]
            ):
                raise InputError(f"{name}: a CTC model takes no such option, nor does it sample")
        if return_timestamps not in (False, True, "word", "char"):
            raise InputError(
                f'return_timestamps: expected "word" or "char", found {return_timestamps!r:.60}'
            )
        if len(samples) < self._shortest:
            raise InputError(
                f"the recording has {len(samples)} samples, and the model needs {self._shortest}"
            )
        if chunk_length_s is None and len(samples) > self._longest:
            chunk_length_s = min(_CHUNK_SECONDS, self._longest // self._rate)
            warnings.warn(
                f"the model hears {self._longest / self._rate:.0f} s at once, so this recording is "
                f"transcribed with chunk_length_s={chunk_length_s}",
                stacklevel=4,
            )
        whole = chunk_length_s is None
        tokens = self._tokens(samples) if whole else self._chunked(samples, chunk_length_s)
        spans = list(self._characters(tokens))
        text = "".join(span.text for span in spans).strip()
        text = text.lower() if self._lowers_case else text
        result: dict[str, Any] = {"text": tidy_spaces(text) if self._tidies_spaces else text}
        if return_timestamps:
            result["chunks"] = [
                {
                    "text": text,
                    "timestamp": (start * self._hop / self._rate, end * self._hop / self._rate),
                }
                | ({"language": None} if return_language else {})
                for text, start, end in (
                    spans if return_timestamps == "char" else self._words(spans)
                )
            ]
        return result

    def _tokens(self, samples: np.ndarray) -> list[int]:
        (tokens,) = run(self._program, [samples[None]], "transcribe", outputs=[0])
        if (tokens < 0).any():
            raise UnsupportedError("the model's logits are not finite on this recording")
        if (tokens >= len(self._spellings)).any():
            raise FormatError("the model has more tokens than the file's settings spell")
        return list(tokens.tolist())

    def _chunked(self, samples: np.ndarray, seconds: Any) -> list[int]:
        """In overlapping chunks, cut where transformers' pipeline cuts them."""
        least = math.ceil(_OVERLAP * max(self._shortest, self._hop) / self._rate * 100) / 100
        most = self._longest // self._rate
        if not (isinstance(seconds, Real) and least <= float(seconds) <= most):
            raise InputError(f"chunk_length_s: expected {least} to {most}, found {seconds!r:.60}")
        length, margin = (
            round(x * self._rate / self._hop) * self._hop
            for x in (float(seconds), float(seconds) / _OVERLAP)
        )
        tokens: list[int] = []
        for start in range(0, len(samples), length - 2 * margin):
            chunk, is_last = samples[start : start + length], start + length >= len(samples)
            frames = round(len(chunk) * (1 / self._hop))
            dropped = round(margin / len(chunk) * frames)
            tokens += self._tokens(chunk)[dropped * (start > 0) : frames - dropped * (not is_last)]
            if is_last:
                break
        return tokens

    def _characters(self, tokens: list[int]) -> Iterator[_Span]:
        """A run of one token is one character, and the blank is spelled as nothing."""
        end = 0
        for text, repeats in itertools.groupby(self._spellings[token] for token in tokens):
            start, end = end, end + len(list(repeats))
            if text:
                yield _Span(text, start, end)

    def _words(self, characters: list[_Span]) -> Iterator[_Span]:
        for is_gap, group in itertools.groupby(characters, lambda x: x.text == self._delimiter):
            if not is_gap:
                word = list(group)
                yield _Span("".join(x.text for x in word), word[0].start, word[-1].end)
