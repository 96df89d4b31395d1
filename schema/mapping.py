"""A file's bytes, mapped if there are many, and safe from its being overwritten in place."""

import mmap
import os

from delegate.schema.errors import FormatError

_SMALLEST_MAPPED = 4 << 20


class _Mapping(mmap.mmap):
    path: str
    status: os.stat_result


def read_file(path: str | os.PathLike[str]) -> memoryview:
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size < _SMALLEST_MAPPED:  # a pipe too
            return memoryview(file.read())
        try:
            mapping = _Mapping(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError:  # some file systems cannot map
            return memoryview(file.read())
    mapping.path, mapping.status = os.path.realpath(path), status
    return memoryview(mapping)


def check_unchanged(content: memoryview) -> None:
    """A mapping shows what `cp` has written since, and reading past a new end kills the process."""
    mapping = content.obj
    if not isinstance(mapping, _Mapping):
        return
    changed = mapping.size() != mapping.status.st_size
    try:
        now = os.stat(mapping.path)
    except OSError:  # the mapping outlives the name
        now = mapping.status
    is_same_file = os.path.samestat(now, mapping.status)
    if changed or (is_same_file and now.st_mtime_ns != mapping.status.st_mtime_ns):
        raise FormatError(
            f"{mapping.path} was overwritten after it was loaded; load it again. To replace a file "
            "that is in use, write a new one and rename it, as `save` does"
        )
