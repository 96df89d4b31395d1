"""Linear layers and embeddings whose weights have 4 or 8 bits. The weights stay packed.

ExecuTorch pads these constants, so sizes come from the activations, and each is cut to fit.
"""

from delegate.ops.addressing import checked, take_at
from delegate.ops.binary import add
from delegate.ops.casts import cast
from delegate.ops.core.arguments import Ignored, ResultDType
from delegate.ops.core.build import buffered, compute, inline, reinterpret
from delegate.ops.core.registry import op
from delegate.ops.core.sizes import Size, ceil_div
from delegate.ops.core.tensor import Tensor
from delegate.ops.core.tracing import fixed, need, need_equal
from delegate.ops.core.view import expand, narrow, permute, reshape, unsqueeze
from delegate.ops.matmul import linear
from delegate.ops.quantized_values import F32, dequantize, per_block, quantize
from delegate.ops.views import select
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
    if high_first:
        packed = compute("((a >> 4u) & 15) | ((a & 15) << 4u)", packed, dtype=DType.UINT8)
    return reinterpret(packed, DType.UINT4, (rows, 2 * columns))


def _row_length(x: Tensor, codes: Tensor) -> int:
    """K, which the codes hold with less than a word of padding."""
    need(x.rank > 0 and x.dtype.is_float, "the input must be rows of floats, but it is {}", x)
    length, padded = fixed(x.shape[-1], "the input's last dim"), codes.shape[1]
    need(0 <= padded - length < 8, "the weight has {} columns, but the input is {}", padded, x)
    return length


def by_group(table: Tensor, group_size: int, rows: Size, length: int) -> Tensor:
    """A [groups, rows] table, as one entry for each element of a [rows, length] weight."""
    need(group_size > 0, "the group size must be positive, but it is {}", group_size)
    group_size = min(group_size, max(length, 1))
    groups = ceil_div(length, group_size)
    # Row by row, so that a kernel which walks along a row finds its scales together.
    by_row = buffered(permute(unpadded(table, groups, rows), (1, 0)), narrow=True)
    spread = expand(unsqueeze(by_row, 2), (rows, groups, group_size))
    return narrow(reshape(spread, (rows, groups * group_size)), 1, 0, length)


def grouped_weight(codes: Tensor, scales: Tensor, group_size: int, length: int) -> Tensor:
    rows = codes.shape[0]
    return dequantize(unpadded(codes, rows, length), by_group(scales, group_size, rows, length), 8)


def channel_weight(codes: Tensor, scales: Tensor, zero: int | None = None) -> Tensor:
    """One scale for each index of the first dim."""
    rows = codes.shape[0]
    column = unpadded(reshape(scales, [scales.numel]), rows)
    return dequantize(codes, reshape(column, (rows, *[1] * (codes.rank - 1))), zero)


def apply_weight(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` in float32, for a weight that is decoded as it is read."""
    bias = None if bias is None else cast(unpadded(bias, weight.shape[0]), F32)
    return linear(cast(x, F32), weight, bias)


@op("et_vk.linear_q4gsw.default")
def linear_4bit(
    x: Tensor, packed: Tensor, scales: Tensor, group_size: int, bias: Tensor | None = None
) -> Tensor:
    codes = nibbles(packed)
    weight = grouped_weight(codes, scales, group_size, _row_length(x, codes))
    return cast(apply_weight(x, weight, bias), x.dtype)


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
    coarse = buffered(dequantize(quantize(x, scale, zero), scale, zero))
    return cast(linear_4bit(coarse, packed, scales, group_size, bias), x.dtype)


@op("et_vk.linear_qcs4w.default")
def linear_4bit_channels(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    codes = nibbles(packed, high_first=True)
    codes = narrow(codes, 1, 0, _row_length(x, codes))
    return cast(apply_weight(x, channel_weight(codes, scales, 8)), x.dtype)


@op("et_vk.linear_weight_int4.default")
def linear_4bit_with_offsets(
    x: Tensor, packed: Tensor, group_size: int, scales_and_offsets: Tensor, *ignored: Ignored
) -> Tensor:
    """ExecuTorch 0.7's form."""
    codes = nibbles(packed, high_first=True)
    length = _row_length(x, codes)
    need(scales_and_offsets.rank == 3, "expected [K / G, N, 2], but found {}", scales_and_offsets)
    weight = grouped_weight(codes, select(scales_and_offsets, 2, 0), group_size, length)
    offsets = by_group(select(scales_and_offsets, 2, 1), group_size, codes.shape[0], length)
    return cast(apply_weight(x, inline(add(weight, cast(offsets, F32)))), x.dtype)


@op("aten._weight_int8pack_mm.default")
def linear_8bit(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    matrix_shape(codes)
    codes = narrow(codes, 1, 0, _row_length(x, codes))
    return cast(apply_weight(x, channel_weight(codes, scales)), x.dtype)


def _look_up(
    codes: Tensor, middle: int, scales: Tensor, zeros: Tensor | None, indices: Tensor
) -> Tensor:
    """Decodes only the rows that are asked for. `middle` is the code of 0."""
    rows, length = matrix_shape(codes)
    need(scales.rank in (1, 2), "the scales must have rank 1 or 2, but they are {}", scales)
    need_equal(scales.shape[0], rows, "the scales' and the weight's rows")
    groups = fixed(scales.shape[1], "the number of groups") if scales.rank == 2 else 1
    need(groups > 0, "there must be a scale for each row")
    index = checked(indices, rows)
    picked = take_at(codes, 0, index)
    block = [*[1] * index.rank, length // groups]

    def parameter(table: Tensor) -> Tensor:
        need_equal(table.numel, scales.numel, "the numbers of zero points and of scales")
        return per_block(take_at(reshape(table, (rows, groups)), 0, index), picked, block)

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
        low: Ignored,
        high: Ignored,
        indices: Tensor,
        dtype: ResultDType,
    ) -> Tensor:
        codes, middle = (nibbles(weight, high_first=True), 8) if is_packed else (weight, 0)
        return cast(_look_up(codes, middle, scales, zeros, indices), dtype)


_register_embedding("embedding_4bit", is_packed=True)
_register_embedding("embedding_byte", is_packed=False)
