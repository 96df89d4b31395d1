"""`text2text-generation`: from a text to the text that an encoder-decoder model answers with."""

import functools
from typing import Any

import numpy as np

from delegate.pipelines.base import Pipeline
from delegate.pipelines.generation import Generation, Generator, optional_setting, tidy_spaces
from delegate.pipelines.lists import listed, progress_bar
from delegate.pipelines.tokens import Tokenizer, checked_text
from delegate.program import Program
from delegate.schema.errors import InputError

_DEFAULT_NEW_TOKENS = 20  # as in transformers


class Text2Text(Pipeline):
    task = "text2text-generation"
    takes = "text"

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._generator, self._text = Generator(self), self._stored_tokenizer()
        self._source_language = optional_setting(self, "source_language", int)

    def __call__(
        self,
        texts: Any,
        /,
        *,
        truncation: bool = False,
        src_lang: str | None = None,
        tgt_lang: str | None = None,
        show_progress_bar: bool | None = None,
        **options: Any,
    ) -> Any:
        """A string for a string, and a list for a list. `options` are those of `Generation`."""
        if tgt_lang is not None:
            options["forced_bos_token_id"] = self._language("tgt_lang", tgt_lang)
        language = None if src_lang is None else self._language("src_lang", src_lang)
        generation = self._generator.options(options)
        if isinstance(texts, str):
            return self._answer(self._source(texts, "the text", truncation, language), generation)
        items = enumerate(listed(texts, "a text"))
        sources = [self._source(text, f"text {n}", truncation, language) for n, text in items]
        answers = []
        with progress_bar(len(sources), "text", show_progress_bar) as advance:
            for source in sources:
                answers.append(self._answer(source, generation))
                advance(1)
        return answers

    def _source(self, text: Any, label: str, truncation: bool, language: int | None) -> list[int]:
        text, most = checked_text(text, label), self._generator.source_capacity
        tokens = self._truncating([text])[0].ids if truncation else self._text.encode(text)
        if not (text.strip() and tokens):
            raise InputError(f"{label} is empty")
        if len(tokens) > most:
            raise InputError(
                f"{label} has {len(tokens)} tokens, and the model takes {most}; pass "
                "truncation=True to cut it"
            )
        if known := optional_setting(self, "known_tokens", int):
            tokens = [x if x < known else self._setting("unknown_token", int) for x in tokens]
        if language is not None:
            tokens[0 if tokens[0] == self._source_language else -1] = language
        return tokens

    @functools.cached_property
    def _truncating(self) -> Tokenizer:
        cut: Any = "left" if self._setting("cut", str) == "left" else "right"
        return Tokenizer(self._text, self._count("truncated_length"), cut)

    def _language(self, option: str, code: Any) -> int:
        """Its token, which is spelled as "fra_Latn" in NLLB, and as "__fr__" in M2M100."""
        if self._source_language is None:
            raise InputError(f"{option}: this model is not told languages by a token of their own")
        for spelling in (f"__{code}__", checked_text(code, option)):
            tokens = self._text.encode(spelling, add_special_tokens=False)
            if len(tokens) == 1 and "_" in spelling:
                return tokens[0]
        raise InputError(f"{option}: the tokenizer has no language {code!r:.60}")

    def _answer(self, source: list[int], options: Generation) -> str:
        generator = self._generator
        if options.max_new_tokens is not None:
            max_length = 1 + options.max_new_tokens
        elif options.max_length is not None:
            max_length = options.max_length
        else:
            max_length = min(1 + _DEFAULT_NEW_TOKENS, generator.capacity)
        prompt, begin = [generator.start_token], 1 + (options.forced_bos_token_id is not None)
        with generator.turn:
            generator.encode(np.array([source]), len(source))
            tokens = generator.generate(prompt, options, max_length, begin, timestamps=False)
        text = self._text.decode(prompt + tokens)
        return tidy_spaces(text) if self._setting("tidies_spaces", bool) else text
