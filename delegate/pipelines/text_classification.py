"""Labels for a text, as transformers' pipeline gives."""

import functools
from collections.abc import Mapping
from types import EllipsisType
from typing import Any

from delegate.pipelines import labels
from delegate.pipelines.lists import checked_count, listed
from delegate.pipelines.text import TextPipeline
from delegate.pipelines.tokens import Item, Tokenizer, checked_text
from delegate.schema.errors import InputError


class TextClassification(TextPipeline):
    task, takes = "text-classification", "text"

    def __call__(
        self,
        texts: Any,
        /,
        *,
        top_k: int | EllipsisType | None = ...,
        function_to_apply: str | None = None,
        truncation: bool = False,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
    ) -> Any:
        """The best label of each text; with `top_k`, a list of that many, or of all for None."""
        is_single = isinstance(texts, str | Mapping)
        given = [texts] if is_single else listed(texts, "a text")
        items = [_item(x, n) for n, x in enumerate(given)]
        count = 1 if top_k is ... else None if top_k is None else checked_count("top_k", top_k)
        output = labels.output_of(function_to_apply or self._setting("function", str))
        tokenizer = self._tokenizer if truncation else self._revealing_tokenizer
        scores, _ = self._rows(
            "classify", items, batch_size, show_progress_bar, tokenizer=tokenizer, output=output
        )
        ranked = [labels.best(row, self._setting("labels", list), count) for row in scores]
        results: list[Any] = [each[0] for each in ranked] if top_k is ... else ranked
        # transformers keeps the list around one string's best label.
        return (
            results[0] if is_single and not (isinstance(texts, str) and top_k is ...) else results
        )

    @functools.cached_property
    def _revealing_tokenizer(self) -> Tokenizer:
        """Keeps one token too many, so that a text that does not fit is refused."""
        return self._make_tokenizer(self.max_length + 1)


def _item(given: Any, place: int) -> Item:
    if not isinstance(given, Mapping):
        return checked_text(given, f"text {place}")
    if not {"text"} <= given.keys() <= {"text", "text_pair"}:
        raise InputError(
            f'text {place}: expected the keys "text" and "text_pair", found {[*given]}'
        )
    text, second = checked_text(given["text"], f"text {place}"), given.get("text_pair")
    return (text, checked_text(second, f"text_pair {place}")) if second else text
