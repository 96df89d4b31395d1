"""The backward ops of Core ATen, as compositions of forward ones."""

from collections.abc import Sequence

from delegate.ops.aten.binary import div, mul
from delegate.ops.aten.casts import cast
from delegate.ops.aten.convolution import convolve
from delegate.ops.aten.matmul import matmul
from delegate.ops.aten.pooling import (
    adaptive_divisors,
    adaptive_patches,
    average_divisors,
    pool_windows,
    spatial_sizes,
)
from delegate.ops.aten.reductions import reduce, widened
from delegate.ops.aten.scatter import scatter_add, scatter_along
from delegate.ops.aten.summing import reduce_last
from delegate.ops.aten.transposed_convolution import transposed as convolve_transposed
from delegate.ops.aten.windows import PerAxis, Window, overlap_add, slide, windows
from delegate.ops.ir.addressing import checked, flat, integers, trailed
from delegate.ops.ir.arguments import Ignored, UnusedIntegers
from delegate.ops.ir.build import compute, fill
from delegate.ops.ir.layout import Shape
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import Size, equal, product
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import fixed, need, need_equal
from delegate.ops.ir.view import expand, merge, narrow, permute, reshape
from delegate.schema.dtypes import DType


def _shaped(grad: Tensor, shape: Sequence[Size]) -> Tensor:
    need(grad.rank == len(shape), "expected a gradient of shape {}, found {}", tuple(shape), grad)
    for size, wanted in zip(grad.shape, shape):
        need_equal(size, wanted, "the sizes of the gradient and the result")
    return reshape(grad, shape)


def _regrouped(x: Tensor, shape: Sequence[Size]) -> Tensor:
    need(equal(x.numel, product(shape)), "cannot view {} as {}", x, tuple(shape))
    return reshape(x, shape)


def _asked(gradients: Sequence[Tensor], mask: Sequence[bool]) -> list[Tensor | None]:
    need(len(mask) == len(gradients), "the output mask must have {} items", len(gradients))
    return [gradient if wanted else None for gradient, wanted in zip(gradients, mask)]


