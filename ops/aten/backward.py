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
    positions_in,
    spatial_sizes,
)
from delegate.ops.aten.reductions import reduce, widened
from delegate.ops.aten.scatter import scatter_add, scatter_along
from delegate.ops.aten.summing import reduce_last, where_inside
from delegate.ops.aten.transposed_convolution import transposed as convolve_transposed
from delegate.ops.aten.windows import PerAxis, Window, covering, overlap_add, slide, windows
from delegate.ops.ir.addressing import checked, count_up, flags, flat, integers, take_at, trailed
from delegate.ops.ir.arguments import Ignored, UnusedIntegers
from delegate.ops.ir.build import buffered, compute, fill, pad
from delegate.ops.ir.evaluation import evaluator
from delegate.ops.ir.layout import Shape
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import Size, equal, highest, product, round_up
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import current, fixed, need, need_equal
from delegate.ops.ir.view import expand, merge, move, narrow, permute, reshape
from delegate.ops.kernels.scatter import scatter
from delegate.schema.dtypes import DType

_FEW_ROWS = 2048  # of an embedding's table or its gradient; a product then costs little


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
    rank, batch = len(axes), x.shape[0]
    inputs, outputs = x.shape[1] // groups, grad.shape[1] // groups
    # As in the convolution, channels come last, and fill whole vectors.
    padded = round_up(inputs, 4) if groups == 1 else inputs
    x = pad(move(x, 1, -1), [*[(0, 0)] * (1 + rank), (0, padded - inputs)])
    patches = slide(move(buffered(x), -1, 1), axes)
    for dim in range(2, x.rank):  # output padding can make room for a window that was not used
        need(grad.shape[dim] <= patches.shape[dim], "the gradient {} is too large", grad)
        patches = narrow(patches, dim, 0, grad.shape[dim])
    area, kernel = product(grad.shape[2:]), patches.shape[2 + rank :]
    patches = reshape(move(patches, 1, -1), (batch, area, product(kernel), groups, padded))
    grad = reshape(move(grad, 1, -1), (batch, area, 1, groups, outputs))
    if padded == 1:  # depthwise: a matmul would have one row, and read across channels
        total = reduce(mul(widened(patches), widened(grad)), [0, 1], "sum")
        total = permute(total, [1, 2, 0])
    else:
        total = _summed_products(permute(grad, [0, 3, 4, 1, 2]), permute(patches, [0, 3, 1, 2, 4]))
    total = narrow(reshape(total, (groups * outputs, *kernel, padded)), 1 + rank, 0, inputs)
    return cast(move(total, -1, 1), x.dtype)


def _summed_products(rows: Tensor, columns: Tensor) -> Tensor:
    """The sum over the batch of rows[batch, groups, M, K, 1] @ columns[batch, groups, K, taps, C].

    The first layers have a very long K and few results. There each image has a product of its own,
    which splits K further than the matmul does, if those results are smaller than the operands.
    """
    (m, k), (taps, channels) = rows.shape[2:4], columns.shape[3:]
    margin = k * (m + channels) - m * taps * channels
    if evaluator([margin])(current().planning_values)[0] >= 0:
        each = matmul(widened(merge(rows, 1, 1, 1, 2)), merge(columns, 1, 1, 1, 2))
        return reduce(each, [0], "sum")
    return matmul(merge(move(rows, 0, 2), 1, 1, 3), merge(move(columns, 0, 1), 1, 2, 2))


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
        kernel_size: PerAxis,
        stride: PerAxis,
        padding: PerAxis,
        dilation: PerAxis,
        ceil_mode: bool,
        indices: Tensor,
    ) -> Tensor:
        """Each element gathers from the windows that chose it, which needs no atomics."""
        axes = pool_windows(rank, kernel_size, stride, padding, dilation, ceil_mode)
        lead, sizes = x.rank - rank, spatial_sizes(x, rank)
        counts = list(map(Window.count, axes, sizes))
        grad, indices = (_shaped(t, (*x.shape[:lead], *counts)) for t in (grad, indices))
        which, _, insides = covering(axes, counts, sizes)
        chosen = take_at(cast(indices, DType.INT32), lead, *which)
        is_chosen = flags("a == b", chosen, trailed(positions_in(x, rank), rank))
        terms = where_inside(widened(take_at(grad, lead, *which)), [*insides, is_chosen])
        return cast(reduce_last(terms, rank), grad.dtype)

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
    words = trailed(words, 1)
    if scale_grad_by_freq:
        return cast(scatter_along(zeros, 0, words, rows, "mean", False), grad.dtype)
    if rows.dtype is DType.FLOAT32 and min(map(highest, (num_weights, words.numel))) <= _FEW_ROWS:
        # A product would spread infinities and NaN to other rows, so those are left to the scatter.
        zeros = _summed_by_product(zeros, words, compute("select(0.0, a, is_finite(a))", rows))
        words = integers("select(b, -1, is_finite(a))", rows, words)
    return cast(scatter_along(zeros, 0, words, rows, "sum"), grad.dtype)


