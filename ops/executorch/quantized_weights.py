"""Linear layers and embeddings whose weights have 4 or 8 bits. The weights stay packed.

ExecuTorch pads these constants, so sizes come from the activations, and each is cut to fit.
"""

from delegate.ops.aten.binary import add
from delegate.ops.aten.casts import cast
from delegate.ops.aten.matmul import PANEL, addmm
from delegate.ops.aten.views import flip, select
from delegate.ops.executorch.quantized_matmul import fits_kernel, quantized_product
from delegate.ops.executorch.quantized_values import F32, dequantize, per_block, quantize
from delegate.ops.ir.addressing import checked, take_at
from delegate.ops.ir.arguments import Ignored, ResultDType, UnusedIntegers
from delegate.ops.ir.build import buffered, compute, inline, pad, reinterpret
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import LARGEST_SIZE, Size, ceil_div
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import fixed, need, need_equal
from delegate.ops.ir.view import expand, merge, narrow, permute, reshape, restride, unsqueeze
from delegate.schema.dtypes import DType


def unpadded(x: Tensor, *shape: Size) -> Tensor:
    """The leading part of a constant that the exporter may have padded."""
    need(x.rank == len(shape), "expected at least the shape {}, but found {}", shape, x)
    for dim, size in enumerate(shape):
        need(size <= x.shape[dim], "expected at least the shape {}, but found {}", shape, x)
        x = narrow(x, dim, 0, size)
    return x


def matrix_shape(weight: Tensor) -> tuple[int, int]:
    need(weight.rank == 2, "the weight must have rank 2, but it is {}", weight)
    rows, columns = (fixed(size, "a quantized weight's shape") for size in weight.shape)
    return rows, columns


def nibbles(packed: Tensor, high_first: bool = False) -> Tensor:
    """The 4-bit codes of a matrix of bytes, from 0 to 15."""
    rows, columns = matrix_shape(packed)
    need(packed.dtype in (DType.UINT8, DType.INT8), "expected packed bytes, found {}", packed)
    pairs = reinterpret(packed, DType.UINT4, (rows, columns, 2))
    return merge(flip(pairs, [2]) if high_first else pairs, 1, 2)


def to_bytes(codes: Tensor) -> Tensor:
    """Packs the last dim, whose size is even, two 4-bit codes to a byte; low nibble first."""
    dim, count = codes.rank - 1, codes.shape[-1] // 2
    even, odd = (restride(codes, dim, first, (count, 2)) for first in (0, 1))
    return compute("(a & 15) | ((b & 15) << 4u)", even, odd, dtype=DType.UINT8)


def _row_length(x: Tensor, codes: Tensor) -> int:
    """K, the length of the rows of `x`. The codes' rows may be padded by less than a word."""
    need(x.rank > 0 and x.dtype.is_float, "the input must be rows of floats, but it is {}", x)
    length, padded = fixed(x.shape[-1], "the input's last dim"), codes.shape[1]
    need(0 <= padded - length < 8, "the weight has {} columns, but the input is {}", padded, x)
    return length


def spread_groups(table: Tensor, group_size: int, length: int) -> Tensor:
    """A [groups, N] table as [length, N], without a copy."""
    need(group_size > 0, "the group size must be positive, but it is {}", group_size)
    group_size = min(group_size, max(length, 1))
    groups, columns = ceil_div(length, group_size), table.shape[1]
    rows = expand(unsqueeze(unpadded(table, groups, columns), 1), (groups, group_size, columns))
    return narrow(merge(rows, 2, 1), 0, 0, length)


