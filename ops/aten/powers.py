"""Powers."""

from delegate.ops.aten.binary import mul
from delegate.ops.aten.casts import cast
from delegate.ops.aten.formula import Formula
from delegate.ops.aten.promotion import float_dtype, result_dtype
from delegate.ops.aten.unary import reciprocal, rsqrt, sqrt
from delegate.ops.ir.build import buffered, compute, fill
from delegate.ops.ir.registry import op
from delegate.ops.ir.tensor import Operand, Scalar, Tensor
from delegate.schema.dtypes import DType

square = Formula("square", "a * a", "a * a", "i64_mul(a, a)", c64="complex_mul(a, a)", cheap=True)
_CUBE = Formula("pow", "a * a * a", "a * a * a", "i64_mul(i64_mul(a, a), a)")
_POW = Formula("pow", "safe_pow(a, b)", i64="i64_pow(a, b)")
# Exponents with a formula of their own. PyTorch has the same, so (-inf) ** 0.5 is NaN in both.
_SHORTCUTS: dict[Scalar, Formula] = {2: square, 0.5: sqrt, -0.5: rsqrt, -1: reciprocal}


@op("aten.pow.Tensor_Tensor", "aten.pow.Scalar")
def power(base: Operand, exponent: Operand) -> Tensor:
    dtype = result_dtype(base, exponent)
    if not dtype.is_integer:
        return _POW(base, exponent)
    result = _POW(cast(base, dtype), cast(exponent, dtype), dtype=DType.INT64)
    # An integer power loops. Fused into another kernel, it would add to a loop count that some
    # drivers cap.
    return buffered(cast(result, dtype))


@op("aten.pow.Tensor_Scalar")
def power_of_tensor(x: Tensor, exponent: Scalar) -> Tensor:
    dtype = result_dtype(x, exponent)
    if exponent == 0:
        return fill(1, dtype, x.shape)
    if exponent == 1:
        return cast(x, dtype)
    if exponent == 3:
        return _CUBE(x, exponent)
    if exponent == 2 or (exponent in _SHORTCUTS and dtype in (DType.FLOAT32, DType.BFLOAT16)):
        return _SHORTCUTS[exponent](x, dtype=dtype)
    return power(x, exponent)


@op("aten.ldexp.Tensor")
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    if x.dtype.is_float and x.dtype.bits <= 32 and exponent.dtype.is_integer:
        code = "f32_ldexp(a, i32(clamp(b, -512.0, 512.0)))"
        return cast(compute(code, x, cast(exponent, DType.FLOAT32), dtype=DType.FLOAT32), x.dtype)
    return mul(x, _POW(2.0, exponent, dtype=float_dtype(x, exponent)))
