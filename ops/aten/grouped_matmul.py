"""The product of a mixture of experts: each run of rows is multiplied by its own matrix."""

from delegate.ops.aten.casts import cast
from delegate.ops.aten.logical import where
from delegate.ops.aten.matmul import product_of
from delegate.ops.ir.addressing import checked, clamped, count_up, flags, integers, take_at, trailed
from delegate.ops.ir.arguments import Ignored, ResultDType
from delegate.ops.ir.build import buffered, inline, pad, require
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import maximum, minimum
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import fixed, need, need_equal, supported
from delegate.ops.ir.view import merge, narrow
from delegate.ops.kernels.scan import scan
from delegate.ops.kernels.search import owners

_MOST_BLOCK_ROWS = 64


@op("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")
def grouped_matmul(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    bias: Tensor | None = None,
    *ignored: Ignored,
    dtype: ResultDType,
) -> Tensor:
    """Cuts the runs into blocks of equal height, which make one batched product.

    `offsets` are where the runs end. Rows after the last run give zeros.
    """
    is_grouped = (x.rank, weight.rank) == (2, 3) and offsets is not None and bias is None
    supported(is_grouped, "needs a matrix, a stack of matrices, offsets and no bias")
    supported(x.dtype.is_float and x.dtype.bits <= 32, f"it is not computed in {x.dtype}")
    assert offsets is not None
    rows, groups = x.shape[0], fixed(weight.shape[0], "the number of groups")
    need(groups > 0 and offsets.rank == 1, "cannot cut {} groups at {}", groups, offsets)
    need(weight.dtype is x.dtype, "cannot multiply {} by {}", x, weight)
    need_equal(offsets.numel, groups, "the numbers of offsets and matrices")
    need_equal(x.shape[1], weight.shape[1], "the inner sizes")

    ends = checked(offsets, rows + 1, problem="the offset {} is out of range")
    starts = _shifted(ends)
    ends = require(ends, flags("a >= b", ends, starts), "the offset {} is below the one before it")
    height = maximum(minimum(rows // groups, _MOST_BLOCK_ROWS), 1)
    block_ends = scan(
        integers("(max(a - b, 0) + c - 1) / c", ends, starts, height), 0, "a + b", "0"
    )
    # How far each run moves when all those before it are filled up to whole blocks.
    shift = buffered(integers("a * b - c", _shifted(block_ends), height, starts))

    blocks = minimum(rows // height + groups, rows)
    group = buffered(clamped(owners(block_ends, count_up(blocks)), groups))
    first = integers("a * b - c", count_up(blocks), height, take_at(shift, 0, group))
    source = clamped(integers("a + b", trailed(first, 1), count_up(height)), rows)
    matrices = inline(take_at(buffered(weight, half_storage=True), 0, group))
    products = merge(product_of(buffered(take_at(x, 0, source)), matrices), 2, 1)

    run = owners(ends, count_up(rows))
    place = integers("a + b", count_up(rows), take_at(shift, 0, clamped(run, groups)))
    result = take_at(products, 0, clamped(place, products.shape[0]))
    return cast(where(trailed(flags("b > a", run, groups), 1), result, 0.0), dtype)


def _shifted(ends: Tensor) -> Tensor:
    return narrow(pad(ends, [(1, 0)]), 0, 0, ends.numel)
