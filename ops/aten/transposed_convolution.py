"""Transposed convolution, in two ways that never multiply an inserted zero."""

from collections.abc import Sequence

from delegate.ops.aten.binary import add
from delegate.ops.aten.casts import cast
from delegate.ops.aten.convolution import convolve, with_columns_last
from delegate.ops.aten.matmul import matmul
from delegate.ops.aten.reductions import widened
from delegate.ops.aten.windows import PerAxis, Window, overlap_add, per_axis, windows
from delegate.ops.ir.addressing import flat, trailed
from delegate.ops.ir.build import pad
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import Size, all_of, product
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import fixed, need, need_equal
from delegate.ops.ir.view import (
    expand,
    merge,
    move,
    narrow,
    permute,
    reshape,
    restride,
    unsqueeze,
)


def _sizes(weight: Tensor) -> list[int]:
    return [fixed(size, "the weight's shape") for size in weight.shape]


def _phase_margins(window: Window, extra: int) -> tuple[int, int]:
    """The padding under which a phase's convolution covers just the outputs that are kept."""
    before = (window.span - 1) // window.stride - window.padding // window.stride
    return before, (window.span - 1 - window.padding + extra) // window.stride


def _by_phases(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    axes: Sequence[Window],
    extras: Sequence[int],
    sizes: Sequence[Size],
) -> Tensor:
    """The sub-pixel method. Outputs that lie a stride apart use the same weights, and form a phase.
    One convolution computes each phase as channels of its own, and a view interleaves them."""
    rank, (groups, inputs, outputs) = len(axes), _sizes(weight)[:3]
    strides = [window.stride for window in axes]
    taps = [window.kernel // window.stride for window in axes]
    for dim, count, stride in reversed(list(zip(range(3, weight.rank), taps, strides))):
        weight = restride(weight, dim, (count - 1) * stride, (count, -stride), (stride, 1))
    weight = permute(weight, [0, *range(4, weight.rank, 2), 2, 1, *range(3, weight.rank, 2)])
    weight = reshape(weight, (groups * product(strides) * outputs, inputs, *taps))
    if bias is not None:
        bias = reshape(bias, (groups, 1, outputs))
        bias = flat(expand(bias, (groups, product(strides), outputs)))

    margins = list(map(_phase_margins, axes, extras))
    if min(map(min, margins)) < 0:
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
    """The col2im method: a matmul gives each input's patch, and the outputs gather from those."""
    rank, (groups, inputs, outputs, *kernel) = len(axes), _sizes(weight)
    rows = reshape(widened(x), (x.shape[0], groups, inputs, product(x.shape[2:])))
    rows = merge(permute(rows, [1, 0, 3, 2]), 1, 2, 1)
    patches = matmul(rows, merge(move(with_columns_last(weight, 2), 2, -1), 1, 1, 1 + rank))
    patches = reshape(patches, (groups, x.shape[0], *x.shape[2:], *kernel, outputs))
    patches = permute(patches, [1, 0, patches.rank - 1, *range(2, patches.rank - 1)])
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
        x = unsqueeze(x, 0)
        result = transposed(x, weight, bias, stride, padding, output_padding, dilation, groups)
        return reshape(result, result.shape[1:])
    inputs, outputs, *kernel = _sizes(weight)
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
    even = all(w.stride == 1 or (w.dilation == 1 and w.kernel % w.stride == 0) for w in axes)
    if even and x.dtype.is_float:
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
