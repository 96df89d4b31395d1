"""A reply's log-probabilities, with the tokens spelled out, in step with its text."""

from typing import NamedTuple

from delegate.llm import Reply
from delegate.llm.options import Options
from delegate.llm.text import Text
from delegate.serve.engine import Update

_LEAST = -9999.0  # OpenAI's value for what is as good as impossible; JSON has no infinity


class Token(NamedTuple):
    spelling: bytes
    logprob: float

    @property
    def text(self) -> str:
        return self.spelling.decode(errors="backslashreplace")


class Entry(NamedTuple):
    chosen: Token
    likeliest: list[Token]


class LogprobReader:
    def __init__(self, text: Text, reply: Reply[str], options: Options) -> None:
        self._text, self._reply, self._options = text, reply, options
        self._count = 0
        self._unmatched = 0  # bytes of text that have been sent, less those of the entries

    def read(self, update: Update) -> list[Entry] | None:
        """Those that go with the update. One that may belong to a stop string is held back."""
        reply, entries = self._reply, []
        if reply.logprobs is None:
            return None
        self._unmatched += len(update.text.encode())
        is_cut = reply._has_met_stop_string if update.finish_reason else self._options.stop_strings
        for position in range(self._count, update.tokens):
            token, logprobs = reply.tokens[position], reply.logprobs[position]
            chosen = self._token(token, logprobs[token])
            size = len(chosen.spelling) if self._text.decode([token, token]) else 0
            if is_cut and size > self._unmatched:
                break
            self._count, self._unmatched = position + 1, self._unmatched - size
            likeliest = list(logprobs.items())[: self._options.logprobs]
            entries.append(Entry(chosen, [self._token(*pair) for pair in likeliest]))
        return entries

    def _token(self, token: int, logprob: float) -> Token:
        return Token(self._text.spelling(token), max(_LEAST, logprob))
