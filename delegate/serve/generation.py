"""What chat and plain completions share: their options, and the way their replies are sent."""

from __future__ import annotations

import asyncio
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from delegate.llm import Reply
from delegate.llm.options import Options
from delegate.llm.streaming import Detokenizer
from delegate.serve import limits
from delegate.serve.bodies import Fields, until_disconnect
from delegate.serve.engine import Job, Update
from delegate.serve.errors import ApiError, as_api_error, bad_field, json_response, to_json
from delegate.serve.logprobs import Entry, LogprobReader
from delegate.serve.models import Generator

T = TypeVar("T")

LARGEST_INTEGER = 2**63 - 1
# These fields say who asks, or how to bill, store or speed up a request.
IGNORED = ["user", "safety_identifier", "metadata", "store", "service_tier", "prediction"]
IGNORED += ["prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"]

_watchers: set[asyncio.Task[None]] = set()  # the event loop keeps only weak references


class Generation(ABC):
    """One request. The constructor checks its fields, which is quick; `prepare` may take time."""

    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # the type of the whole response, and that of a chunk
    prompt_field: ClassVar[str]

    def __init__(self, model: Generator, name: str, fields: Fields) -> None:
        self.model, self._name = model, name
        self.n = fields.number("n", int, 1, limits.CHOICES, 1)
        self.prompt_count = 1
        self.options = _options(fields, model.defaults, self.n)
        self.streams = fields.take("stream", bool, default=False)
        stream_options = fields.inner("stream_options")
        self._includes_usage = stream_options.take("include_usage", bool)
        stream_options.finish("include_obfuscation")

    @abstractmethod
    def prepare(self) -> list[Reply[str]]:
        """A reply for each choice."""

    @abstractmethod
    def choice(self, update: Update, logprobs: list[Entry] | None) -> dict[str, Any] | None:
        """The update as a chunk's choice, if it shows anything; or as a whole response's."""

    def openings(self) -> list[dict[str, Any]]:
        """The choices that a stream begins with."""
        return []

    def streamed(self, choice: dict[str, Any]) -> list[dict[str, Any]]:
        """The choice as those of one or more chunks."""
        return [choice]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        context = self.model.llm.max_context
        if context is not None and len(text) > context * limits.CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{len(text):,} characters")
        return self.model.text.encode(text, add_special_tokens)

    def replies(self, prompt: list[int], detokenizers: list[Detokenizer]) -> list[Reply[str]]:
        llm, options = self.model.llm, self.options
        if llm.max_context is None:
            most = limits.TOKENS_WITHOUT_CONTEXT
            count = most if options.max_new_tokens is None else min(options.max_new_tokens, most)
            options = replace(options, max_new_tokens=count)
        elif len(prompt) > llm.max_context:
            raise self._too_long(f"{len(prompt):,} tokens")
        room = (llm.max_context or LARGEST_INTEGER) + 1 - len(prompt)
        self._check_logprobs(min(room, options.max_new_tokens or room))
        seeds = [None if options.seed is None else options.seed + n for n in range(self.n)]
        return [
            llm._reply(prompt, replace(options, seed=seed), detokenizer, overflow_fails=False)
            for seed, detokenizer in zip(seeds, detokenizers)
        ]

    async def respond(self, request: Request) -> Response:
        with self.model.places.held(self.n * self.prompt_count):
            job = Job(await asyncio.to_thread(self.prepare), self.streams)
        self.model.engine.submit(job)
        watcher = asyncio.create_task(self._cancel_at_the_end(request, job))
        _watchers.add(watcher)
        watcher.add_done_callback(_watchers.discard)
        readers = [LogprobReader(self.model.text, reply, self.options) for reply in job.replies]
        head = {
            "id": self.id_prefix + secrets.token_hex(12),
            "object": self.objects[self.streams],
            "created": int(time.time()),
            "model": self._name,
        }
        if self.streams:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            events = self._events(job, readers, head)
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        updates = [update async for gathered in job.updates() for update in gathered]
        return await self._written(self._whole, job, readers, head, updates)

    async def _written(self, write: Callable[..., T], *args: Any) -> T:
        """Spelling out log-probabilities takes too long for the event loop."""
        if self.options.logprobs is None:
            return write(*args)
        return await asyncio.to_thread(write, *args)

    def _whole(
        self, job: Job, readers: list[LogprobReader], head: dict[str, Any], updates: list[Update]
    ) -> Response:
        pieces: list[list[str]] = [[] for _ in job.replies]
        for update in updates:
            pieces[update.choice].append(update.text)
        wholes = [
            Update(index, "".join(pieces[index]), reply.completion_tokens, reply.finish_reason)
            for index, reply in enumerate(job.replies)
        ]
        choices = [self.choice(whole, reader.read(whole)) for whole, reader in zip(wholes, readers)]
        return json_response({**head, "choices": choices, "usage": self._usage(job)})

    async def _events(
        self, job: Job, readers: list[LogprobReader], head: dict[str, Any]
    ) -> AsyncIterator[str]:
        opening = to_json({**head, "usage": None} if self._includes_usage else head)[:-1]

        def chunks(choices: list[dict[str, Any]]) -> str:
            return "".join([f'data: {opening},"choices":[{to_json(x)}]}}\n\n' for x in choices])

        def gained(updates: list[Update]) -> str:
            choices = (self.choice(x, readers[x.choice].read(x)) for x in updates)
            return chunks([part for choice in choices if choice for part in self.streamed(choice)])

        try:
            if openings := self.openings():
                yield chunks(openings)
            async for updates in job.updates():
                if text := await self._written(gained, updates):
                    yield text
        except Exception as error:
            yield f"data: {to_json(as_api_error(error).body)}\n\n"
            return
        ending = "data: [DONE]\n\n"
        if self._includes_usage:
            usage = to_json({**head, "choices": [], "usage": self._usage(job)})
            ending = f"data: {usage}\n\n{ending}"
        yield ending

    async def _cancel_at_the_end(self, request: Request, job: Job) -> None:
        try:
            await until_disconnect(request)
        finally:
            self.model.engine.cancel(job)

    def _usage(self, job: Job) -> dict[str, int]:
        prompt = sum(reply.prompt_tokens for reply in job.replies[:: self.n])
        made = sum(reply.completion_tokens for reply in job.replies)
        return {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}

    def _check_logprobs(self, tokens: int) -> None:
        if self.options.logprobs is not None:
            count = self.n * self.prompt_count * tokens * (self.options.logprobs + 1)
            if count > limits.LOGPROBS_IN_ALL:
                problem = f"there may be {count:,}, past the limit of {limits.LOGPROBS_IN_ALL:,}"
                raise bad_field("logprobs", f"{problem}; lower max_tokens or n")

    def _too_long(self, length: str) -> ApiError:
        problem = f"the prompt has {length}, and the context is {self.model.llm.max_context} tokens"
        return bad_field(self.prompt_field, problem, "context_length_exceeded")


