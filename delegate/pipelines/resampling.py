"""Where each pixel of a resized and cropped image comes from, by Pillow's rules.

The method `resize` does the work from these tables. They are in Pillow's fixed point, so the result
has the same bytes as that of transformers' processors.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

FRACTION_BITS = 22
NEAREST = 0


def _cubic(x: np.ndarray) -> np.ndarray:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)


# By Pillow's number for each filter: its radius, and its weight at a distance within that.
FILTERS: dict[int, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    1: (3, lambda x: np.sinc(x) * np.sinc(x / 3)),  # Lanczos
    2: (1, lambda x: 1 - x),  # bilinear
    3: (2, _cubic),
}


class Taps(NamedTuple):
    """For each place along one axis of the result."""

    sources: np.ndarray  # int32 [places, taps]
    weights: np.ndarray  # the same


def resized_size(height: int, width: int, size: Mapping[str, int]) -> tuple[int, int]:
    """By a processor's `size`, rounded as transformers rounds it."""
    if "height" in size:
        return size["height"], size["width"]
    if "max_height" in size:
        scale = min(size["max_height"] / height, size["max_width"] / width)
        return int(height * scale), int(width * scale)
    if "shortest_edge" not in size:
        return height, width
    short, long = sorted((height, width))
    edge: float = size["shortest_edge"]
    if "longest_edge" in size and long / short * edge > size["longest_edge"]:
        edge = size["longest_edge"] * short / long
    multiple = size.get("multiple")  # YOLOS's, which also rescales a portrait that fits already
    if short != round(edge) or (multiple and width < height):
        short, long = round(edge), int(edge * long / short)
    if multiple:
        short, long = short - short % multiple, long - long % multiple
    return (long, short) if width < height else (short, long)


@functools.lru_cache(maxsize=32)
def taps(size: int, resized: int, cropped: int, kind: int, rounds_crop: bool) -> Taps:
    """For an axis of `size` that is resized, and then cut or padded with black about its centre."""
    margin = (resized - cropped) / 2
    places = np.arange(cropped) + (round(margin) if rounds_crop else math.floor(margin))
    is_inside = ((places >= 0) & (places < resized))[:, None]
    places, scale = places.clip(0, resized - 1), size / resized
    if size == resized:
        sources, weights = places[:, None], np.ones((cropped, 1))
    elif kind == NEAREST:  # Pillow adds the step up, and so rounds otherwise than a product does
        centres = np.cumsum(np.r_[scale / 2, np.full(places[-1], scale)])[places]
        sources, weights = centres.astype(int)[:, None], np.ones((cropped, 1))
    else:
        (radius, weight), stretch = FILTERS[kind], max(scale, 1)
        centres = (places[:, None] + 0.5) * scale
        first = (centres - radius * stretch + 0.5).astype(int).clip(min=0)
        end = (centres + radius * stretch + 0.5).astype(int).clip(max=size)
        sources = first + np.arange((end - first).max())
        distances = abs((sources - centres + 0.5) * (1 / stretch))
        weights = weight(distances) * ((sources < end) & (distances < radius))
        weights /= weights.sum(1, keepdims=True)
    fixed = np.trunc(weights * (1 << FRACTION_BITS) + np.copysign(0.5, weights)) * is_inside
    return Taps(sources.clip(max=size - 1).astype(np.int32), fixed.astype(np.int32))
