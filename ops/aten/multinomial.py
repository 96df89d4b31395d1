"""Drawing indices by weight."""

from delegate.ops.aten.casts import cast
from delegate.ops.aten.random import exponential, rand
from delegate.ops.aten.reductions import reduce
from delegate.ops.aten.sorting import topk
from delegate.ops.ir.addressing import clamped, flags
from delegate.ops.ir.arguments import Ignored
from delegate.ops.ir.build import compute, require
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import Size, all_of
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import need, supported
from delegate.ops.ir.view import merge, reshape
from delegate.ops.kernels.scan import scan
from delegate.ops.kernels.search import search
from delegate.schema.dtypes import DType


@op("aten.multinomial.default")
def multinomial(x: Tensor, count: Size, replacement: bool = False, *ignored: Ignored) -> Tensor:
    need(x.rank in (1, 2) and x.dtype.is_float, "expected rows of floats, found {}", x)
    need(all_of(count > 0, x.shape[-1] > 0), "cannot draw {} from {}", count, x.shape)
    supported(x.dtype.bits <= 32, "float64 weights are not summed")
    weights = merge(cast(x, DType.FLOAT32), x.rank - 1, 1)
    largest = reduce(weights, [1], "max", keepdim=True)
    valid = flags("is_finite(b) & (b > 0.0) & (a >= 0.0)", weights, largest)
    weights = require(weights, valid, "the weights must be finite, not negative and not all 0")
    weights = compute("divide(a, b)", weights, largest)
    if replacement:
        drawn = _with_replacement(weights, count)
    else:  # the exponential race: the largest weight / Exp(1) ratios are the draws
        speeds = compute("a / max(b, 1e-20)", weights, exponential(weights))
        drawn = topk(speeds, count)[1]
    return reshape(cast(drawn, DType.INT64), (*x.shape[:-1], count))


def _with_replacement(weights: Tensor, count: Size) -> Tensor:
    rows, length = weights.shape
    # Rounding in the cumulative sum must not let an index of weight 0 be drawn.
    sums = compute("select(0.0, a, b > 0.0)", scan(weights, 1, "a + b", "0.0"), weights)
    ends = scan(sums, 1, "max(a, b)", "0.0")
    total = reduce(ends, [1], "max", keepdim=True)
    points = compute("a * b", rand((rows, count), dtype=DType.FLOAT32), total)
    return clamped(search(ends, points, "b >= a"), length)
