"""Labels for an image, as transformers' pipeline gives."""

import itertools
from typing import Any

import numpy as np

from delegate.loading import run
from delegate.pipelines import labels
from delegate.pipelines.images import ImagePipeline
from delegate.pipelines.lists import checked_count, progress_bar


class ImageClassification(ImagePipeline):
    task = "image-classification"

    def __call__(
        self,
        images: Any,
        /,
        *,
        top_k: int | None = None,
        function_to_apply: str | None = None,
        batch_size: int = 16,
        show_progress_bar: bool | None = None,
    ) -> Any:
        """The `top_k` best labels of each image, 5 by default."""
        given, is_single = self._listed(images)
        count = 5 if top_k is None else checked_count("top_k", top_k)
        output = labels.output_of(function_to_apply or self._setting("function", str))
        rows, names = checked_count("batch_size", batch_size), self._setting("labels", list)
        results = []
        with progress_bar(len(given), "image", show_progress_bar) as advance:
            resized = (pixels for pixels, _ in self._resized(given))
            for _, alike in itertools.groupby(resized, np.shape):
                while batch := list(itertools.islice(alike, rows)):
                    (scores,) = run(self.program, [np.stack(batch)], "classify", outputs=[output])
                    results += [labels.best(row, names, count) for row in scores]
                    advance(len(batch))
        return results[0] if is_single else results
