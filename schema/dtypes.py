"""Element types."""

import enum
from typing import Any

import ml_dtypes
import numpy as np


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
        self.numpy: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name, name))
        self.bits: int = 4 if name == "uint4" else 8 * self.numpy.itemsize
        self.is_float: bool = "float" in name
        self.is_integer: bool = "int" in name
        self.is_complex: bool = "complex" in name

    def __str__(self) -> str:
        return str(self.value)
