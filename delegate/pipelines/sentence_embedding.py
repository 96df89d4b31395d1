"""A vector for each text, as sentence-transformers' `encode` gives."""

from typing import Any, NamedTuple

import numpy as np

from delegate.loading import run
from delegate.pipelines.lists import checked_count, listed
from delegate.pipelines.text import TextPipeline
from delegate.pipelines.tokens import checked_text

_NORMALIZED_ROWS = 4096  # in one call


class Embeddings(NamedTuple):
    vectors: np.ndarray
    tokens: int  # that the model read


class SentenceEmbedding(TextPipeline):
    task, takes = "sentence-embedding", "text"

    @property
    def dimensions(self) -> int:
        return self._count("dimensions")

    def __call__(self, texts: Any, /, **options: Any) -> np.ndarray:
        """[n, d] for a list, and [d] for one text. The options are those of `embed`."""
        if isinstance(texts, str):
            return self.embed([texts], **options).vectors[0]
        return self.embed(texts, **options).vectors

    def embed(
        self,
        texts: Any,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate_dim: int | None = None,
        normalize_embeddings: bool = False,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
    ) -> Embeddings:
        """The options mean what they do in sentence-transformers."""
        items = [checked_text(x, f"text {n}") for n, x in enumerate(listed(texts, "a text"))]
        kept = self.dimensions if truncate_dim is None else truncate_dim
        kept = checked_count("truncate_dim", kept, self._count("untruncated_dimensions"))
        prefix = self._prompt(prompt_name, prompt)
        vectors, tokens = self._rows("embed", items, batch_size, show_progress_bar, prefix)
        vectors = np.ascontiguousarray(vectors[:, :kept])
        for start in range(0, len(vectors), _NORMALIZED_ROWS) if normalize_embeddings else ():
            part = vectors[start : start + _NORMALIZED_ROWS]
            part[:] = run(self.program, [part], "normalize")[0]
        return Embeddings(vectors, tokens)
