"""`load`, and the model that it returns."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from delegate import loading
from delegate.llm.decoding import Decoder
from delegate.llm.sampling import Sampler, check_count
from delegate.llm.signature import constants, read_signature
from delegate.llm.text import Text
from delegate.program import Program
from delegate.schema.errors import InputError


def load(
    source: loading.Source | Program, tokenizer: Any = None, device: str | int | None = None
) -> LanguageModel:
    """Loads a file of `export_llm`, or one of ExecuTorch's language models.

    `tokenizer` is used in place of the file's: a tokenizer.json, its folder, or a tokenizer object
    of `tokenizers` or `transformers`.
    """
    text = None if tokenizer is None else Text.of(tokenizer)
    return LanguageModel(loading.load(source, device=device), text)


class LanguageModel:
    """Generates from one program. A prompt that starts like the last one reuses its cache."""

    _method = "forward"

    def __init__(self, program: Program, text: Text | None = None) -> None:
        self.program = program
        self.tokens_generated = 0  # over all calls
        self._signature = read_signature(program, self._method)
        self._decoder = Decoder(program, self._signature)
        stored = constants(program, "get_tokenizer") + constants(program, "get_tokenizer_config")
        self._text = text or (Text(*stored) if len(stored) == 2 else None)
        self._stop_ids = constants(program, "get_eos_ids") + constants(program, "get_eos_id")

    @property
    def max_context(self) -> int | None:
        """How many tokens the model can attend to, if the file tells."""
        return self._signature.context

    @property
    def can_chat(self) -> bool:
        """Whether there is a tokenizer with a chat template."""
        return self._text is not None and self._text.template is not None

    def generate(
        self,
        tokens: Iterable[int],
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_ids: Iterable[int] | None = None,
    ) -> Iterator[int]:
        """Yields the tokens that follow a prompt, until a stop token, which is not yielded.

        A temperature of 0 takes the likeliest token. `stop_ids` replaces the file's stop tokens.
        When the context is full, an `InputError` follows the last token.
        """
        prompt, vocabulary = _ids("tokens", tokens), self._signature.logits.shape[-1]
        if not prompt:
            raise InputError("tokens: the prompt needs at least one token")
        for token in prompt:
            if not 0 <= token < vocabulary:
                raise InputError(f"tokens: expected ids from 0 to {vocabulary - 1}, found {token}")
        self._check_room(prompt)
        check_count("max_new_tokens", max_new_tokens)
        sampler = Sampler(temperature, top_k, top_p, seed)
        stops = set(self._stop_ids if stop_ids is None else _ids("stop_ids", stop_ids))
        return self._tokens(prompt, max_new_tokens, sampler, stops)

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Iterator[str]:
        """Yields the text of the assistant's reply. The options are those of `generate`."""
        text = self._need_text()
        prompt = text.encode(text.render(messages), add_special_tokens=False)
        return text.stream(self._generate_to_end(prompt, options))

    def complete(self, prompt: str, **options: Any) -> Iterator[str]:
        """Yields the text that continues a text. The options are those of `generate`."""
        text = self._need_text()
        tokens = text.encode(prompt)
        return text.stream(self._generate_to_end(tokens, options), after=tokens)

    def close(self) -> None:
        """Closes the program, which frees the GPU memory."""
        self.program.close()

    def __enter__(self) -> LanguageModel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _tokens(
        self, tokens: list[int], count: int | None, sampler: Sampler, stops: set[int]
    ) -> Iterator[int]:
        for number in itertools.count(1) if count is None else range(1, int(count) + 1):
            self._check_room(tokens)
            token = self._decoder.next_token(tokens, sampler, number == count)
            if token in stops:
                return
            tokens.append(token)
            self.tokens_generated += 1
            yield token

    def _generate_to_end(self, prompt: list[int], options: dict[str, Any]) -> Iterator[int]:
        """`generate`, also stopping at the tokenizer's end token, which ExecuTorch's files may
        omit."""
        if options.get("stop_ids") is None:
            options["stop_ids"] = self._stop_ids + self._need_text().end_ids
        return self.generate(prompt, **options)

    def _check_room(self, tokens: list[int]) -> None:
        if self.max_context is not None and len(tokens) > self.max_context:
            raise InputError(
                f"the context is full: there are {len(tokens)} tokens, and the model holds "
                f"{self.max_context}; shorten the prompt, or export with a larger max_context"
            )

    def _need_text(self) -> Text:
        if self._text is None:
            raise InputError("the file has no tokenizer: give one, as tokenizer=... or --tokenizer")
        return self._text


class MethodModel(LanguageModel):
    """Generates from another method than `forward`, such as an encoder-decoder model's decoder.

    The state is never reset, so a call at position 0 must start afresh by itself.
    """

    def __init__(self, program: Program, method: str, text: Text | None = None) -> None:
        self._method = method
        super().__init__(program, text)


def _ids(name: str, given: Any) -> list[int]:
    try:
        return [operator.index(token) for token in given]
    except TypeError as error:
        raise InputError(f"{name}: expected a flat sequence of token ids: {error}") from None
