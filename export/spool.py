"""Temporary files for what export would otherwise hold in memory. They have no names, so nothing
is left behind, however the process ends."""

import contextlib
import errno
import math
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from delegate.schema.binary.container import ALIGNMENT
from delegate.schema.content import Bytes, content_of

_SMALLEST_SPOOLED = 1 << 16  # bytes
_SEGMENT_BYTES = 1 << 28  # each mapping keeps a file descriptor, so tensors share them
_ADVICE = "set TMPDIR to a folder with more room"
_DESTINATION: ContextVar[str | None] = ContextVar("destination", default=None)


def folder() -> str:
    """TMPDIR, or else /var/tmp, since many systems keep /tmp in memory."""
    is_chosen = any(map(os.environ.get, ("TMPDIR", "TEMP", "TMP")))
    return tempfile.gettempdir() if is_chosen or not os.access("/var/tmp", os.W_OK) else "/var/tmp"


@contextlib.contextmanager
def to_be_saved_in(place: os.PathLike[str]) -> Iterator[None]:
    """Around an export, so that it checks the room in that folder too before it starts."""
    previous = _DESTINATION.set(os.fspath(place))
    try:
        yield
    finally:
        _DESTINATION.reset(previous)


def check_room_for_file(nbytes: int) -> None:
    check_room(2 * nbytes)  # the weights are on disk twice while the file is put together
    if (place := _DESTINATION.get()) is not None:
        _check_free(place, nbytes, "make room there")


def check_room(nbytes: int) -> None:
    _check_free(folder(), nbytes, _ADVICE)


def _check_free(place: str, nbytes: int, advice: str) -> None:
    free = shutil.disk_usage(place).free
    if nbytes > free:
        problem = (
            f"export needs {nbytes / 1e9:.3g} GB of disk space, and {free / 1e9:.3g} GB is free"
        )
        raise OSError(errno.ENOSPC, f"{problem}; {advice}", place)


class _Segment(mmap.mmap):
    """A mapped file that is filled from its start, and lives as long as any tensor in it."""

    used = 0


_lock = threading.Lock()
_latest: Callable[[], _Segment | None] = lambda: None  # noqa: E731


def spooled(parts: Iterable[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The parts one after another, as a tensor that is mapped from a file."""
    count = math.prod(shape)
    if count * dtype.itemsize < _SMALLEST_SPOOLED:
        flat = torch.empty(count, dtype=dtype)
    else:
        segment, offset = _reserve(count * dtype.itemsize)
        flat = torch.frombuffer(segment, dtype=dtype, count=count, offset=offset)
    start = 0
    for part in parts:
        flat[start : start + part.numel()].view(part.shape).copy_(part.detach())
        start += part.numel()
    assert start == count, "the parts do not fill the shape"
    return flat.view(*shape)


def _reserve(nbytes: int) -> tuple[_Segment, int]:
    global _latest
    with _lock, _reporting_a_full_disk():
        segment = _latest()
        if segment is None or segment.used + nbytes > len(segment):
            with tempfile.TemporaryFile(dir=folder()) as file:
                file.truncate(size := max(nbytes, _SEGMENT_BYTES))
                segment = _Segment(file.fileno(), size)
            _latest = weakref.ref(segment)
        # Writing through a mapping to a full disk would kill the process.
        check_room(nbytes)
        offset, segment.used = segment.used, segment.used + nbytes + -nbytes % ALIGNMENT
        return segment, offset


def spooled_file(pieces: Iterable[bytes | memoryview], advance: Callable[[int], object]) -> Bytes:
    """The pieces as the content of a program. `advance` gets each piece's size."""
    with _reporting_a_full_disk(), tempfile.TemporaryFile(dir=folder()) as file:
        for piece in pieces:
            advance(file.write(piece))
        file.flush()
        file.seek(0)
        return content_of(file, "the exported program")


@contextlib.contextmanager
def _reporting_a_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.filename or error.errno not in (errno.ENOSPC, errno.EFBIG):
            raise
        raise OSError(error.errno, f"{error.strerror}; {_ADVICE}", folder()) from None
