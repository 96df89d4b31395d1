"""Reads the .pt2 files of `torch.export.save`. Torch unpickles them, so they must be trusted."""

import warnings
import zipfile

import torch

from delegate.schema.errors import FormatError


def load_exported(path: str) -> torch.export.ExportedProgram:
    problem = f"{path} is not a file that torch.export.save wrote"
    try:
        with zipfile.ZipFile(path) as archive:
            if not any(name.endswith("archive_format") for name in archive.namelist()):
                raise FormatError(problem)
    except zipfile.BadZipFile:
        raise FormatError(problem) from None
    try:
        with open(path, "rb") as file, warnings.catch_warnings():
            # Torch 2.11 warns of its own `frombuffer` call, once in a process.
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            return torch.export.load(file)
    except Exception as error:  # torch has no class of its own for these
        raise FormatError(f"torch cannot load {path}: {error}") from error