def checked_schema(name: str, schema: Any) -> Any:
    if len(json.dumps(schema)) > limits.SCHEMA_BYTES:
        raise bad_field(name, f"the schema is over {limits.SCHEMA_BYTES:,} bytes")
    return schema


def _options(fields: Fields, defaults: dict[str, Any], choices: int) -> Options:
    given = {
        "temperature": fields.number("temperature", float, 0, 2),
        "top_p": fields.number("top_p", float, 0, 1),
        "top_k": fields.number("top_k", int, -1, LARGEST_INTEGER),
        "min_p": fields.number("min_p", float, 0, 1),
        "seed": fields.number("seed", int, -LARGEST_INTEGER - 1, 2**64 - 1),
        "presence_penalty": fields.number("presence_penalty", float, -2, 2),
        "frequency_penalty": fields.number("frequency_penalty", float, -2, 2),
        "repetition_penalty": fields.take("repetition_penalty", float),
        "logit_bias": fields.take("logit_bias", dict),
        "stop": fields.take("stop", str, list),
        "stop_ids": () if fields.take("ignore_eos", bool) else None,
    }
    given = {name: value for name, value in given.items() if value is not None}
    if "top_k" in given:
        given["top_k"] = max(given["top_k"], 0)  # other servers take -1 for none
    if "seed" in given:
        given["seed"] %= 2**64
    # These would do nothing to a model whose config is greedy.
    if not defaults["temperature"] and (choices > 1 or given.keys() & {"top_p", "top_k", "min_p"}):
        given.setdefault("temperature", 1.0)
    options = Options(**defaults | given)
    stops, biases = options.stop_strings, (options.logit_bias or {}).values()
    if len(stops) > limits.STOPS or any(len(stop) > limits.STOP_CHARACTERS for stop in stops):
        problem = f"expected up to {limits.STOPS} strings of {limits.STOP_CHARACTERS} characters"
        raise fields.error("stop", problem)
    are_in_range = (type(bias) in (int, float) and -100 <= bias <= 100 for bias in biases)
    if len(biases) > limits.BIASES or not all(are_in_range):
        raise fields.error("logit_bias", f"expected up to {limits.BIASES} numbers from -100 to 100")
    return options
