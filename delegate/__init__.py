"""Runs exported PyTorch models on any GPU, numpy in and numpy out, without torch."""

import os

# The subpackages lie beside this folder in a checkout, and are symlinked into it where that works.
if not os.path.isdir(os.path.join(__path__[0], "ops")):
    __path__.append(os.path.dirname(__path__[0]))

from delegate.loading import load, run
from delegate.program import Program
from delegate.runtime.tensors import GpuTensor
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
    "run",
]
