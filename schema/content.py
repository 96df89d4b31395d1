"""A file's bytes. Those of a large file stay on disk until they are needed.

The file is read, not mapped: a mapping shows whatever `cp` writes over it later, and touching one
past a new end kills the process with SIGBUS. After each read we check that the file is unchanged.
"""

from __future__ import annotations

import hashlib
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, TypeAlias

import numpy as np

from delegate.schema.errors import FormatError

_SMALLEST_KEPT_OPEN = 4 << 20
_CHUNK_BYTES = 4 << 20
# The fingerprint covers the start, where the graph and its weights' hashes are, and these samples.
_FINGERPRINT_HEAD, _SAMPLES, _SAMPLE_BYTES = 256 << 10, 64, 1 << 10


def _duplicate(descriptor: int) -> int:
    """One that does not keep anybody from renaming or deleting the file."""
    if sys.platform != "win32":
        return os.dup(descriptor)
    import ctypes
    import msvcrt

    generic_read, share_read_write_delete = ctypes.c_uint32(1 << 31), 7
    reopen = ctypes.WinDLL("kernel32", use_last_error=True).ReOpenFile
    reopen.restype = ctypes.c_ssize_t
    original = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
    handle = reopen(original, generic_read, share_read_write_delete, 0)
    if handle == -1:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)


class _OpenFile:
    def __init__(self, path: str | os.PathLike[str], descriptor: int) -> None:
        self._path, self._descriptor = os.path.realpath(path), _duplicate(descriptor)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._seeking = threading.Lock()
        self._status = os.fstat(self._descriptor)
        self.size = self._status.st_size
        self._fingerprint = self._sample()

    def read(self, start: int, size: int) -> bytes:
        content = self._read_unchecked(start, size)
        self.check_status()  # a write changes the file's times before its bytes
        return content

    def check_status(self) -> None:
        old, new = self._status, os.fstat(self._descriptor)
        if (new.st_size, new.st_mtime_ns) != (old.st_size, old.st_mtime_ns):
            raise _overwritten(self._path)
        # `cp -p` restores the mtime, but nothing can restore the ctime. Renaming, unlinking and
        # chmod also change the ctime, and must not count as overwriting.
        if new.st_ctime_ns != old.st_ctime_ns:
            if _attributes(new) == _attributes(old) and self._is_at_path():
                raise _overwritten(self._path)
            self.check_fingerprint()
            self._status = new

    def check_fingerprint(self) -> None:
        if self._sample() != self._fingerprint:
            raise _overwritten(self._path)

    def _is_at_path(self) -> bool:
        try:
            return os.path.samestat(os.stat(self._path), self._status)
        except OSError:
            return False

    def _sample(self) -> bytes:
        digest = hashlib.sha256(self._read_unchecked(0, min(_FINGERPRINT_HEAD, self.size)))
        for number in range(1, _SAMPLES + 1):
            end = self.size * number // _SAMPLES
            start = max(end - _SAMPLE_BYTES, 0)
            digest.update(self._read_unchecked(start, end - start))
        return digest.digest()

    def _read_unchecked(self, start: int, size: int) -> bytes:
        parts, end = [], start + size
        while start < end:  # one call reads 2 GiB at most
            parts.append(self._read_at(start, min(end - start, 1 << 30)))
            if not parts[-1]:
                raise _overwritten(self._path)
            start += len(parts[-1])
        return b"".join(parts)

    def _read_at(self, start: int, size: int) -> bytes:
        try:
            if hasattr(os, "pread"):  # has no position, which threads and forks would share
                return os.pread(self._descriptor, size, start)
            with self._seeking:
                os.lseek(self._descriptor, start, os.SEEK_SET)
                return os.read(self._descriptor, size)
        except OSError as error:
            raise FormatError(f"{self._path} can no longer be read: {error.strerror}") from None


@dataclass(frozen=True, eq=False, slots=True)
class FileRange:
    """Bytes that are still on disk. It slices as a memoryview does; `read` gets the bytes."""

    file: _OpenFile
    start: int
    nbytes: int

    def __len__(self) -> int:
        return self.nbytes

    def __getitem__(self, part: slice) -> FileRange:
        kept = range(self.start, self.start + self.nbytes)[part]
        return FileRange(self.file, kept.start, len(kept))


Bytes: TypeAlias = memoryview | FileRange


def open_file(path: str | os.PathLike[str]) -> Bytes:
    with open(path, "rb") as file:
        return content_of(file, path)


def content_of(file: IO[bytes], path: str | os.PathLike[str]) -> Bytes:
    """Of a file that is open at its start, and may then be closed."""
    before = os.fstat(file.fileno())
    if before.st_size >= _SMALLEST_KEPT_OPEN:
        opened = _OpenFile(path, file.fileno())
        return FileRange(opened, 0, opened.size)
    content, after = file.read(), os.fstat(file.fileno())
    if before.st_size and after.st_mtime_ns != before.st_mtime_ns:  # a pipe has no size
        raise _overwritten(path)
    return memoryview(content)


def read(data: Bytes) -> memoryview:
    """The bytes in memory. For what may be large, use `chunks`."""
    if isinstance(data, FileRange):
        return memoryview(data.file.read(data.start, data.nbytes))
    return data


def chunks(data: Bytes) -> Iterator[memoryview]:
    for start in range(0, len(data), _CHUNK_BYTES):
        yield read(data[start : start + _CHUNK_BYTES])


def is_zero(data: Bytes) -> bool:
    return not any(np.frombuffer(chunk, np.uint8).any() for chunk in chunks(data))


def are_equal(a: Bytes, b: Bytes) -> bool:
    return len(a) == len(b) and all(x == y for x, y in zip(chunks(a), chunks(b)))


def sha256(data: Bytes) -> bytes:
    digest = hashlib.sha256()
    for chunk in chunks(data):
        digest.update(chunk)
    return digest.digest()


def check_unchanged(data: Bytes) -> None:
    """Fails before work that a later read would leave half done.

    It also compares the fingerprint, since Windows has no ctime and some file systems' is coarse.
    """
    if isinstance(data, FileRange):
        data.file.check_status()
        data.file.check_fingerprint()


def _attributes(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid


def _overwritten(path: str | os.PathLike[str]) -> FormatError:
    return FormatError(
        f"{os.fspath(path)} was overwritten after it was opened; load it again. To replace a file "
        "that is in use, write a new one and rename it, as `save` does"
    )
