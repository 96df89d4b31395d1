"""Cuts Whisper's tokens into the chunks that transformers' pipeline reports."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

_TIMESTAMPS_PER_WINDOW = 1500


class Vocabulary(NamedTuple):
    spell: Callable[[list[int]], str]
    special: frozenset[int]
    languages: Mapping[int, str]
    first_timestamp: int
    seconds_per_timestamp: float

    def is_text(self, token: int) -> bool:
        return token < self.first_timestamp and token not in self.special


class Chunk(NamedTuple):
    text: str
    timestamp: tuple[float | None, float | None]  # seconds; None where the model gave none
    language: str | None


def chunks(tokens: list[int], vocabulary: Vocabulary, by_time_alone: bool) -> list[Chunk]:
    """A chunk ends at its second timestamp; unless `by_time_alone`, also at a new language."""
    found: list[Chunk] = []
    words: list[int] = []
    start, language, times = None, None, _times(tokens, vocabulary)
    for token in tokens:
        if token in vocabulary.languages:
            if language not in (None, vocabulary.languages[token]) and not by_time_alone:
                found.append(Chunk(vocabulary.spell(words), (start, None), language))
                words, start = [], None
            language = vocabulary.languages[token]
        elif token >= vocabulary.first_timestamp:
            time = next(times)
            if start is None or time == start:
                start = time
            else:
                found.append(Chunk(vocabulary.spell(words), (start, time), language))
                words, start = [], None
        elif token not in vocabulary.special:
            words.append(token)
    if words:
        found.append(Chunk(vocabulary.spell(words), (start, None), language))
    return found


def _times(tokens: list[int], vocabulary: Vocabulary) -> Iterator[float]:
    """Each timestamp in seconds from the recording's start. One that goes back starts a window.

    After a pair of timestamps that window began at the first of them, and else after the last.
    """
    first, step = vocabulary.first_timestamp, vocabulary.seconds_per_timestamp
    offset = last = before_last = 0.0
    for place, token in enumerate(tokens):
        if token < first:
            continue
        time = (token - first) * step
        if time < last:
            if place < 2 or min(tokens[place - 2 : place]) >= first:
                offset, last = offset + before_last, before_last
            else:
                offset += step * _TIMESTAMPS_PER_WINDOW
        before_last, last = last, time
        yield round(time + offset, 2)
