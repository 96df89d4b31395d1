"""Generates for all of one model's requests, on a thread that never waits for a client."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

from delegate.llm import LanguageModel, Reply
from delegate.llm.reply import step
from delegate.serve import limits
from delegate.serve.errors import ApiError, as_api_error, client_left, server_error

# A stream is written to at most this often, besides its first text and its end. A write costs many
# times what a token does, and takes the interpreter from the thread that feeds the GPU.
_WRITE_SECONDS = 0.04


class Update(NamedTuple):
    """What one of a request's choices has gained."""

    choice: int
    text: str
    tokens: int  # how many it has now
    finish_reason: str | None


class Job:
    """One request's replies. The engine's thread reads them, and passes on updates."""

    def __init__(self, replies: list[Reply[str]], streams: bool) -> None:
        self.replies, self.streams = replies, streams
        self.is_cancelled = False
        self.queue: asyncio.Queue[list[Update] | ApiError] = asyncio.Queue()
        # Only the engine's thread uses these:
        self._unsent: dict[int, Update] = {}  # by choice
        self.awaits_first_text = streams

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def gather(self, update: Update) -> None:
        """Joins it to what the choice has not yet sent, since each chunk has a cost."""
        if earlier := self._unsent.get(update.choice):
            update = Update(update.choice, earlier.text + update.text, *update[2:])
        self._unsent[update.choice] = update

    def take_unsent(self) -> list[Update]:
        unsent, self._unsent, self.awaits_first_text = self._unsent, {}, False
        return list(unsent.values())

    async def updates(self) -> AsyncIterator[list[Update]]:
        unfinished = len(self.replies)
        while unfinished:
            updates = await self.queue.get()
            if isinstance(updates, ApiError):
                raise updates
            unfinished -= sum(update.finish_reason is not None for update in updates)
            yield updates


_News = list[tuple[Job, list[Update] | ApiError]]


class Places:
    """Counts the work that a model has accepted and not finished. Only the event loop uses it."""

    def __init__(self) -> None:
        self.taken = 0

    def take(self, count: int) -> None:
        if self.taken + count > limits.QUEUE:
            message = f"the queue of {limits.QUEUE} is full; try again shortly"
            raise ApiError(429, message, code="rate_limit_exceeded")
        self.taken += count

    @contextlib.contextmanager
    def held(self, count: int) -> Iterator[None]:
        self.take(count)
        try:
            yield
        finally:
            self.taken -= count


class Engine:
    def __init__(self, llm: LanguageModel, places: Places) -> None:
        self._llm, self._places = llm, places
        self._waiting: dict[tuple[Job, int], None] = {}  # in order of arrival
        self._running: list[tuple[Job, int]] = []
        self._changed = threading.Condition()
        self._is_closed = False
        self._next_write = 0.0
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._work, name="delegate engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._places.take(len(job.replies))
        self._loop = asyncio.get_running_loop()
        with self._changed:
            self._waiting.update(((job, index), None) for index in range(len(job.replies)))
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        """Its replies that are running leave after this step."""
        job.is_cancelled = True
        with self._changed:
            for index in range(len(job.replies)):
                if (job, index) in self._waiting:
                    del self._waiting[job, index]
                    self._places.taken -= 1
        job.queue.put_nowait(client_left())

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while self._admit():
            count = len(self._running)
            try:
                step(self._llm._scheduler, [job.replies[index] for job, index in self._running])
                news = self._read_replies()
            except BaseException as error:  # a panic in a Rust library is no Exception
                failure = server_error(error)
                news = [item for job, _ in self._running for item in _failed(job, failure)]
                self._running = []
            ended = count - len(self._running)
            if self._loop and (news or ended):
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(self._pass_on, news, ended)

    def _admit(self) -> bool:
        """Takes no more than have a cache, so a file that cannot batch serves whole replies."""
        with self._changed:
            self._changed.wait_for(lambda: self._running or self._waiting or self._is_closed)
            while self._waiting and len(self._running) < self._llm.max_sequences:
                self._running.append(next(iter(self._waiting)))
                del self._waiting[self._running[-1]]
            return not self._is_closed

    def _read_replies(self) -> _News:
        """Takes what the step gave, drops the replies that have ended, and returns what is due."""
        if is_due := (now := time.monotonic()) >= self._next_write:
            self._next_write = now + _WRITE_SECONDS
        news: _News = []
        going_on = []
        for job, index in self._running:
            reply = job.replies[index]
            # Many tokens at a time take a third as long to spell.
            if not (is_due or job.awaits_first_text or job.is_cancelled or reply._needs_reading):
                going_on.append((job, index))
                continue
            try:
                text = "".join(reply._drain())
            except Exception as error:
                is_request_at_fault = str(error).startswith("json_schema: ")
                news += _failed(job, (as_api_error if is_request_at_fault else server_error)(error))
                continue
            reason = reply.finish_reason
            if text or reason:
                job.gather(Update(index, text, len(reply.tokens), reason))
            if job.has_unsent and (reason or job.awaits_first_text or (is_due and job.streams)):
                news.append((job, job.take_unsent()))
            if job.is_cancelled or reason:
                reply.close()
            else:
                going_on.append((job, index))
        self._running = going_on
        return news

    def _pass_on(self, news: _News, ended: int) -> None:
        self._places.taken -= ended
        for job, item in news:
            job.queue.put_nowait(item)


def _failed(job: Job, error: ApiError) -> _News:
    """Ends all of a job's replies. Its client gets the text so far, and then the error."""
    job.is_cancelled = True
    for reply in job.replies:
        reply.close()
    return [(job, job.take_unsent()), (job, error)]
