"""What a file may ask for. Each limit is far above any real model."""

import math
from collections.abc import Sequence
from typing import TypeVar

from delegate.schema.content import Bytes
from delegate.schema.errors import FormatError

MAX_NODES = 1_000_000  # in a method
MAX_VALUES = 4_000_000  # in a method
MAX_RANK = 16
MAX_ELEMENTS = 2**34  # in a tensor
MAX_BYTES = 2**39  # of GPU memory for a method
MAX_NESTING = 32  # of lists, blocks, formulas and trees

T = TypeVar("T")


class Budget:
    """Bounds the work of reading by the file's size, however often its parts are referred to."""

    def __init__(self, file_size: int) -> None:
        self.left = 200_000 + 4 * file_size

    def spend(self, work: int) -> None:
        self.left -= work
        if self.left < 0:
            raise FormatError("the file's parts are reused past the limit for a file of its size")


def pick(items: Sequence[T], index: int, what: str) -> T:
    """`items[index]`, for an index that a file supplied."""
    if not 0 <= index < len(items):
        raise FormatError(f"there is no {what} {index}: the count is {len(items)}")
    return items[index]


def cut(content: Bytes, offset: int, size: int, what: str) -> Bytes:
    """A range of bytes that a file described."""
    if offset + size > len(content):
        raise FormatError(
            f"{what} needs bytes {offset} to {offset + size}, but only {len(content)} are there: "
            "the file is truncated or damaged"
        )
    return content[offset : offset + size]


def check_depth(depth: int, what: str) -> None:
    if depth > MAX_NESTING:
        raise FormatError(f"{what} are nested past the limit of {MAX_NESTING}")


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) > MAX_RANK:
        raise FormatError(f"a tensor's rank is {len(shape)}, past the limit of {MAX_RANK}")
    if shape and min(shape) < 0:
        raise FormatError(f"a tensor's shape {list(shape)} has a negative size")
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise FormatError(
            f"a tensor's shape {list(shape)} is past the limit of {MAX_ELEMENTS} elements"
        )
