"""Text from tokens as they arrive: in whole characters, and without any part of a stop string."""

from collections import deque
from collections.abc import Callable, Sequence

UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what part of a character decodes to
_CONTEXT = 4  # tokens before a new one that may change how it is spelled

Decode = Callable[[Sequence[int]], str]


class Detokenizer:
    def __init__(self, decode: Decode, after: Sequence[int] = ()) -> None:
        """`after` is what the tokens continue."""
        starts = range(max(len(after) - _CONTEXT, 0), 0, -1)
        whole = (start for start in starts if UNFINISHED not in decode(after[start:])[:1])
        self._decode, self._window = decode, list(after[next(whole, 0) :])
        self._done, self._shown = len(self._window), len(decode(self._window))

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        if len(text) <= self._shown or text.endswith(UNFINISHED):
            return ""
        new, self._window = text[self._shown :], self._window[self._done :]
        self._done, self._shown = len(self._window), len(self._decode(self._window))
        return new

    def flush(self) -> str:
        return self._decode(self._window)[self._shown :]


def split_at(text: str, marks: Sequence[str]) -> tuple[str, str, bool]:
    """Splits before the first mark, or else before an ending that may grow into one. The flag says
    whether a whole mark was found."""
    if found := [place for mark in marks if (place := text.find(mark)) >= 0]:
        return text[: min(found)], text[min(found) :], True
    cut = len(text)
    for mark in marks:
        place = text.find(mark[0], max(len(text) - len(mark), 0), cut)
        while place >= 0 and not mark.startswith(text[place:]):
            place = text.find(mark[0], place + 1, cut)
        cut = cut if place < 0 else place
    return text[:cut], text[cut:], False


class Transcript:
    """A reply's text, up to its first stop string."""

    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str]) -> None:
        self._detokenizer, self.stops = detokenizer, stops
        self._held = ""
        self.decoded = 0  # characters, with those held back
        self.has_stopped = False

    def add(self, token: int) -> list[str]:
        text = self._pass(self._detokenizer.add(token))
        return [text] if text else []

    def flush(self) -> list[str]:
        text = self._pass(self._detokenizer.flush())
        text += "" if self.has_stopped else self._held
        return [text] if text else []

    def _pass(self, text: str) -> str:
        self.decoded += len(text)
        if self.stops:
            text, self._held, self.has_stopped = split_at(self._held + text, self.stops)
        return text


class TokensBeforeStop:
    """A reply's tokens whose text lies wholly before its first stop string."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript, self.stops = transcript, transcript.stops
        self._unspelled: list[int] = []
        self._held: deque[tuple[int, int]] = deque()  # each token, and where its text ends
        self._passed = 0

    @property
    def has_stopped(self) -> bool:
        return self._transcript.has_stopped

    def add(self, token: int) -> list[int]:
        self._unspelled.append(token)
        before = self._transcript.decoded
        pieces = self._transcript.add(token)
        return self._release(pieces) if self._transcript.decoded > before else []

    def flush(self) -> list[int]:
        return self._release(self._transcript.flush())

    def _release(self, pieces: list[str]) -> list[int]:
        self._held.extend((token, self._transcript.decoded) for token in self._unspelled)
        self._unspelled.clear()
        self._passed += sum(map(len, pieces))
        count = sum(end <= self._passed for _, end in self._held)
        return [self._held.popleft()[0] for _ in range(count)]