def _summed_by_product(zeros: Tensor, words: Tensor, rows: Tensor) -> Tensor:
    """Sums the rows of equal words. Atomics would contend, and sum in another order each time."""
    by_table = highest(zeros.shape[0]) <= highest(words.numel)
    wanted = count_up(zeros.shape[0], 1) if by_table else words
    sums = matmul(compute("f32(a == b)", wanted, flat(words), dtype=DType.FLOAT32), rows)
    return sums if by_table else scatter(zeros, [None, 1], words, sums)


def _norm_gradients(
    tensors: Sequence[Tensor],
    weight: Tensor | None,
    shape: Shape,
    spread: Sequence[int] | None,
    affine: Sequence[int],
) -> list[Tensor]:
    """The gradients of a norm's input, weight and bias, from `tensors`: (grad, x, mean, rstd).

    In `shape`, the statistics are over the dims `spread`, and the weight varies along `affine`.
    With no `spread`, they are constants like the weight. Each formula normalizes `x` anew, since a
    shared result would be stored.
    """
    dims = range(len(shape))
    shared = [dim for dim in dims if dim not in affine]

    def without(t: Tensor, absent: Sequence[int]) -> Tensor:
        return _regrouped(widened(t), [1 if dim in absent else shape[dim] for dim in dims])

    grad, x = (without(t, ()) for t in tensors[:2])
    mean, rstd = (without(t, shared if spread is None else spread) for t in tensors[2:])
    scale = fill(1.0, DType.FLOAT32) if weight is None else without(weight, shared)
    terms = [compute("(a - b) * c * d", x, mean, rstd, grad), grad]
    for_affine = [reduce(t, shared, "sum", keepdim=True) for t in terms]
    if spread is None:
        return [reshape(compute("a * b * c", grad, scale, rstd), tensors[1].shape), *for_affine]
    count = fill(product(shape[dim] for dim in spread), DType.FLOAT32)
    if list(spread) == shared:  # a batch norm, whose weight can be applied after the sums
        explained = compute("(a - b) * c * d + e", x, mean, rstd, *for_affine)
        for_x = compute("(b - a / c) * d * e", explained, grad, count, rstd, scale)
    else:
        terms = [compute("(a - b) * c * d * e", x, mean, rstd, grad, scale), mul(grad, scale)]
        sums = (reduce(t, spread, "sum", keepdim=True) for t in terms)
        explained = compute("(a - b) * c * d + e", x, mean, rstd, *sums)
        for_x = compute("(b * e - a / c) * d", explained, grad, count, rstd, scale)
    return [reshape(for_x, tensors[1].shape), *for_affine]


@op("aten.native_batch_norm_backward.default")
def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor | None,
    train: bool,
    eps: float,
    output_mask: Sequence[bool],
) -> list[Tensor | None]:
    need(x.rank >= 2, "expected a batch dim and a channel dim, but the input is {}", x)
    if not train:
        mean = running_mean
        rstd = running_variance and compute("inverseSqrt(a + b)", widened(running_variance), eps)
    need(mean is not None and rstd is not None, "the statistics are missing")
    assert mean is not None and rstd is not None
    spread = [0, *range(2, x.rank)] if train else None
    for_x, *others = _norm_gradients((grad, x, mean, rstd), weight, x.shape, spread, [1])
    return _asked([for_x, *map(flat, others)], output_mask)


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
