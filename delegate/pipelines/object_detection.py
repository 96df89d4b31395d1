"""Labelled boxes for an image, as transformers' pipeline gives."""

import math
from numbers import Real
from typing import Any

import numpy as np

from delegate.loading import run
from delegate.pipelines.images import ImagePipeline
from delegate.pipelines.labels import label_at
from delegate.pipelines.lists import progress_bar
from delegate.schema.errors import InputError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class ObjectDetection(ImagePipeline):
    task = "object-detection"

    def __call__(
        self, images: Any, /, *, threshold: float = 0.5, show_progress_bar: bool | None = None
    ) -> Any:
        """The objects of each image that score above `threshold`, with boxes in its own pixels."""
        given, is_single = self._listed(images)
        if not isinstance(threshold, Real) or math.isnan(threshold):
            raise InputError(f"threshold: expected a number, found {threshold!r:.40}")
        names, results = self._setting("labels", list), []
        with progress_bar(len(given), "image", show_progress_bar) as advance:
            for pixels, size in self._resized(given):
                scores, classes, boxes = run(self.program, [pixels, np.array(size)], "detect")
                kept = (column[scores > threshold].tolist() for column in (scores, classes, boxes))
                results.append(
                    [
                        {
                            "score": score,
                            "label": label_at(names, n),
                            "box": dict(zip(_CORNERS, box)),
                        }
                        for score, n, box in zip(*kept)
                    ]
                )
                advance(1)
        return results[0] if is_single else results
