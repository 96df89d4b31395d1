"""Writes a command's output folder whole, or not at all."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from delegate.schema.errors import InputError


def check_replaceable(folder: Path, is_ours: Callable[[Path], bool]) -> None:
    """Refuses a folder that holds anything but files that the same command wrote earlier."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; name a folder")
    for path in sorted(folder.iterdir()) if folder.exists() else ():
        if not (path.is_file() and is_ours(path)):
            raise InputError(f"{folder} would be replaced, but it holds {path.name}")
    if folder.resolve() == Path.cwd():
        raise InputError(f"{folder} would be replaced, but it is the current folder")


def replace_folder(folder: Path, files: Iterable[tuple[str, bytes | memoryview]]) -> None:
    """`files` are names with their contents. If anything fails, the old folder stays as it was."""
    target = folder.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".delegate-", dir=target.parent))
    new, old = staging / "new", staging / "old"
    try:
        new.mkdir()
        for name, content in files:
            (new / name).write_bytes(content)
        if target.exists():
            os.rename(target, old)
        os.rename(new, target)
    finally:
        if old.exists() and not target.exists():
            os.rename(old, target)
        shutil.rmtree(staging)
