"""Runs exported PyTorch models on any GPU, numpy in and numpy out, without torch."""

import importlib
import os
from typing import TYPE_CHECKING

# The subpackages lie beside this folder in a checkout, and are symlinked into it where that works.
if not os.path.isdir(os.path.join(__path__[0], "ops")):
    __path__.append(os.path.dirname(__path__[0]))

from delegate.schema.errors import (
    DelegateError,
    DeviceError,
    FormatError,
    InputError,
    UnsupportedError,
)

__all__ = [
    "DelegateError",
    "DeviceError",
    "FormatError",
    "GpuTensor",
    "InputError",
    "Program",
    "UnsupportedError",
    "load",
    "pipeline",
    "register_op",
    "run",
]

if TYPE_CHECKING:
    from delegate.loading import load, run
    from delegate.ops.custom import register_op
    from delegate.pipelines import pipeline
    from delegate.program import Program
    from delegate.runtime.tensors import GpuTensor
else:
    _HOMES = {
        "GpuTensor": "runtime.tensors",
        "Program": "program",
        "load": "loading",
        "pipeline": "pipelines",
        "register_op": "ops.custom",
        "run": "loading",
    }

    def __getattr__(name: str) -> object:
        """numpy and the ops take a while to import, so that waits for the first use."""
        if name not in _HOMES:
            raise AttributeError(f"module 'delegate' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"delegate.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
