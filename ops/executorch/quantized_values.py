"""Quantizing, dequantizing and choosing their parameters: `quantized_decomposed` and `torchao`."""

from collections.abc import Sequence

from delegate.ops.aten.activations import clamp
from delegate.ops.aten.binary import add, div, maximum, mul, sub
from delegate.ops.aten.casts import cast
from delegate.ops.aten.comparisons import gt
from delegate.ops.aten.logical import where
from delegate.ops.aten.reductions import reduce
from delegate.ops.ir.arguments import Ignored, ResultDType, UnusedIntegers
from delegate.ops.ir.build import compute, fill, inline
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import Size, equal, product
from delegate.ops.ir.tensor import Operand, Tensor
from delegate.ops.ir.tracing import fixed, need, need_equal, supported
from delegate.ops.ir.view import axis, expand, reshape
from delegate.schema.binary.container import SCALAR_TYPES
from delegate.schema.dtypes import DType

F32 = DType.FLOAT32
_FLOAT32_EPS = 2.0**-23


def rounded(x: Tensor) -> Tensor:
    """Rounds to the nearest whole number, ties to even, as float32."""
    return compute("round(a)", cast(x, F32), cheap=True)


def _to_codes(x: Tensor, limits: tuple[int, int], dtype: DType) -> Tensor:
    supported(max(map(abs, limits)) <= 2**24, "codes wider than 24 bits are not computed")
    return cast(clamp(x, float(limits[0]), float(limits[1])), dtype)


def _in_steps(x: Tensor, scale: Operand) -> Tensor:
    """x * (1 / scale), as in PyTorch. A division would round ties differently."""
    if isinstance(scale, float):
        need(scale != 0, "the scale must not be 0")
        return mul(cast(x, F32), 1 / scale)
    return mul(cast(x, F32), div(1.0, cast(scale, F32)))


def quantize(
    x: Tensor,
    scale: Operand,
    zero: Operand | None,
    limits: tuple[int, int] = (-128, 127),
    dtype: DType = DType.INT8,
) -> Tensor:
    steps = rounded(_in_steps(x, scale))
    return _to_codes(steps if zero is None else add(steps, cast(zero, F32)), limits, dtype)


def dequantize(codes: Tensor, scale: Operand, zero: Operand | None = None) -> Tensor:
    """(codes - zero) * scale in float32. Constant codes stay packed, and each reader decodes
    them."""
    need(codes.dtype.is_integer, "codes must be integers, but they are {}", codes)
    steps = cast(codes, DType.INT32) if codes.dtype is DType.INT64 else codes
    if zero is None:
        values = compute("f32(a) * b", steps, _real(scale), dtype=F32, cheap=True)
    else:
        operands = (steps, _real(scale), _real(zero))
        values = compute("(f32(a) - c) * b", *operands, dtype=F32, cheap=True)
    return inline(values) if codes.is_constant and codes.dtype.bits <= 8 else values


def _real(x: Operand) -> Tensor:
    """`x` in a dtype that WGSL reads as f32."""
    if isinstance(x, Tensor) and x.dtype.is_float and x.dtype.bits <= 32:
        return x
    return cast(x, F32)


def _one(value: Operand) -> Operand:
    if not isinstance(value, Tensor):
        return value
    need_equal(value.numel, 1, "a per-tensor parameter's and a scalar's element counts")
    return reshape(value, ())


def per_block(parameter: Tensor, x: Tensor, block: Sequence[Size]) -> Tensor:
    """One parameter for each block of `x`, repeated to the shape of `x` without a copy."""
    counts = _block_counts(x, block)
    need_equal(parameter.numel, product(counts), "the numbers of parameters and of blocks")
    single = reshape(_real(parameter), [size for count in counts for size in (count, 1)])
    return reshape(expand(single, [size for pair in zip(counts, block) for size in pair]), x.shape)


