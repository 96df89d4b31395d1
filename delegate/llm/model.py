"""`load`, and the model that it returns."""

from __future__ import annotations

import math
import operator
import warnings
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from delegate import loading
from delegate.llm import sequence
from delegate.llm.decoding import Decoder
from delegate.llm.grammar import Grammar
from delegate.llm.options import Options, token_ids
from delegate.llm.reply import Reply, step
from delegate.llm.sampling import Penalties, Sampler
from delegate.llm.scheduler import Scheduler
from delegate.llm.signature import Signature, constants, read_signature
from delegate.llm.streaming import Detokenizer, TokensBeforeStop, Transcript
from delegate.llm.text import Text
from delegate.program import Program
from delegate.schema.errors import InputError

_OPTIONS = [field.name for field in fields(Options)]


def load(
    source: loading.Source | Program,
    tokenizer: Any = None,
    device: str | int | None = None,
    max_sequences: int = 1,
) -> LanguageModel:
    """Loads a file of `export_llm`, or one of ExecuTorch's language models.

    `tokenizer` is used in place of the file's: a tokenizer.json, its folder, or a tokenizer object
    of `tokenizers` or `transformers`. Up to `max_sequences` replies each keep a cache of their own,
    and share each step.
    """
    text = None if tokenizer is None else Text.of(tokenizer)
    return LanguageModel(loading.load(source, device=device), text, max_sequences)


