"""A sequence that is being generated, and the cache that it uses."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from delegate.llm.sampling import Sampler


@dataclass(eq=False, slots=True)
class Slot:
    """One of the model's caches. It keeps its tokens when its owner ends, for the next to reuse."""

    index: int
    tokens: list[int] = field(default_factory=list)
    filled: int = 0  # how many of them are known to be in the cache
    owner: Sequence | None = None


@dataclass(eq=False, slots=True)
class Sequence:
    """The thread that makes a step writes these fields, but for those marked as the reader's.

    They need no lock: a token is appended after its log-probabilities, and `is_over` is set last.
    """

    tokens: list[int]  # the prompt, and then what has been generated
    most_tokens: float
    sampler: Sampler
    stop_ids: set[int]
    read: int  # the reader's: how many of the tokens it has taken
    is_over: bool = False  # also the reader's, to cancel
    streams: bool = True  # whether somebody awaits each token, so that prompts must not delay it
    finish_reason: Literal["stop", "length"] | None = None
    error: BaseException | None = None
    logprobs: dict[int, dict[int, float]] = field(default_factory=dict)  # by position, until read

    slot: Slot | None = None
    fed: int = 0  # how many tokens are in its cache, or queued for it
    is_active: bool = False  # whether it has a slot and takes part in the steps
    seated_at: int = 0  # how many tokens it had when it got the slot

    def add(self, token: int) -> None:
        grammar = self.sampler.grammar
        if token in self.stop_ids and (grammar is None or grammar.is_whole()):
            self.finish_reason, self.is_over = "stop", True
            return
        is_complete = grammar is not None and grammar.accept(token, len(self.tokens))
        self.tokens.append(token)
        if is_complete or len(self.tokens) >= self.most_tokens:
            self.finish_reason, self.is_over = "stop" if is_complete else "length", True
