"""Deformable convolution: a product of the weights with bilinear samples of the input."""

import itertools

from delegate.ops.aten.binary import add
from delegate.ops.aten.casts import cast
from delegate.ops.aten.matmul import matmul
from delegate.ops.aten.reductions import widened
from delegate.ops.aten.summing import weighted, where_inside
from delegate.ops.ir.addressing import count_up, flags, integers
from delegate.ops.ir.build import buffered, compute, fill, take
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import Size, all_of
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import fixed, need, need_equal, supported
from delegate.ops.ir.view import merge, narrow, permute, reshape
from delegate.schema.dtypes import DType


@op("torchvision.deform_conv2d.default")
def deform_conv2d(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor,
    bias: Tensor,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Tensor:
    operands = [x, weight, offset, *[mask] * use_mask]
    need(all(t.rank == 4 and t.dtype.is_float for t in operands), "cannot convolve {}", operands)
    supported(all(t.dtype.bits <= 32 for t in operands), "float64 products are not computed")
    axes = ((stride_h, pad_h, dilation_h), (stride_w, pad_w, dilation_w))
    is_valid = min(stride_h, stride_w, dilation_h, dilation_w, groups, offset_groups) > 0
    need(is_valid and min(pad_h, pad_w) >= 0, "the strides, padding or groups are invalid")
    outputs, width, *window = (fixed(size, "the weight's shape") for size in weight.shape)
    batch, channels, taps = x.shape[0], width * groups, window[0] * window[1]
    need_equal(x.shape[1], channels, "the channels of the input and of the weight")
    need(outputs % groups == channels % offset_groups == 0, "the groups must divide the channels")
    need(bias.shape == (outputs,), "expected {} biases, found {}", outputs, bias)
    sizes = [
        (size + 2 * margin - dilation * (span - 1) - 1) // stride + 1
        for size, span, (stride, margin, dilation) in zip(x.shape[2:], window, axes)
    ]
    need(all_of(*(n > 0 for n in (*sizes, *x.shape[2:]))), "the input {} is too small", x.shape)

    def by_tap(values: Tensor, count: int, what: str) -> Tensor:
        """As [batch, row, column, tap, offset group, count]."""
        for size, wanted in zip(values.shape, (batch, offset_groups * taps * count, *sizes)):
            need_equal(size, wanted, f"the sizes of the {what} and of the convolution")
        values = reshape(widened(values), (batch, offset_groups, taps, count, *sizes))
        return permute(values, (0, 4, 5, 2, 1, 3))

    shifts, points = by_tap(offset, 2, "offsets"), []
    for axis, (stride, margin, dilation) in enumerate(axes):
        tap = integers("a % b" if axis else "a / b", count_up(taps, 2), max(window[1], 1))
        place = count_up(sizes[axis], 4 - axis)
        place = integers("a * b - c + d * e", place, stride, margin, tap, dilation)
        points.append(compute("a + f32(b)", narrow(shifts, 5, axis, 1), place, cheap=True))

    # Channels last, so that neighbouring threads read neighbouring memory.
    source = buffered(permute(widened(x), (0, 2, 3, 1)))
    source = reshape(source, (*source.shape[:3], offset_groups, channels // offset_groups))
    samples = _bilinear(permute(source, (1, 2, 0, 3, 4)), points)
    if use_mask:
        samples = weighted(samples, [by_tap(mask, 1, "mask")])

    samples = reshape(buffered(samples), (batch, *sizes, taps, groups, width))
    rows = merge(permute(samples, (4, 0, 1, 2, 3, 5)), 1, 3, 2)
    filters = reshape(widened(weight), (groups, outputs // groups, width, taps))
    y = matmul(rows, merge(permute(filters, (0, 3, 2, 1)), 1, 2, 1))
    y = add(y, reshape(widened(bias), (groups, 1, outputs // groups)))
    y = permute(reshape(y, (groups, batch, *sizes, outputs // groups)), (1, 0, 4, 2, 3))
    return cast(merge(y, 1, 2, 1, 1), x.dtype)


def _bilinear(source: Tensor, points: list[Tensor]) -> Tensor:
    """Samples [H, W, batch, group, channel] at rows and columns [batch, ..., group, 1], with zeros
    outside."""
    sizes: tuple[Size, ...] = source.shape[:2]
    source = reshape(source, (*source.shape[:3], *[1] * (points[0].rank - 3), *source.shape[3:]))
    terms = []
    for corner in itertools.product((0, 1), repeat=2):
        indices = [
            integers(f"sample_index(floor(a) + {side}.0, b)", point, fill(size, DType.FLOAT32))
            for point, side, size in zip(points, corner, sizes)
        ]
        weights = [
            compute(f"linear_weight(a - floor(a) - {side}.0)", point, cheap=True)
            for point, side in zip(points, corner)
        ]
        values = take(source, *(integers("max(a, 0)", index) for index in indices))
        values = where_inside(values, [flags("a >= 0", index) for index in indices])
        terms.append(weighted(values, weights))
    return compute("a + b + c + d", *terms)
