"""Logical and bitwise ops, and choosing by a mask."""

from delegate.ops.aten.casts import cast
from delegate.ops.aten.formula import Formula, register
from delegate.ops.aten.promotion import result_dtype
from delegate.ops.ir import sizes
from delegate.ops.ir.build import compute, filled_with, iota
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import Size
from delegate.ops.ir.tensor import Operand, Tensor
from delegate.ops.ir.tracing import need
from delegate.schema.dtypes import DType

_NOT = Formula("logical_not", boolean="!a", predicate=True)
_AND = Formula("logical_and", boolean="a & b", predicate=True)
_OR = Formula("logical_or", boolean="a | b", predicate=True)
_XOR = Formula("logical_xor", boolean="a != b", predicate=True)

register(Formula("bitwise_not", i32="~a", i64="~a", boolean=_NOT.boolean, cheap=True), 1)
_BOTH, _EITHER, _ONE = (
    Formula(f"bitwise_{name}", "", code, code, like.boolean, closed=True, cheap=True)
    for name, code, like in (("and", "a & b", _AND), ("or", "a | b", _OR), ("xor", "a ^ b", _XOR))
)
for _formula in (_EITHER, _ONE):
    register(_formula, 2, "Tensor", "Scalar", "Scalar_Tensor")

# A shift count that is negative or too large shifts every bit out, as in PyTorch.
_LEFT = ("select(a << u32(b & 31), 0, u32(b) > 31u)", "u64_shift_left(a, i64_shift_count(b))")
_RIGHT = ("a >> min(u32(b), 31u)", "i64_shift_right(a, i64_shift_count(b))")
for _name, (_i32, _i64) in (("left", _LEFT), ("right", _RIGHT)):
    _formula = Formula(f"bitwise_{_name}_shift", i32=_i32, i64=_i64)
    register(_formula, 2, "Tensor", "Tensor_Scalar", "Scalar_Tensor")
    register(Formula(f"__{_name[0]}shift__", i32=_i32, i64=_i64), 2, "Tensor", "Scalar")


@op("aten.bitwise_and.Tensor", "aten.bitwise_and.Scalar", "aten.bitwise_and.Scalar_Tensor")
def bitwise_and(a: Operand, b: Operand) -> Tensor:
    """A mask that meets only true values stays a broadcast of itself."""
    result = _BOTH(a, b)
    for mask, other in (result.args, result.args[::-1]):
        if result.dtype is DType.BOOL and filled_with(other) is True:
            return mask
    return result


@op("aten.logical_not.default")
def logical_not(x: Tensor) -> Tensor:
    return _NOT(x, dtype=DType.BOOL)


@op("aten.logical_and.default")
def logical_and(a: Tensor, b: Tensor) -> Tensor:
    return _connect(_AND, a, b)


@op("aten.logical_or.default")
def logical_or(a: Tensor, b: Tensor) -> Tensor:
    return _connect(_OR, a, b)


@op("aten.logical_xor.default")
def logical_xor(a: Tensor, b: Tensor) -> Tensor:
    return _connect(_XOR, a, b)


def _connect(formula: Formula, a: Tensor, b: Tensor) -> Tensor:
    # Promotion comes first in PyTorch, and may turn a 0-d operand into zero.
    if a.rank == 0 or b.rank == 0:
        dtype = result_dtype(a, b)
        a, b = cast(a, dtype), cast(b, dtype)
    return formula(a, b, dtype=DType.BOOL)


@op("aten.where.self", "aten.where.ScalarSelf", "aten.where.ScalarOther", "aten.where.Scalar")
def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    dtype = result_dtype(a, b)
    operands = cast(condition, DType.BOOL), cast(a, dtype), cast(b, dtype)
    return compute("select(c, b, a)", *operands, dtype=dtype, name="where", cheap=True)


@op("aten.masked_fill.Scalar", "aten.masked_fill.Tensor")
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return where(mask, cast(value, x.dtype), x)


@op("aten.tril.default")
def tril(x: Tensor, diagonal: Size = 0) -> Tensor:
    return masked_fill(x, _beside_diagonal(x, diagonal, "a - b > c"), 0)


@op("aten.triu.default")
def triu(x: Tensor, diagonal: Size = 0) -> Tensor:
    return masked_fill(x, _beside_diagonal(x, diagonal, "a - b < c"), 0)


def _beside_diagonal(x: Tensor, diagonal: Size, code: str) -> Tensor:
    need(x.rank >= 2, "needs a tensor of rank 2 or more, but the rank is {}", x.rank)
    shape = x.shape[-2:]
    diagonal = sizes.clamp(diagonal, -sizes.LARGEST_SIZE, sizes.LARGEST_SIZE)
    return compute(code, iota(shape, 1), iota(shape, 0), diagonal, dtype=DType.BOOL, cheap=True)
