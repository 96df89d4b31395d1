"""Saving a file so that a failure leaves the old one whole."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], pieces: Iterable[bytes | memoryview]) -> None:
    """Replaces `path` in one step. A program that has the old file open keeps its bytes."""
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device; a folder raises
        with open(path, "wb") as stream:
            stream.writelines(pieces)
        return
    target = Path(os.path.realpath(path))  # a symbolic link stays one
    temporary = target.with_name(f".{target.name[:50]}.{secrets.token_hex(6)}.tmp")
    try:
        with temporary.open("xb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, temporary)
        _replace(target, temporary)
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and error.filename == str(temporary):
            raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
        raise


def _replace(target: Path, new: Path) -> None:
    try:
        new.replace(target)
    except PermissionError:
        if os.name != "nt":
            raise
        # Windows lets a loaded file be renamed and deleted, but not replaced.
        aside = target.rename(new.with_suffix(".old"))
        try:
            new.rename(target)
        except BaseException:
            aside.rename(target)
            raise
        with contextlib.suppress(PermissionError):  # it is read-only
            aside.unlink()
