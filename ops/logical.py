"""Logical and bitwise ops, and choosing by a mask."""

from delegate.ops.casts import cast
from delegate.ops.core.build import compute
from delegate.ops.core.registry import op
from delegate.ops.core.tensor import Operand, Tensor
from delegate.ops.promotion import result_dtype
from delegate.schema.dtypes import DType


@op("aten.where.self")
def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    dtype = result_dtype(a, b)
    operands = cast(condition, DType.BOOL), cast(a, dtype), cast(b, dtype)
    return compute("select(c, b, a)", *operands, dtype=dtype, name="where", cheap=True)
