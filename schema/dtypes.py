"""Element types."""

import enum
import importlib
from functools import cached_property
from typing import Any

import numpy as np

# Under this largest magnitude, most of a tensor would land among float16's subnormals.
FAINTEST_HALF = 2.0**-12


class DType(enum.Enum):
    """An element type; the value is its name in PyTorch and in numpy."""

    BOOL = "bool"
    UINT4 = "uint4"  # only inside a graph, as a view of packed bytes: low nibble first
    UINT8 = "uint8"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    COMPLEX64 = "complex64"
    COMPLEX128 = "complex128"

    def __init__(self, name: str) -> None:
        self.bits: int = int("".join(filter(str.isdigit, name)) or 8)
        self.is_float: bool = "float" in name
        self.is_integer: bool = "int" in name
        self.is_complex: bool = "complex" in name

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(getattr(self._library(), self.value))

    @property
    def limits(self) -> Any:
        """As `np.finfo` or `np.iinfo` gives them."""
        library = self._library()
        return (library.finfo if self.is_float else library.iinfo)(self.numpy)

    def _library(self) -> Any:
        # Importing ml_dtypes can take most of a second, and few programs need it.
        return np if hasattr(np, self.value) else importlib.import_module("ml_dtypes")

    def __str__(self) -> str:
        return str(self.value)