class LanguageModel:
    """Generates from one program, on any threads. A prompt that starts like an earlier one reuses
    its cache."""

    def __init__(self, program: Program, text: Text | None = None, max_sequences: int = 1) -> None:
        if not (hasattr(max_sequences, "__index__") and max_sequences >= 1):
            raise InputError(f"max_sequences: expected 1 or more, found {max_sequences!r:.80}")
        self.program = program
        self._signature = self._read_signature()
        self._decoder = Decoder(program, self._signature, operator.index(max_sequences))
        self._scheduler = Scheduler(program, self._decoder)
        stored = constants(program, "get_tokenizer") + constants(program, "get_tokenizer_config")
        self._text = text or (Text(*stored) if len(stored) == 2 else None)
        self._stop_ids = constants(program, "get_eos_ids") + constants(program, "get_eos_id")

    @property
    def max_context(self) -> int | None:
        """How many tokens the model can attend to, if the file tells."""
        return self._signature.context

    @property
    def max_sequences(self) -> int:
        """How many replies share a step. It is 1 for a file that cannot batch."""
        return len(self._decoder.slots)

    @property
    def can_chat(self) -> bool:
        """Whether there is a tokenizer with a chat template."""
        return self._text is not None and self._text.template is not None

    @property
    def tokens_generated(self) -> int:
        """Over all replies."""
        return self._scheduler.tokens_read

    @tokens_generated.setter
    def tokens_generated(self, count: int) -> None:
        self._scheduler.tokens_read = count

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The tokens of a text, as `complete` feeds them."""
        return self._need_text().encode(text, add_special_tokens)

    def decode(self, tokens: Iterable[int], skip_special_tokens: bool = True) -> str:
        """The text of some tokens."""
        return self._need_text().decode(self._checked_ids(tokens), skip_special_tokens)

    def generate(
        self,
        tokens: Iterable[int],
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_ids: Iterable[int] | None = None,
        *,
        stop: str | Iterable[str] | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        logit_bias: Mapping[Any, float] | None = None,
        logprobs: int | None = None,
        json_schema: Mapping[str, Any] | None = None,
    ) -> Reply[int]:
        """Yields the tokens that follow a prompt, until a stop token, which is not yielded.

        A temperature of 0 takes the likeliest token. `stop_ids` replaces the file's stop tokens.
        When the context is full, an `InputError` follows the last token.
        """
        given = locals()
        return self._reply(tokens, Options(**{name: given[name] for name in _OPTIONS}))

    def generate_batch(self, prompts: Iterable[Iterable[int]], **options: Any) -> list[list[int]]:
        """The tokens that `generate` gives for each prompt, made `max_sequences` at a time.

        A reply that fills the context ends there, with a warning.
        """
        if not isinstance(prompts, Iterable):
            raise InputError(f"prompts: expected lists of token ids, found {prompts!r:.80}")
        settings = Options(**options)
        if settings.logprobs is not None:
            raise InputError("logprobs: a batch gives only tokens; use `generate` for each prompt")
        waiting = deque(enumerate(map(self._checked_prompt, prompts)))
        results: list[list[int]] = [[] for _ in waiting]
        running: dict[int, Reply[int]] = {}
        cut_short = 0
        try:
            while waiting or running:
                while waiting and len(running) < self.max_sequences:
                    index, prompt = waiting.popleft()
                    running[index] = self._reply(prompt, settings, overflow_fails=False)
                    running[index]._sequence.streams = False
                step(self._scheduler, running.values())
                for index, reply in [x for x in running.items() if x[1]._needs_reading]:
                    results[index] += reply._drain()
                    if reply.finish_reason:
                        is_whole = reply.completion_tokens == settings.max_new_tokens
                        cut_short += reply.finish_reason == "length" and not is_whole
                        del running[index]
        finally:
            for reply in running.values():
                reply.close()
        if cut_short:
            message = f"{cut_short} of the replies ended because the context is full"
            warnings.warn(f"{message}, at {self.max_context} tokens", stacklevel=2)
        return results

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Reply[str]:
        """Yields the text of the assistant's reply. The options are those of `generate`, and any
        other keyword, such as `tools`, is a variable of the chat template."""
        text = self._need_text()
        settings = Options(**{name: options.pop(name) for name in _OPTIONS if name in options})
        prompt = text.encode(text.render(messages, **options), add_special_tokens=False)
        return self._reply(prompt, settings, Detokenizer(text.decode))

    def complete(self, prompt: str, **options: Any) -> Reply[str]:
        """Yields the text that continues a text. The options are those of `generate`."""
        text = self._need_text()
        tokens = text.encode(prompt)
        return self._reply(tokens, Options(**options), Detokenizer(text.decode, tokens))

    def close(self) -> None:
        """Closes the program, which frees the GPU memory."""
        self.program.close()
        self._decoder.chooser.close()

    def __enter__(self) -> LanguageModel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read_signature(self) -> Signature:
        return read_signature(self.program)

    def _reply(
        self,
        tokens: Iterable[int],
        options: Options,
        detokenizer: Detokenizer | None = None,
        overflow_fails: bool = True,
    ) -> Reply[Any]:
        """A reply of text if there is a `detokenizer`, and otherwise of tokens."""
        prompt, count, stops = (
            self._checked_prompt(tokens),
            options.max_new_tokens,
            options.stop_strings,
        )
        stop_ids = self._stop_tokens(options, stops, is_text=detokenizer is not None)
        sampler = self._sampler(prompt, options, stop_ids)
        wanted = math.inf if count is None else len(prompt) + int(count)
        room = math.inf if self.max_context is None else self.max_context + 1
        state = sequence.Sequence(prompt, min(wanted, room), sampler, stop_ids, read=len(prompt))
        if count == 0:
            state.finish_reason, state.is_over = "length", True
        output: Transcript | TokensBeforeStop | None = None
        if detokenizer is not None:
            output = Transcript(detokenizer, stops)
        elif stops:
            output = TokensBeforeStop(
                Transcript(Detokenizer(self._need_text().decode, prompt), stops)
            )
        overflow = self._context_full(room) if overflow_fails and wanted > room else None
        return Reply(self._scheduler, state, output, overflow)

    def _stop_tokens(self, options: Options, stops: list[str], is_text: bool) -> set[int]:
        if options.stop_ids is not None:
            stop_ids = list(options.stop_ids)
        else:  # ExecuTorch's files may omit the tokenizer's end token
            stop_ids = self._stop_ids + (self._need_text().end_ids if is_text else [])
        if stops:  # special tokens never reach the text
            special = self._need_text().special_ids
            stop_ids = stop_ids + [special[stop] for stop in stops if stop in special]
        return set(stop_ids)

    def _sampler(self, prompt: list[int], options: Options, stop_ids: set[int]) -> Sampler:
        size, grammar = self._signature.logits.shape[-1], None
        if options.json_schema is not None:
            grammar = Grammar(options.json_schema, self._need_text().vocabulary, size, stop_ids)
        return Sampler(options, size, Penalties(options, prompt, size), grammar)

    def _checked_ids(self, tokens: Iterable[int]) -> list[int]:
        ids, vocabulary = token_ids("tokens", tokens), self._signature.logits.shape[-1]
        for token in ids:
            if not 0 <= token < vocabulary:
                raise InputError(f"tokens: expected ids from 0 to {vocabulary - 1}, found {token}")
        return ids

    def _checked_prompt(self, tokens: Iterable[int]) -> list[int]:
        prompt = self._checked_ids(tokens)
        if not prompt:
            raise InputError("tokens: the prompt needs at least one token")
        if self.max_context is not None and len(prompt) > self.max_context:
            raise self._context_full(len(prompt))
        return prompt

    def _context_full(self, count: float) -> InputError:
        return InputError(
            f"the context is full: there are {count} tokens, and the model holds "
            f"{self.max_context}; shorten the prompt, or export with a larger max_context"
        )

    def _need_text(self) -> Text:
        if self._text is None:
            raise InputError("the file has no tokenizer: give one, as tokenizer=... or --tokenizer")
        return self._text


class MethodModel(LanguageModel):
    """Generates from another method than `forward`, such as an encoder-decoder model's decoder.

    The state is never reset, so the method must accept any position up to the filled length.
    """

    def __init__(self, program: Program, method: str, context: int | None = None) -> None:
        self._method, self._context = method, context
        super().__init__(program)

    @property
    def extra_inputs(self) -> list[Any]:
        """What every call takes after the position."""
        return self._decoder.extra_inputs

    @extra_inputs.setter
    def extra_inputs(self, inputs: list[Any]) -> None:
        self._decoder.extra_inputs = list(inputs)

    def _read_signature(self) -> Signature:
        found = read_signature(self.program, self._method)
        return replace(found, context=self._context or found.context, rewinds=True)