def _block_counts(x: Tensor, block: Sequence[Size]) -> list[Size]:
    need(len(block) == x.rank, "blocks of {} do not have the rank of {}", list(block), x)
    for size, step in zip(x.shape, block):
        need(step > 0, "a block's sizes must be positive, but they are {}", list(block))
        need(equal(size % step, 0), "blocks of {} do not divide {}", list(block), x)
    return [size // step for size, step in zip(x.shape, block)]


def _blockwise(
    x: Tensor, block: Sequence[Size], scale: Tensor, zero: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    has_zero = zero is not None and zero.numel != 0
    return per_block(scale, x, block), per_block(zero, x, block) if zero and has_zero else None


def _channel(x: Tensor, dim: int) -> list[Size]:
    return [1 if d == axis(dim, x.rank) else size for d, size in enumerate(x.shape)]


def _token(x: Tensor, length: Size | None = None) -> list[Size]:
    need(x.rank > 0, "a scalar has no rows")
    return [*[1] * (x.rank - 1), x.shape[-1] if length is None else length]


def _limits(low: int | None, high: int | None, dtype: DType) -> tuple[int, int]:
    need(dtype.is_integer, "codes must be integers, but they are {}", dtype)
    whole = dtype.limits
    return int(whole.min) if low is None else low, int(whole.max) if high is None else high


def _names(name: str, *overloads: str) -> list[str]:
    return [f"quantized_decomposed.{name}.{overload}" for overload in ("default", *overloads)]


@op(*_names("quantize_per_tensor", "tensor", "tensor2"))
def quantize_per_tensor(
    x: Tensor, scale: Tensor | float, zero: Tensor | int, low: int, high: int, dtype: ResultDType
) -> Tensor:
    return quantize(x, _one(scale), _one(zero), (low, high), dtype)


@op(*_names("dequantize_per_tensor", "tensor", "tensor2"))
def dequantize_per_tensor(
    codes: Tensor,
    scale: Tensor | float,
    zero: Tensor | int,
    low: UnusedIntegers,
    high: UnusedIntegers,
    *ignored: Ignored,
    dtype: ResultDType,
) -> Tensor:
    return cast(dequantize(codes, _one(scale), _one(zero)), dtype)


@op(*_names("quantize_per_channel"))
def quantize_per_channel(
    x: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    dim: int,
    low: int,
    high: int,
    dtype: ResultDType,
) -> Tensor:
    return quantize(x, *_blockwise(x, _channel(x, dim), scales, zeros), (low, high), dtype)


@op(*_names("dequantize_per_channel"))
def dequantize_per_channel(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    dim: int,
    low: UnusedIntegers,
    high: UnusedIntegers,
    *ignored: Ignored,
    dtype: ResultDType,
) -> Tensor:
    return cast(dequantize(codes, *_blockwise(codes, _channel(codes, dim), scales, zeros)), dtype)


@op(*_names("quantize_per_token"))
def quantize_per_token(
    x: Tensor, scales: Tensor, zeros: Tensor, low: int, high: int, dtype: ResultDType
) -> Tensor:
    """Unlike the other quantizers, this op adds the zero point before it rounds."""
    scale, zero = (per_block(parameter, x, _token(x)) for parameter in (scales, zeros))
    return _to_codes(rounded(add(_in_steps(x, scale), cast(zero, F32))), (low, high), dtype)


@op(*_names("dequantize_per_token"))
def dequantize_per_token(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    low: UnusedIntegers,
    high: UnusedIntegers,
    *ignored: Ignored,
    dtype: ResultDType,
) -> Tensor:
    return cast(dequantize(codes, *_blockwise(codes, _token(codes), scales, zeros)), dtype)


@op(*_names("dequantize_per_channel_group"))
def dequantize_groups(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    low: UnusedIntegers,
    high: UnusedIntegers,
    code_dtype: Ignored,
    group_size: int,
    dtype: ResultDType,
) -> Tensor:
    return dequantize_affine(codes, _token(codes, group_size), scales, zeros, dtype=dtype)


@op("torchao.quantize_affine.default")
def quantize_affine(
    x: Tensor,
    block: Sequence[Size],
    scales: Tensor,
    zeros: Tensor | None,
    dtype: ResultDType,
    low: int | None = None,
    high: int | None = None,
) -> Tensor:
    return quantize(x, *_blockwise(x, block, scales, zeros), _limits(low, high, dtype), dtype)


@op("torchao.dequantize_affine.default")
def dequantize_affine(
    codes: Tensor,
    block: Sequence[Size],
    scales: Tensor,
    zeros: Tensor | None,
    code_dtype: Ignored = None,
    low: UnusedIntegers = None,
    high: UnusedIntegers = None,
    *ignored: Ignored,
    dtype: ResultDType,
) -> Tensor:
    return cast(dequantize(codes, *_blockwise(codes, block, scales, zeros)), dtype)


def _range_with_zero(x: Tensor, block: Sequence[Size]) -> tuple[Tensor, Tensor]:
    """The least and greatest value of each block, with a dim for each dim of `x`."""
    counts = _block_counts(x, block)
    split = reshape(cast(x, F32), [size for pair in zip(counts, block) for size in pair])
    dims = range(1, split.rank, 2)
    return clamp(reduce(split, dims, "min"), None, 0.0), clamp(reduce(split, dims, "max"), 0.0)


def _asymmetric(
    least: Tensor, greatest: Tensor, limits: tuple[int, int], eps: float
) -> tuple[Tensor, Tensor]:
    low, high = map(float, limits)
    scale = maximum(div(sub(greatest, least), high - low), eps)
    return scale, clamp(sub(low, rounded(div(least, scale))), low, high)


@op("torchao.choose_qparams_affine.default")
def choose_qparams_affine(
    x: Tensor,
    mapping: str,
    block: Sequence[Size],
    code_dtype: DType | int | None = None,
    low: int | None = None,
    high: int | None = None,
    eps: float | None = None,
    scale_dtype: Ignored = None,
    zero_dtype: Ignored = None,
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]:
    need(x.dtype.is_float, "expected floats, but found {}", x)
    # ExecuTorch's graphs leave the codes' dtype out, and only ever fuse int8.
    dtype = SCALAR_TYPES.get(code_dtype) if isinstance(code_dtype, int) else code_dtype
    low, high = _limits(low, high, dtype or DType.INT8)
    eps = float(x.dtype.limits.smallest_normal) if eps is None else eps
    least, greatest = _range_with_zero(x, block)
    if mapping == "ASYMMETRIC":
        scale, zero = _asymmetric(least, greatest, (low, high), eps)
    else:
        if mapping == "SYMMETRIC":
            scale = div(maximum(mul(least, -1.0), greatest), (high - low) / 2)
        else:
            supported(mapping == "SYMMETRIC_NO_CLIPPING_ERR", f"the mapping {mapping[:40]!r}")
            scale = maximum(div(least, float(low)), div(greatest, float(high)))
        scale, zero = maximum(scale, eps), fill(int((high + low + 1) / 2), F32, scale.shape)
    # torchao drops the dims that one block spans.
    shape = [
        count
        for count, size, step in zip(scale.shape, x.shape, block)
        if keepdim or step == 1 or (size != step and fixed(size, "a dim of blocks") != step)
    ]
    return reshape(scale, shape), reshape(zero, shape)


@op("quantized_decomposed.choose_qparams.tensor")
def choose_qparams(
    x: Tensor, low: int, high: int, eps: float, *ignored: Ignored
) -> tuple[Tensor, Tensor]:
    whole = reshape(x, [x.numel])
    return _asymmetric(*_range_with_zero(whole, whole.shape), (low, high), eps)


@op(*_names("choose_qparams_per_token_asymmetric"))
def choose_qparams_per_token(x: Tensor, *ignored: Ignored) -> tuple[Tensor, Tensor]:
    least, greatest = _range_with_zero(x, _token(x))
    scale = maximum(div(sub(greatest, least), 255.0), _FLOAT32_EPS)
    first, last = div(least, scale), div(greatest, scale)
    # The zero point comes from whichever end of the range it fits better.
    from_first = gt(add(add(first, -128.0), add(last, 127.0)), 0.0)
    zero = where(from_first, sub(-128.0, first), sub(127.0, last))
    return scale, rounded(clamp(zero, -128.0, 127.0))
