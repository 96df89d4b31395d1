"""The 32-bit words that a shader takes at run time."""

import math
import struct
from typing import Any, NamedTuple

import numpy as np

from delegate.ops.ir.sizes import Number, Real
from delegate.schema.dtypes import DType


class Parameter(NamedTuple):
    """One word of a number that varies between calls, once converted to `dtype`."""

    number: Number
    dtype: DType = DType.INT32
    word: int = 0

    @property
    def is_plain(self) -> bool:
        """Whether the word is just the number's low bits."""
        return self.dtype is DType.INT32 and not isinstance(self.number, Real)


def words_of(value: Any, dtype: DType) -> tuple[int, ...]:
    """`value` as `dtype`, in the words of the type that WGSL computes it in."""
    if dtype is DType.BOOL:
        return (int(value != 0),)
    if dtype.is_integer:
        whole = int(value.real) if math.isfinite(value.real) else 0
        if dtype is DType.INT64:
            return whole & 0xFFFFFFFF, (whole >> 32) & 0xFFFFFFFF
        lowest = 0 if dtype in (DType.UINT4, DType.UINT8) else -(1 << dtype.bits - 1)
        return (((whole - lowest) % (1 << dtype.bits) + lowest) & 0xFFFFFFFF,)
    with np.errstate(over="ignore"):
        array = np.array(value if dtype.is_complex else float(value.real)).astype(dtype.numpy)
    data = (array.astype(np.float32) if dtype.bits < 32 else array).tobytes()
    return struct.unpack(f"<{len(data) // 4}I", data)
