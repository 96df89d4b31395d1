"""Whisper's way through a recording: a window that moves on by the timestamps."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from delegate.loading import run
from delegate.pipelines.base import Pipeline
from delegate.pipelines.generation import (
    Generation,
    Generator,
    optional_setting,
    tidy_spaces,
    token_setting,
    token_table,
)
from delegate.pipelines.lists import progress_bar
from delegate.pipelines.whisper_chunks import Vocabulary, chunks
from delegate.pipelines.whisper_prompt import Prompter
from delegate.runtime.tensors import GpuTensor
from delegate.schema.errors import FormatError, InputError

SILENCE = -10.0  # the lowest level of a feature, as a power of ten
_FRAMES_PER_TIMESTAMP = 2
_DEFAULT_NEW_TOKENS = 256  # as in transformers' pipeline
_LONGEST_WINDOW = 2**24  # samples
_PAST_EVERY_TOKEN = 2**31


class Whisper:
    def __init__(self, pipe: Pipeline) -> None:
        self._program, self._generator = pipe.program, Generator(pipe)
        names = "frames", "frame_length", "hop_length", "sampling_rate"
        sizes = list(map(pipe._count, names))
        self._frames, self._frame_length, self._hop, self._rate = sizes
        if self._frames * self._hop + self._frame_length > _LONGEST_WINDOW:
            raise FormatError(f"the settings {', '.join(names)} are out of range: {sizes}")
        self._padding_value = pipe._setting("padding_value", float)
        self._returns_timestamps = bool(optional_setting(pipe, "return_timestamps", bool))
        text, tidies = pipe._stored_tokenizer(), pipe._setting("tidies_spaces", bool)
        no_timestamps = optional_setting(pipe, "no_timestamps_token_id", int)
        self._vocabulary = Vocabulary(
            (lambda tokens: tidy_spaces(text.decode(tokens))) if tidies else text.decode,
            frozenset(token_setting(pipe, "special_tokens")),
            {token: name for name, token in token_table(pipe, "language_names").items()},
            first_timestamp=_PAST_EVERY_TOKEN if no_timestamps is None else no_timestamps + 1,
            seconds_per_timestamp=_FRAMES_PER_TIMESTAMP * self._hop / self._rate,
        )
        self._prompter = Prompter(pipe, text, self._vocabulary)

    def transcribe(
        self,
        samples: np.ndarray,
        /,
        language: Any = None,
        task: Any = None,
        prompt: Any = None,
        return_timestamps: Any = False,
        return_language: Any = False,
        show_progress_bar: bool | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        if return_timestamps not in (True, False):
            raise InputError(
                "return_timestamps: expected True or False, as Whisper's timestamps are those of "
                f"segments; found {return_timestamps!r:.60}"
            )
        generation = self._generator.options(options)
        if (lacking := self._frames * self._hop - len(samples)) > 0:
            samples = np.pad(samples, (0, lacking), constant_values=self._padding_value)
        frames = len(samples) // self._hop
        return_timestamps = bool(return_timestamps) or self._returns_timestamps
        timestamps = return_timestamps or frames > self._frames
        first = self._prompter.context(prompt) + self._prompter.header(language, task, timestamps)

        tokens: list[int] = []
        bar = progress_bar(frames, "frame", frames > self._frames and show_progress_bar)
        with self._generator.turn, bar as advance:
            for said, covered in self._windows(samples, first, generation, timestamps):
                tokens += said
                advance(covered)
        found = chunks(tokens, self._vocabulary, return_timestamps)
        result: dict[str, Any] = {"text": "".join(chunk.text for chunk in found)}
        if return_timestamps or return_language:
            keys = ["timestamp"] * return_timestamps + ["text"]
            keys += ["language"] * bool(return_language)
            result["chunks"] = [{key: getattr(chunk, key) for key in keys} for chunk in found]
        return result

    def _windows(
        self, samples: np.ndarray, first: list[int | None], options: Generation, timestamps: bool
    ) -> Iterator[tuple[list[int], int]]:
        """Each window's tokens, and the frames that they cover. The language's token leads."""
        generator, total = self._generator, len(samples) // self._hop
        max_lengths = self._max_lengths(len(first), options)
        max_length = next(max_lengths)
        peak: Any = np.array([SILENCE], np.float32)
        for start in range(self._frames, total, self._frames):  # the first window adds its own
            _, peak = self._log_mel(samples, start, peak)
        start, prompt = 0, list[int]()
        while start < total:
            features, peak = self._log_mel(samples, start, peak)
            generator.encode(features, generator.source_capacity)
            if not prompt:
                prompt = [self._detected_language() if x is None else x for x in first]
                yield [token for token in prompt if token in self._vocabulary.languages], 0
            said = generator.generate(prompt, options, max_length, len(prompt), timestamps)
            said = said[:-1] if said and said[-1] in generator.end_tokens else said
            said, covered = self._whole_segments(said)
            yield said, min(covered, total - start)
            start, max_length = start + covered, next(max_lengths)

    def _max_lengths(self, prompt_length: int, options: Generation) -> Iterator[int]:
        """The most tokens of each window, with its prompt."""
        capacity, max_length = self._generator.capacity, options.max_length
        room = max(capacity - prompt_length, 0)
        if (options.max_new_tokens or 1) > room:
            raise InputError(f"max_new_tokens: the decoder has room for {room} after its prompt")
        while True:
            if options.max_new_tokens is not None:
                yield prompt_length + options.max_new_tokens
            elif max_length is None:
                yield prompt_length + min(_DEFAULT_NEW_TOKENS, room)
            else:  # transformers adds the prompt again for each window
                max_length = min(max_length + min(capacity // 2 - 1, prompt_length), capacity)
                yield max_length

    def _log_mel(self, samples: np.ndarray, start: int, peak: Any) -> list[GpuTensor]:
        """Of the window from the frame `start`. Frames are centred, and the ends are mirrored."""
        length, margin = (
            (self._frames - 1) * self._hop + self._frame_length,
            self._frame_length // 2,
        )
        first = start * self._hop - margin
        piece, before = samples[max(first, 0) : first + length], max(-first, 0)
        piece = np.pad(piece, (before, min(length - before - len(piece), margin)), "reflect")
        if len(piece) < length:
            piece = np.pad(piece, (0, length - len(piece)))
        frames = np.array([len(samples) // self._hop - start])
        return run(self._program, [piece, frames, peak], "log_mel", on_gpu=True)

    def _detected_language(self) -> int:
        prompt = [self._generator.start_token]
        (token,) = self._generator.generate(prompt, Generation(), 2, begin=2, timestamps=False)
        return token

    def _whole_segments(self, tokens: list[int]) -> tuple[list[int], int]:
        """The tokens to keep, and the frames that they cover. A cut segment is heard again."""
        first = self._vocabulary.first_timestamp
        is_time = [token >= first for token in tokens]
        boundaries = [place for place, pair in enumerate(pairwise(is_time)) if all(pair)]
        if not boundaries or is_time[-2:] == [False, True]:
            return tokens, self._frames
        frames = (tokens[boundaries[-1]] - first) * _FRAMES_PER_TIMESTAMP
        return tokens[: boundaries[-1] + 2], frames or self._frames  # the window must move
