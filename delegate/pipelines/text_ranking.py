"""A score for each pair of a query and a text, as sentence-transformers' `CrossEncoder` gives."""

from typing import Any

import numpy as np

from delegate.pipelines.lists import listed
from delegate.pipelines.text import TextPipeline
from delegate.pipelines.tokens import checked_text
from delegate.schema.errors import InputError


class TextRanking(TextPipeline):
    task, takes = "text-ranking", "pairs"

    def __call__(
        self,
        pairs: Any,
        /,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
    ) -> Any:
        """[n] for a list, and a number for one pair. A model with several labels adds a dim."""
        given = listed(pairs, "a pair (query, text)")
        is_single = isinstance(given[0], str)
        items = [_pair(x, n) for n, x in enumerate([given] if is_single else given)]
        prefix = self._prompt(prompt_name, prompt)
        scores, _ = self._rows("score", items, batch_size, show_progress_bar, prefix)
        return scores[0] if is_single else scores


def _pair(pair: Any, place: int) -> tuple[str, str]:
    texts = pair.tolist() if isinstance(pair, np.ndarray) else pair
    if not isinstance(texts, list | tuple) or len(texts) != 2:
        raise InputError(f"pair {place}: expected (query, text), found {pair!r:.80}")
    return checked_text(texts[0], f"query {place}"), checked_text(texts[1], f"text {place}")