def _in_panels(x: Tensor, count: int) -> Tensor:
    """The first `count` columns, padded and laid out at load in the matmul kernel's panels."""
    rows = matrix_shape(x)[0]
    panel = PANEL if count > PANEL else max(8, count + -count % 8)
    x = pad(unpadded(x, rows, count), [(0, 0), (0, -count % panel)])
    if not x.is_constant:
        return x
    panels = permute(reshape(x, (rows, x.shape[1] // panel, panel)), (1, 0, 2))
    if x.dtype is DType.UINT4:  # stored by whole bytes, so that each thread owns its words
        panels = reinterpret(to_bytes(panels), DType.UINT4, panels.shape)
    else:
        panels = buffered(panels, half_storage=True)
    return merge(permute(panels, (1, 0, 2)), 1, 2)


def _product(x: Tensor, weight: Tensor, count: int, bias: Tensor | None) -> Tensor:
    """x @ weight + bias in float32, for a [K, padded N] weight that is decoded as it is loaded."""
    if bias is not None:
        bias = pad(cast(unpadded(bias, count), F32), [(0, weight.shape[1] - count)])
    y = addmm(bias, cast(x, F32), weight)
    return narrow(y, y.rank - 1, 0, count)


def _decoded(x: Tensor, codes: Tensor, scales: Tensor, group_size: int) -> Tensor:
    """[N, K] codes with [groups, N] scales, as the weight for `_product`."""
    count, length = matrix_shape(codes)[0], _row_length(x, codes)
    columns = _in_panels(permute(codes, (1, 0)), count)
    scale = spread_groups(_in_panels(scales, count), group_size, length)
    return dequantize(narrow(columns, 0, 0, length), scale, 8 if codes.dtype.bits == 4 else None)


def _linear(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    group_size: int,
    bias: Tensor | None,
    is_nibbles: bool,
    high_first: bool = False,
) -> Tensor:
    """A quantized linear layer in float32, for bytes [N, K or K / 2] and scales [groups, N]."""
    codes = nibbles(packed, high_first) if is_nibbles else packed
    count, length = matrix_shape(codes)
    group_size = min(group_size, max(length, 1))
    is_ready = is_nibbles or packed.dtype is DType.INT8
    if not (is_ready and _row_length(x, codes) == length and fits_kernel(x, group_size)):
        return _product(x, _decoded(x, codes, scales, group_size), count, bias)
    columns = max(count, matrix_shape(scales)[1])  # with its padding, a row loads as vectors
    scales = unpadded(scales, ceil_div(length, group_size), columns)
    scales = scales if scales.dtype is DType.FLOAT16 else cast(scales, F32)
    bias = bias and cast(unpadded(bias, count), F32)
    return quantized_product(x, packed, scales, bias, group_size, high_first)


def linear_by_channel(
    x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None = None
) -> Tensor:
    """A quantized linear layer in float32, with one scale for each row of the [N, K] codes."""
    return _linear(x, codes, reshape(scales, (1, scales.numel)), LARGEST_SIZE, bias, False)


@op("et_vk.linear_q4gsw.default")
def linear_4bit(
    x: Tensor, packed: Tensor, scales: Tensor, group_size: int, bias: Tensor | None = None
) -> Tensor:
    return cast(_linear(x, packed, scales, group_size, bias, is_nibbles=True), x.dtype)


@op("et_vk.linear_dq8ca_q4gsw.default")
def linear_4bit_rounded_rows(
    x: Tensor,
    row_scales: Tensor,
    row_zeros: Tensor,
    packed: Tensor,
    sums: Ignored,
    scales: Tensor,
    group_size: int,
    bias: Tensor | None = None,
) -> Tensor:
    row = [*[1] * (x.rank - 1), *x.shape[-1:]]
    scale, zero = per_block(row_scales, x, row), per_block(row_zeros, x, row)
    rounded = buffered(dequantize(quantize(x, scale, zero), scale, zero))
    return cast(linear_4bit(rounded, packed, scales, group_size, bias), x.dtype)


@op("et_vk.linear_qcs4w.default")
def linear_4bit_channels(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    scales = reshape(scales, (1, scales.numel))
    y = _linear(x, packed, scales, LARGEST_SIZE, None, is_nibbles=True, high_first=True)
    return cast(y, x.dtype)


@op("et_vk.linear_weight_int4.default")
def linear_4bit_with_offsets(
    x: Tensor,
    packed: Tensor,
    group_size: int,
    scales_and_offsets: Tensor,
    inner_tiles: UnusedIntegers = None,
) -> Tensor:
    """The 4-bit linear op of ExecuTorch 0.7, whose groups have a float offset beside the scale."""
    need(scales_and_offsets.rank == 3, "expected [K / G, N, 2], but found {}", scales_and_offsets)
    scales, offsets = (select(scales_and_offsets, 2, part) for part in (0, 1))
    count = matrix_shape(packed)[0]
    weight = _decoded(x, nibbles(packed, high_first=True), scales, group_size)
    offset = spread_groups(_in_panels(offsets, count), group_size, matrix_shape(weight)[0])
    return cast(
        _product(x, inline(compute("a + b", weight, offset, cheap=True)), count, None), x.dtype
    )


@op("aten._weight_int8pack_mm.default")
def linear_8bit(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return cast(linear_by_channel(x, codes, scales), x.dtype)


def _look_up(
    codes: Tensor, middle: int, scales: Tensor, zeros: Tensor | None, indices: Tensor
) -> Tensor:
    """An embedding lookup that dequantizes only the rows that it reads. `middle` is the code of
    0."""
    rows, length = matrix_shape(codes)
    need(scales.rank in (1, 2), "the scales must have rank 1 or 2, but they are {}", scales)
    need_equal(scales.shape[0], rows, "the scales' and the weight's rows")
    groups = fixed(scales.shape[1], "the number of groups") if scales.rank == 2 else 1
    need(groups > 0, "there must be a scale for each row")
    index = checked(indices, rows)
    picked = take_at(codes, 0, index)

    def parameter(table: Tensor) -> Tensor:
        need_equal(table.numel, scales.numel, "the numbers of zero points and of scales")
        spread = per_block(reshape(table, (rows, groups)), codes, [1, length // groups])
        return take_at(spread, 0, index)

    zero = middle if zeros is None else add(cast(parameter(zeros), F32), float(middle))
    return dequantize(picked, parameter(scales), zero)


@op("et_vk.embedding_q4gsw.default")
def embedding_4bit(
    packed: Tensor,
    scales: Tensor,
    group_size: int,
    indices: Tensor,
    is_linear_weight: bool = False,
    *,
    dtype: ResultDType,
) -> Tensor:
    codes = nibbles(packed, high_first=not is_linear_weight)
    need_equal(scales.numel * group_size, codes.numel, "the groups' and the weight's sizes")
    return cast(_look_up(codes, 8, scales, None, indices), dtype)


def _register_embedding(name: str, is_packed: bool) -> None:
    @op(f"quantized_decomposed.{name}.default", f"quantized_decomposed.{name}.dtype")
    def embedding(
        weight: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        low: UnusedIntegers,
        high: UnusedIntegers,
        indices: Tensor,
        dtype: ResultDType,
    ) -> Tensor:
        codes, middle = (nibbles(weight, high_first=True), 8) if is_packed else (weight, 0)
        return cast(_look_up(codes, middle, scales, zeros, indices), dtype)


_register_embedding("embedding_4bit", is_packed=True)
_register_embedding("embedding_byte", is_packed=False)
