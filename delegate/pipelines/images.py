"""What the tasks on images share: decoding as transformers does, and resizing on the GPU."""

import io
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from delegate.loading import run
from delegate.pipelines import resampling
from delegate.pipelines.base import Pipeline, library
from delegate.pipelines.lists import listed, prefetched
from delegate.pipelines.resampling import Taps
from delegate.program import Program
from delegate.schema.errors import FormatError, InputError

Resize = Callable[[list[np.ndarray]], np.ndarray]  # the method `resize`, on its flat inputs

_MOST_PIXELS, _LONGEST_SIDE = 80_000_000, 65_535
_SIZE_KEYS: tuple[set[str], ...] = (
    *(set(), {"height", "width"}, {"max_height", "max_width"}, {"shortest_edge"}),
    *({"shortest_edge", "longest_edge"}, {"shortest_edge", "longest_edge", "multiple"}),
)


class Geometry(NamedTuple):
    """A processor's settings. An empty `size` or `crop` leaves that step out."""

    size: Mapping[str, int]
    crop: Mapping[str, int]
    resample: int
    rounds_crop: bool = False  # an odd margin is halved to an even number, as torchvision does

    def is_known(self) -> bool:
        numbers = [*self.size.values(), *self.crop.values()]
        return (
            set(self.size) in _SIZE_KEYS
            and set(self.crop) in _SIZE_KEYS[:2]
            and all(type(number) is int and 0 < number <= _LONGEST_SIDE for number in numbers)
            and self.resample in (resampling.NEAREST, *resampling.FILTERS)
        )

    def resize(self, image: np.ndarray, method: Resize) -> np.ndarray:
        height, width = image.shape[:2]
        resized = resampling.resized_size(height, width, self.size)
        if not all(resized):
            raise InputError(f"an image of {width} x {height} is too narrow: resized, it is empty")
        cropped = (self.crop["height"], self.crop["width"]) if self.crop else resized
        rows, columns = (
            resampling.taps(*sizes, self.resample, self.rounds_crop)
            for sizes in zip((height, width), resized, cropped)
        )
        # Each pass rounds, so their order shows. This is the order that Pillow 13 takes.
        if height - resized[0] > max(0, 2 * (width - resized[1])):
            return _columns_first(image.swapaxes(0, 1), columns, rows, method).swapaxes(0, 1)
        return _columns_first(image, rows, columns, method)


def _columns_first(image: np.ndarray, rows: Taps, columns: Taps, method: Resize) -> np.ndarray:
    top, bottom = rows.sources.min(), rows.sources.max() + 1  # a crop may need few rows
    return method([image[top:bottom], rows.sources - top, rows.weights, *columns])


class ImagePipeline(Pipeline):
    takes = "images"

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._pillow = library("PIL.Image", "images")
        size, crop = self._setting("size", dict), self._setting("crop", dict)
        rules = self._setting("resample", int), self._setting("rounds_crop", bool)
        self._geometry = Geometry(size, crop, *rules)
        if not self._geometry.is_known():
            raise FormatError(f"the image settings are not valid: {self._geometry!r:.200}")

    def _listed(self, images: Any) -> tuple[list[Any], bool]:
        """The images, and whether it was one alone."""
        is_single = isinstance(images, str | os.PathLike | bytes | self._pillow.Image)
        is_single |= hasattr(images, "read") or (isinstance(images, np.ndarray) and images.ndim < 4)
        return [images] if is_single else listed(images, "an image"), is_single

    def _resized(self, images: list[Any]) -> Iterator[tuple[np.ndarray, tuple[int, ...]]]:
        """Each image as the model's size in bytes, with its own height and width."""
        for image in prefetched(lambda given: decoded(*given), list(enumerate(images))):
            pixels = self._geometry.resize(image, lambda x: run(self.program, x, "resize")[0])
            yield pixels, image.shape[:2]


def decoded(place: int, given: Any) -> np.ndarray:
    """Upright and in RGB, as uint8 [height, width, 3]."""
    pillow, operations = library("PIL.Image", "images"), library("PIL.ImageOps", "images")
    name = os.fspath(given) if isinstance(given, str | os.PathLike) else f"image {place}"

    def upright(image: Any) -> np.ndarray:
        width, height = image.size
        if not 0 < width * height <= _MOST_PIXELS or max(image.size) > _LONGEST_SIDE:
            raise InputError(
                f"{name} is {width} x {height}; an image needs 1 to {_MOST_PIXELS:,} pixels, "
                f"and at most {_LONGEST_SIDE:,} on a side"
            )
        return np.asarray(operations.exif_transpose(image).convert("RGB"))

    try:
        if isinstance(given, pillow.Image):
            return upright(given)
        if isinstance(given, np.ndarray):
            return upright(pillow.fromarray(_checked_array(given, name)))
        if not (isinstance(given, str | os.PathLike | bytes) or hasattr(given, "read")):
            raise InputError(
                f"{name}: expected a path, a file, its bytes, a PIL image or an array, "
                f"found {type(given).__name__}"
            )
        if isinstance(given, str) and given.startswith(("http://", "https://")):
            raise InputError(f"{name:.200}: nothing is downloaded; pass a file or its bytes")
        with pillow.open(io.BytesIO(given) if isinstance(given, bytes) else given) as image:
            return upright(image)
    except InputError:
        raise
    except pillow.UnidentifiedImageError:
        raise InputError(f"{name:.200} is empty, or in no image format that Pillow reads") from None
    except Exception as error:  # each format's decoder has exceptions of its own
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{name:.200} cannot be read as an image: {reason}") from None


def _checked_array(array: np.ndarray, name: str) -> np.ndarray:
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(
            f"{name}: expected uint8 [height, width] or [height, width, channels], "
            f"found {array.dtype} {list(array.shape)}"
        )
    return array[..., 0] if array.shape[2:] == (1,) else array