def _weight_gradient(x: Tensor, grad: Tensor, axes: Sequence[Window], groups: int) -> Tensor:
    """The weight gradient of the convolution from `x` to the shape of `grad`."""
    rank, (batch, inputs), outputs = len(axes), x.shape[:2], grad.shape[1]
    patches = slide(x, axes)
    for dim in range(2, x.rank):  # output padding can make room for a window that was not used
        need(grad.shape[dim] <= patches.shape[dim], "the gradient {} is too large", grad)
        patches = narrow(patches, dim, 0, grad.shape[dim])
    patches = reshape(patches, (batch, groups, inputs // groups, *patches.shape[2:]))
    order = [1, 0, *range(3, 3 + rank), 2, *range(3 + rank, patches.rank)]
    rows = reshape(grad, (batch, groups, outputs // groups, product(grad.shape[2:])))
    return matmul(
        merge(permute(rows, [1, 2, 0, 3]), 1, 1, 2),
        merge(permute(patches, order), 1, 1 + rank, 1 + rank),
    )


@op("aten.convolution_backward.default")
def convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: UnusedIntegers,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    transposed: bool,
    output_padding: UnusedIntegers,
    groups: int,
    output_mask: Sequence[bool],
) -> list[Tensor | None]:
    need(grad.rank == x.rank == weight.rank > 2, "{}, {} and {} need one rank", grad, x, weight)
    kernel = [fixed(size, "the weight's shape") for size in weight.shape[2:]]
    axes = windows(len(kernel), kernel, stride, padding, dilation)
    strides = [window.stride for window in axes]
    paddings, dilations = [w.padding for w in axes], [w.dilation for w in axes]
    if transposed:
        for_x = convolve(grad, weight, None, strides, paddings, dilations, groups)
    else:  # the largest output padding covers any input size; the rest is cut off below
        extras = [step - 1 for step in strides]
        for_x = convolve_transposed(
            grad, weight, None, strides, paddings, extras, dilations, groups
        )
    for dim, size in enumerate(x.shape[2:], 2):
        need(size <= for_x.shape[dim], "the gradient {} is too small for {}", grad, x)
        for_x = narrow(for_x, dim, 0, size)
    for_x = _shaped(for_x, x.shape)
    source, result = (grad, x) if transposed else (x, grad)
    for_weight = reshape(_weight_gradient(source, result, axes, groups), weight.shape)
    for_bias = reduce(widened(grad), [0, *range(2, grad.rank)], "sum")
    return _asked([for_x, for_weight, cast(for_bias, grad.dtype)], output_mask)


def _register(rank: int) -> None:
    @op(f"aten.adaptive_max_pool{rank}d_backward.default")
    def to_maxima(grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
        lead, area = x.rank - rank, product(spatial_sizes(x, rank))
        need(indices.rank == x.rank, "the indices {} do not have the rank of {}", indices, x)
        grad = _shaped(grad, (*x.shape[:lead], *indices.shape[lead:]))
        zeros = fill(0, grad.dtype, (product(x.shape[:lead]), area))
        places, values = (merge(t, lead, rank) for t in (_shaped(indices, grad.shape), grad))
        return reshape(scatter_add(zeros, 1, places, values), x.shape)

    @op(f"aten.max_pool{rank}d_with_indices_backward.default")
    def max_pool_backward(
        grad: Tensor,
        x: Tensor,
        kernel_size: UnusedIntegers,
        stride: UnusedIntegers,
        padding: UnusedIntegers,
        dilation: UnusedIntegers,
        ceil_mode: Ignored,
        indices: Tensor,
    ) -> Tensor:
        return to_maxima(grad, x, indices)

    @op(f"aten.avg_pool{rank}d_backward.default")
    def avg_pool_backward(
        grad: Tensor,
        x: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis,
        padding: PerAxis,
        ceil_mode: bool,
        count_include_pad: bool,
        divisor_override: int | None,
    ) -> Tensor:
        axes = pool_windows(rank, kernel_size, stride, padding, 1, ceil_mode)
        sizes = spatial_sizes(x, rank)
        grad = _shaped(grad, (*x.shape[:-rank], *map(Window.count, axes, sizes)))
        shares = div(
            widened(grad), average_divisors(axes, sizes, count_include_pad, divisor_override)
        )
        patches = expand(trailed(shares, rank), (*grad.shape, *(w.kernel for w in axes)))
        return cast(overlap_add(patches, axes, sizes), grad.dtype)

    @op(f"aten._adaptive_avg_pool{rank}d_backward.default")
    def adaptive_avg_pool_backward(grad: Tensor, x: Tensor) -> Tensor:
        """The windows that cover an input element form its window in the reverse pooling."""
        sizes, counts = spatial_sizes(x, rank), spatial_sizes(grad, rank)
        grad = _shaped(grad, (*x.shape[:-rank], *counts))
        shares = div(widened(grad), adaptive_divisors(sizes, counts))
        return cast(reduce_last(adaptive_patches(shares, sizes, 0), rank), grad.dtype)


_register(2)
_register(3)


@op("aten.embedding_dense_backward.default")
def embedding_dense_backward(
    grad: Tensor, indices: Tensor, num_weights: Size, padding_idx: Size, scale_grad_by_freq: bool
) -> Tensor:
    need(grad.rank > 0 and num_weights >= 0, "cannot spread {} over {} rows", grad, num_weights)
    rows = merge(widened(_shaped(grad, (*indices.shape, grad.shape[-1]))), indices.rank, 1)
    words = integers("select(a, -1, a == b)", checked(flat(indices), num_weights), padding_idx)
    zeros = fill(0, rows.dtype, (num_weights, rows.shape[1]))
    kind = "mean" if scale_grad_by_freq else "sum"
    return cast(scatter_along(zeros, 0, trailed(words, 1), rows, kind, kind == "sum"), grad.dtype)


def _norm_gradients(
    tensors: Sequence[Tensor],
    weight: Tensor | None,
    shape: Shape,
    spread: Sequence[int],
    affine: Sequence[int],
) -> list[Tensor]:
    """The gradients of a norm's input, weight and bias, from `tensors`: (grad, x, mean, rstd).

    In `shape`, the statistics are over the dims `spread`, and the weight varies along `affine`.
    """
    dims = range(len(shape))
    grad, x = (_regrouped(widened(t), shape) for t in tensors[:2])
    groups = [1 if dim in spread else shape[dim] for dim in dims]
    mean, rstd = (_regrouped(widened(t), groups) for t in tensors[2:])
    normal = compute("(a - b) * c", x, mean, rstd)
    scaled = grad
    if weight is not None:
        scaled = mul(grad, _regrouped(weight, [shape[d] if d in affine else 1 for d in dims]))
    count = fill(product(shape[dim] for dim in spread), DType.FLOAT32)
    sums = (reduce(t, spread, "sum", keepdim=True) for t in (scaled, mul(scaled, normal)))
    for_x = compute("(a - (d + b * e) / f) * c", scaled, normal, rstd, *sums, count)
    shared = [dim for dim in dims if dim not in affine]
    for_affine = (reduce(t, shared, "sum") for t in (mul(grad, normal), grad))
    return [reshape(for_x, tensors[1].shape), *for_affine]


@op("aten.native_layer_norm_backward.default")
def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    normalized_shape: Sequence[Size],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Ignored,
    output_mask: Sequence[bool],
) -> list[Tensor | None]:
    shape = (product(x.shape[: -len(normalized_shape)]), product(normalized_shape))
    for_x, *others = _norm_gradients((grad, x, mean, rstd), weight, shape, [1], [1])
    return _asked([for_x, *(reshape(t, normalized_shape) for t in others)], output_mask)


@op("aten.native_group_norm_backward.default")
def group_norm_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    batch: Size,
    channels: Size,
    area: Size,
    groups: int,
    output_mask: Sequence[bool],
) -> list[Tensor | None]:
    need(groups > 0, "the number of groups must be positive, but it is {}", groups)
    shape = (batch, groups, channels // groups, area)
    for_x, *others = _norm_gradients((grad, x, mean, rstd), weight, shape, [2, 3], [1, 2])
    return _asked([for_x, *(reshape(t, [channels]) for t in others)], output_mask)
