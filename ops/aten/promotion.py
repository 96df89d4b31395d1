"""PyTorch's type promotion."""

import functools

from delegate.ops.ir.sizes import Expr
from delegate.ops.ir.tensor import Operand, Tensor
from delegate.ops.ir.tracing import supported
from delegate.schema.dtypes import DType


def category(dtype: DType) -> int:
    """0 for bool, 1 for integers, 2 for floats, 3 for complex numbers."""
    return 3 if dtype.is_complex else 2 if dtype.is_float else int(dtype.is_integer)


def promote(a: DType, b: DType) -> DType:
    """The result dtype of tensors of dtypes `a` and `b`, as `torch.promote_types` gives it."""
    if {a, b} == {DType.UINT8, DType.INT8}:
        return DType.INT16
    if {a, b} == {DType.FLOAT16, DType.BFLOAT16}:
        return DType.FLOAT32
    if {a, b} == {DType.FLOAT64, DType.COMPLEX64}:
        return DType.COMPLEX128
    return max(a, b, key=lambda dtype: (category(dtype), dtype.bits))


def dtype_of(x: Operand) -> DType:
    if isinstance(x, Tensor):
        return x.dtype
    if isinstance(x, bool):
        return DType.BOOL
    if isinstance(x, int | Expr):
        return DType.INT64
    return DType.COMPLEX64 if isinstance(x, complex) else DType.FLOAT32


def result_dtype(*operands: Operand) -> DType:
    """`torch.result_type`: tensors outrank 0-d tensors, and those numbers, within a category."""
    ranks: dict[int, list[DType]] = {}
    for x in operands:
        ranks.setdefault(min(x.rank, 1) if isinstance(x, Tensor) else -1, []).append(dtype_of(x))
    found = [functools.reduce(promote, ranks[rank]) for rank in sorted(ranks)]
    return functools.reduce(_yield_to, found)


def float_dtype(*operands: Operand) -> DType:
    """The result dtype of an op such as `sin`, which turns integers into floats."""
    dtype = result_dtype(*operands)
    return dtype if category(dtype) >= 2 else DType.FLOAT32


def _yield_to(weak: DType, strong: DType) -> DType:
    if category(weak) <= category(strong):
        return strong
    if not strong.is_float:
        return weak
    supported(strong is not DType.FLOAT16, "complex32 is not supported")
    return promote(strong, DType.COMPLEX64)
