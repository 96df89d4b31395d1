"""Transposed convolution, through ordinary ones that never multiply an inserted zero."""

from collections.abc import Sequence

from delegate.ops.addressing import flat, trailed
from delegate.ops.binary import add
from delegate.ops.casts import cast
from delegate.ops.convolution import convolve
from delegate.ops.core.build import pad
from delegate.ops.core.registry import op
from delegate.ops.core.sizes import Size, all_of, ceil_div, lowest, product
from delegate.ops.core.tensor import Tensor
from delegate.ops.core.tracing import fixed, need, need_equal
from delegate.ops.core.view import (
    expand,
    merge,
    narrow,
    permute,
    reshape,
    restride,
    unsqueeze,
)
from delegate.ops.windows import PerAxis, Window, overlap_add, per_axis, windows


def _by_phases(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    axes: Sequence[Window],
    extras: Sequence[int],
    sizes: Sequence[Size],
) -> Tensor:
    """Outputs that lie a stride apart use the same weights. One convolution computes each such
    phase as channels of its own, and a view interleaves them."""
    rank, (groups, inputs, outputs) = len(axes), weight.shape[:3]
    strides = [window.stride for window in axes]
    taps = [window.kernel // window.stride for window in axes]
    for dim, count, stride in reversed(list(zip(range(3, weight.rank), taps, strides))):
        weight = restride(weight, dim, (count - 1) * stride, (count, -stride), (stride, 1))
    weight = permute(weight, [0, *range(4, weight.rank, 2), 2, 1, *range(3, weight.rank, 2)])
    weight = reshape(weight, (groups * product(strides) * outputs, inputs, *taps))
    if bias is not None:
        bias = flat(
            expand(reshape(bias, (groups, 1, outputs)), (groups, product(strides), outputs))
        )

    margins = [
        (
            (w.span - 1) // w.stride - w.padding // w.stride,
            ceil_div(w.span - w.stride - w.padding + extra, w.stride),
        )
        for w, extra in zip(axes, extras)
    ]
    if any(lowest(margin) < 0 for pair in margins for margin in pair):
        x, margins = pad(x, [(0, 0), (0, 0), *margins]), [(0, 0)] * rank
    dilation = [window.dilation for window in axes]
    phases = convolve(x, weight, bias, [1] * rank, margins, dilation, groups)

    phases = reshape(phases, (x.shape[0], groups, *strides, outputs, *phases.shape[2:]))
    pairs = [dim for axis in range(rank) for dim in (3 + rank + axis, 2 + axis)]
    result = merge(permute(phases, [0, 1, 2 + rank, *pairs]), 1, 2, *[2] * rank)
    for dim, (window, size) in enumerate(zip(axes, sizes), 2):
        result = narrow(result, dim, window.padding % window.stride, size)
    return result


def _by_patches(
    x: Tensor, weight: Tensor, bias: Tensor | None, axes: Sequence[Window], sizes: Sequence[Size]
) -> Tensor:
    """A pointwise convolution gives each input's patch, and the outputs gather from those."""
    rank, (groups, inputs, outputs), kernel = len(axes), weight.shape[:3], weight.shape[3:]
    weight = permute(weight, [0, *range(3, weight.rank), 2, 1])
    weight = reshape(weight, (groups * product(kernel) * outputs, inputs, *[1] * rank))
    patches = convolve(x, weight, None, [1] * rank, [0] * rank, [1] * rank, groups)
    patches = reshape(patches, (x.shape[0], groups, *kernel, outputs, *x.shape[2:]))
    patches = permute(patches, [0, 1, *range(2 + rank, patches.rank), *range(2, 2 + rank)])
    result = merge(overlap_add(patches, axes, sizes), 1, 2, *[1] * rank)
    return cast(result if bias is None else add(result, trailed(bias, rank)), x.dtype)


def transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: PerAxis,
    padding: PerAxis,
    output_padding: PerAxis,
    dilation: PerAxis,
    groups: int,
) -> Tensor:
    """`weight` is [inputs, outputs / groups, *kernel]; `x` may lack the batch dim."""
    rank = weight.rank - 2
    need(rank in (1, 2, 3) and x.rank - rank in (1, 2), "cannot convolve {} with {}", x, weight)
    if x.rank == rank + 1:
        batched = unsqueeze(x, 0)
        result = transposed(
            batched, weight, bias, stride, padding, output_padding, dilation, groups
        )
        return reshape(result, result.shape[1:])
    inputs, outputs, *kernel = (fixed(size, "the weight's shape") for size in weight.shape)
    need_equal(x.shape[1], inputs, "the input's and the weight's channels")
    need(groups > 0 and inputs % groups == 0, "{} channels do not form {} groups", inputs, groups)
    if bias is not None:
        need_equal(bias.numel, groups * outputs, "the bias's size and the output channels")
    axes = windows(rank, kernel, stride, padding, dilation)
    extras = per_axis(output_padding, rank, "output_padding")
    valid = all(0 <= extra < max(w.stride, w.dilation) for w, extra in zip(axes, extras))
    need(valid, "the output padding {} must be below the stride or the dilation", extras)
    sizes = [
        (size - 1) * w.stride + w.span - 2 * w.padding + extra
        for size, w, extra in zip(x.shape[2:], axes, extras)
    ]
    filled = all_of(*(size > 0 for size in (*x.shape[2:], *sizes)))
    need(filled, "the sizes {} are too small: they give {}", x.shape[2:], tuple(sizes))

    weight = reshape(weight, (groups, inputs // groups, outputs, *kernel))
    if all(w.stride == 1 or (w.dilation == 1 and w.kernel % w.stride == 0) for w in axes):
        return _by_phases(x, weight, bias, axes, extras, sizes)
    return _by_patches(x, weight, bias, axes, sizes)


@op("aten.conv_transpose1d.default", "aten.conv_transpose2d.input", "aten.conv_transpose3d.input")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    return transposed(x, weight, bias, stride, padding, output_padding, dilation, groups)
