"""Distances between rows. The differences are summed as they are formed, and never stored."""

import math

from delegate.ops.aten.casts import cast
from delegate.ops.aten.reductions import widened
from delegate.ops.aten.summing import reduce_last
from delegate.ops.ir.addressing import count_up, integers, take_at
from delegate.ops.ir.arguments import UnusedIntegers
from delegate.ops.ir.build import compute, fill
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import maximum
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import need, need_equal
from delegate.ops.ir.view import unsqueeze
from delegate.ops.kernels.search import owners

# For each order p: the WGSL of one addend, and of the root that is taken of the sum.
_PLAIN_NORMS = {
    0.0: ("keep_nan(a, f32(!is_zero(a)))", "a"),
    1.0: ("a", "a"),
    2.0: ("a * a", "safe_sqrt(a)"),
}


def _distance(a: Tensor, b: Tensor, p: float) -> Tensor:
    need(a.dtype.is_float and a.dtype is b.dtype, "cannot measure between {} and {}", a, b)
    need(p >= 0, "argument 'p' must not be negative, but it is {}", p)
    gap = compute("abs(a - b)", widened(a), widened(b))
    if gap.shape[-1] == 0:
        return fill(0, a.dtype, gap.shape[:-1])
    if p == math.inf:
        return cast(reduce_last(gap, 1, "max"), a.dtype)
    term, root = _PLAIN_NORMS.get(p, ("safe_pow(a, b)", "safe_pow(a, 1.0 / b)"))
    return cast(compute(root, reduce_last(compute(term, gap, p), 1), p), a.dtype)


@op("aten._cdist_forward.default", "aten.cdist.default")
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: UnusedIntegers = None) -> Tensor:
    need(min(x1.rank, x2.rank) >= 2, "expected matrices, found {} and {}", x1, x2)
    need_equal(x1.shape[-1], x2.shape[-1], "the lengths of the rows")
    return _distance(unsqueeze(x1, -2), unsqueeze(x2, -3), p)


@op("aten._pdist_forward.default")
def pdist(x: Tensor, p: float = 2.0) -> Tensor:
    need(x.rank == 2, "expected a matrix, found {}", x)
    rows = x.shape[0]
    pair = count_up(rows * maximum(rows - 1, 0) // 2)
    # The position at which row `a`'s pairs end. Each row is paired with every later one.
    end = "i32(u32(a + 1) * u32(2 * b - 2 - a) / 2u)"
    first = owners(integers(end, count_up(rows), rows), pair)
    second = integers(f"c - {end} + b", first, rows, pair)
    return _distance(take_at(x, 0, first), take_at(x, 0, second), p)
