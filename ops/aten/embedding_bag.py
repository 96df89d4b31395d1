"""Sums, means and maxima over bags of embeddings."""

from delegate.ops.aten.binary import mul
from delegate.ops.aten.casts import cast
from delegate.ops.aten.reductions import widened
from delegate.ops.aten.scatter import scatter_along
from delegate.ops.aten.summing import where_inside
from delegate.ops.ir.addressing import checked, count_up, flags, integers, take_at, trailed
from delegate.ops.ir.arguments import Ignored
from delegate.ops.ir.build import fill, require
from delegate.ops.ir.registry import op
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import need, need_equal
from delegate.ops.kernels.search import owners

_KINDS = {0: "sum", 1: "mean", 2: "amax"}


@op("aten._embedding_bag.default", "aten._embedding_bag_forward_only.default")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: Ignored = None,
    mode: int = 0,
    sparse: Ignored = None,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, None, None, None]:
    """Only the first result is computed. The others serve the backward pass."""
    ranks = (weight.rank, indices.rank, offsets.rank)
    need(ranks == (2, 1, 1), "expected a matrix and two vectors, found the ranks {}", ranks)
    need(mode in _KINDS, "there is no mode {}", mode)
    bags = offsets.numel - include_last_offset
    need(bags >= 0, "the offsets must hold the last bag's end")
    starts = checked(offsets, indices.numel + 1, problem="offset {} is out of range")
    position = count_up(offsets.numel)
    previous = take_at(starts, 0, integers("max(a - 1, 0)", position))
    ordered = flags("select(a >= b, a == 0, c == 0)", starts, previous, position)
    starts = require(starts, ordered, "offsets must rise from 0, but one is {}")

    words = checked(indices, weight.shape[0])
    rows = widened(take_at(weight, 0, words))
    if per_sample_weights is not None:
        need(per_sample_weights.rank == 1, "the sample weights must be a vector")
        need_equal(per_sample_weights.numel, indices.numel, "the numbers of weights and indices")
        rows = mul(rows, trailed(per_sample_weights, 1))
    begun = owners(starts, count_up(indices.numel))
    # Indices past the last offset still belong to the last bag, but PyTorch's plain sum skips them.
    if include_last_offset and _KINDS[mode] != "amax" and padding_idx < 0:
        rows = where_inside(rows, [trailed(flags("b >= a", begun, bags), 1)])
    bag = integers("select(min(a, d) - 1, -1, b == c)", begun, words, padding_idx, bags)
    empty = fill(0, rows.dtype, (bags, weight.shape[1]))
    result = scatter_along(empty, 0, trailed(bag, 1), rows, _KINDS[mode], include_self=mode == 0)
    return cast(result, weight.dtype), None, None, None
