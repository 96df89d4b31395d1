"""Conversions between dtypes."""

import math

import numpy as np

from delegate.ops.ir.arguments import Ignored, ResultDType
from delegate.ops.ir.build import compute, fill, filled_with
from delegate.ops.ir.kernel import wgsl_type
from delegate.ops.ir.primitives import Pointwise, View
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import Expr, Real, highest, lowest
from delegate.ops.ir.tensor import Operand, Scalar, Tensor
from delegate.schema.dtypes import DType

# WGSL computes these dtypes in 32 bits. Each entry wraps or rounds such a value to fit its dtype.
_WRAP_OR_ROUND = {
    DType.UINT4: "(({}) & 15)",
    DType.UINT8: "(({}) & 255)",
    DType.INT8: "extractBits({}, 0u, 8u)",
    DType.INT16: "extractBits({}, 0u, 16u)",
    DType.FLOAT16: "round_to_f16({})",
    DType.BFLOAT16: "round_to_bf16({})",
}
_CONVERSIONS = {
    "bool": {"i32": "i32({})", "f32": "f32({})"},
    "i32": {"bool": "({} != 0)", "i64": "i64_from_i32({})", "f32": "f32({})"},
    "i64": {
        "bool": "any({} != vec2u())",
        "i32": "bitcast<i32>({}.x)",
        "f32": "f32_from_i64({})",
        "f64": "f64_from_i64({})",
    },
    "f32": {
        "bool": "(magnitude_bits({}) != 0u)",
        "i32": "i32_from_f32({})",
        "i64": "i64_from_f32({})",
        "f64": "f64_from_f32({})",
    },
    "f64": {"bool": "!f64_is_zero({})", "i64": "i64_from_f64({})", "f32": "f32_from_f64({})"},
}
# The WGSL for a complex value's parts, and their dtype.
_PARTS = {
    DType.COMPLEX64: ("a.x", "a.y", DType.FLOAT32),
    DType.COMPLEX128: ("a.xy", "a.zw", DType.FLOAT64),
}


def wrap_or_round(code: str, dtype: DType) -> str:
    """WGSL that wraps or rounds the value of `code` as storing it in `dtype` would."""
    return _WRAP_OR_ROUND.get(dtype, "{}").format(code)


def cast(x: Operand, dtype: DType) -> Tensor:
    if not isinstance(x, Tensor):
        return fill(x, dtype)
    if x.dtype is dtype:
        return x
    if x.dtype is DType.FLOAT64 and dtype is DType.FLOAT32 and (before := _before_widening(x)):
        return before
    value = constant_value(x)
    if value is not None and (dtype.is_float or _fits(value, dtype)):
        return fill(value, dtype, x.shape)
    return compute(_code(x.dtype, dtype), x, dtype=dtype, name="cast", cheap=True)


@op("aten._to_copy.default", "dim_order_ops._to_dim_order_copy.default")
def to_copy(x: Tensor, *ignored: Ignored, dtype: ResultDType) -> Tensor:
    return cast(x, dtype)


def _before_widening(x: Tensor) -> Tensor | None:
    """The float32 tensor that this float64 one was cast from, through the same views."""
    if isinstance(x.primitive, View):
        source = _before_widening(x.args[0])
        return source and Tensor(x.primitive, (source,), x.shape, source.dtype)
    is_cast = isinstance(x.primitive, Pointwise) and x.primitive.name == "cast"
    return x.args[0] if is_cast and x.args[0].dtype is DType.FLOAT32 else None


def _code(source: DType, target: DType) -> str:
    real, imaginary, part = _PARTS.get(source, ("a", "", source))
    if target.is_complex:
        wanted = _PARTS[target][2]
        second = _convert(imaginary, part, wanted) if imaginary else f"{wgsl_type(wanted)}()"
        return f"{wgsl_type(target)}({_convert(real, part, wanted)}, {second})"
    if imaginary and target is DType.BOOL:
        return f"{_convert(real, part, target)} | {_convert(imaginary, part, target)}"
    return _convert(real, part, target)


def _convert(code: str, source: DType, target: DType) -> str:
    wide = {DType.INT64: "i64", DType.FLOAT64: "f64"}
    start, end = (wide.get(dtype, wgsl_type(dtype)) for dtype in (source, target))
    if start != end and end not in _CONVERSIONS[start]:
        between = DType.INT32 if source is DType.BOOL else DType.INT64
        return _convert(_convert(code, source, between), between, target)
    if start != end:
        code = _CONVERSIONS[start][end].format(code)
    return code if source is DType.BOOL else wrap_or_round(code, target)


def constant_value(x: Tensor) -> Scalar | None:
    """The number that every element of `x` is exactly, if there is one."""
    value = filled_with(x)
    if value is None or isinstance(value, complex):
        return None
    if not x.dtype.is_float:
        return value if _fits(value, x.dtype) else None
    if isinstance(value, Expr | Real):
        return None
    with np.errstate(over="ignore"):
        return float(np.float64(value).astype(x.dtype.numpy))


def _fits(value: Scalar, dtype: DType) -> bool:
    """Whether `value` is a whole number in the range of an integer or bool dtype."""
    if isinstance(value, float) and math.isfinite(value) and value.is_integer():
        value = int(value)
    if not isinstance(value, int | Expr) or not (dtype.is_integer or dtype is DType.BOOL):
        return False
    span = 2 if dtype is DType.BOOL else 2**dtype.bits
    low = -span // 2 if dtype.value.startswith("int") else 0
    return low <= lowest(value) and highest(value) < low + span
