"""What `generate`, `chat` and `complete` return."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator
from typing import Any, Literal, TypeVar

from delegate.llm.scheduler import Scheduler, is_far_ahead
from delegate.llm.sequence import Sequence
from delegate.llm.streaming import TokensBeforeStop, Transcript

T = TypeVar("T")


class Reply(Iterator[T]):
    """An iterator over tokens or text. Nothing is generated until it is first read.

    Attributes:
        tokens: The tokens so far. A stop token is not among them; those of a stop string are.
        logprobs: For each of `tokens`, the model's log-probabilities by token id: of the likeliest
            tokens in order, and of the chosen one. None unless the option `logprobs` was given.
        finish_reason: "stop" or "length", once the reply has ended for that reason.
        prompt_tokens: The length of the prompt.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        sequence: Sequence,
        output: Transcript | TokensBeforeStop | None,
        overflow: Exception | None,
    ) -> None:
        """`overflow` is raised after the last token, if the reply ends by its length."""
        self._scheduler, self._sequence = scheduler, sequence
        self._output, self._overflow = output, overflow
        self._ready: deque[Any] = deque()
        self._error: BaseException | None = None
        self._has_ended = False
        self.tokens: list[int] = []
        self.logprobs: list[dict[int, float]] | None = (
            None if sequence.sampler.logprobs is None else []
        )
        self.finish_reason: Literal["stop", "length"] | None = None
        self.prompt_tokens = len(sequence.tokens)

    @property
    def completion_tokens(self) -> int:
        """How many `tokens` there are."""
        return len(self.tokens)

    @property
    def _has_met_stop_string(self) -> bool:
        return self._output is not None and self._output.has_stopped

    @property
    def _needs_reading(self) -> bool:
        """Whether it has ended, may have met a stop string, or would have to sit out a step."""
        sequence, output = self._sequence, self._output
        return sequence.is_over or is_far_ahead(sequence) or bool(output and output.stops)

    def __next__(self) -> T:
        try:
            while not self._ready:
                if self._has_ended:
                    self._raise_error()
                    raise StopIteration
                if not self._take():
                    self._scheduler.step((self._sequence,))
        except BaseException:
            self.close()
            raise
        item: T = self._ready.popleft()
        return item

    def close(self) -> None:
        """Ends the reply, and frees its cache for another. So does dropping it."""
        self._sequence.is_over = self._has_ended = True
        self._error = None
        self._ready.clear()

    def __del__(self) -> None:
        self._sequence.is_over = True

    def _drain(self) -> list[T]:
        """All that the steps so far have given. Once nothing is left, it raises any error."""
        while not self._has_ended and self._take():
            pass
        if not self._ready:
            self._raise_error()
        items = list(self._ready)
        self._ready.clear()
        return items

    def _raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    def _take(self) -> bool:
        """Takes the sequence's next token, and its end if that follows. False if it has neither."""
        sequence, output = self._sequence, self._output
        is_over = sequence.is_over  # read first, as another thread may be adding the last token
        position, count = sequence.read, len(sequence.tokens)
        if position < count:
            token = sequence.tokens[position]
            sequence.read += 1
            self._scheduler.tokens_read += 1
            self.tokens.append(token)
            if self.logprobs is not None:
                self.logprobs.append(sequence.logprobs.pop(position))
            self._ready.extend((token,) if output is None else output.add(token))
        if output is not None and output.has_stopped:
            sequence.is_over = self._has_ended = True
            self.finish_reason = "stop"
        elif is_over and position + 1 >= count:
            self._end()
        return is_over or position < count

    def _end(self) -> None:
        self._has_ended = True
        self.finish_reason, self._error = self._sequence.finish_reason, self._sequence.error
        if self._output is not None:
            self._ready.extend(self._output.flush())
            if self._output.has_stopped:
                self.finish_reason, self._error = "stop", None
        if self.finish_reason == "length":
            self._error = self._overflow


def step(scheduler: Scheduler, replies: Collection[Reply[Any]]) -> None:
    """One step for all the replies, whose results `_drain` then gives."""
    scheduler.step([reply._sequence for reply in replies])
