"""Histograms, and the distinct values of a tensor."""

from delegate.ops.aten.casts import cast
from delegate.ops.aten.comparisons import ne
from delegate.ops.aten.masks import positions_of, running_count
from delegate.ops.aten.reductions import reduce, widened
from delegate.ops.aten.sorting import sort
from delegate.ops.ir.addressing import checked, count_up, flags, flat, integers, take_at
from delegate.ops.ir.arguments import Ignored
from delegate.ops.ir.build import compute, fill, pad, read_integer
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import LARGEST_SIZE, Size, maximum
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import need, need_equal, supported
from delegate.ops.ir.view import reshape
from delegate.ops.kernels.scatter import scatter
from delegate.schema.dtypes import DType


def _tally(bins: Tensor, count: Size, weights: Tensor | None = None) -> Tensor:
    """The sum of the weights, or the number of elements, in each bin; bin -1 is left out."""
    values = fill(1, DType.INT32, bins.shape) if weights is None else weights
    return scatter(fill(0, values.dtype, [count]), [None], bins, values, "a + b")


@op("aten.bincount.default")
def bincount(x: Tensor, weights: Tensor | None = None, minlength: Size = 0) -> Tensor:
    need(x.rank == 1 and x.dtype.is_integer, "expected a vector of integers, found {}", x)
    if weights is not None:
        supported(weights.dtype is DType.FLOAT32, "the result would be float64")
        need_equal(weights.numel, x.numel, "the numbers of weights and values")
        weights = reshape(weights, x.shape)
    bins = checked(widened(x), LARGEST_SIZE, problem="cannot count the value {}")
    ends = pad(integers("a + 1", bins), [(1, 0)])
    needed = read_integer(reduce(ends, [0], "max"), 0, LARGEST_SIZE, 1)
    return _tally(bins, maximum(needed, minlength), weights)


@op("aten.histc.default")
def histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    need(bins > 0 and low <= high, "cannot cut [{}, {}] into {} bins", low, high, bins)
    if x.dtype is DType.FLOAT32 and low == high and bins == 1:  # the range is then the values' own
        return _tally(integers("select(-1, 0, a)", flags("is_finite(a)", flat(x))), bins)
    supported(x.dtype is DType.FLOAT32 and low != high, "needs float32 values and a given range")
    value, start, end = flat(x), float(low), float(high)
    inside = flags("is_finite(a) & (a >= b) & (c >= a)", value, start, end)
    code = "select(-1, min(i32(divide((a - b) * f32(d), c - b)), d - 1), e)"
    return _tally(compute(code, value, start, end, bins, inside, dtype=DType.INT32), bins)


def _runs(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The runs of equal values in a vector: their values, each element's run, their lengths."""
    previous = take_at(x, 0, integers("max(a - 1, 0)", count_up(x.numel)))
    begins = flags("a | (b == 0)", ne(x, previous), count_up(x.numel))
    starts = positions_of(begins)
    run = integers("a - 1", running_count(begins))
    return take_at(x, 0, starts), run, _tally(run, starts.numel)


def _if(wanted: bool, result: Tensor) -> Tensor:
    return result if wanted else fill(0, DType.INT64, [0])


@op("aten.unique_consecutive.default")
def unique_consecutive(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    supported(dim is None or (dim, x.rank) == (0, 1), "cannot compare whole slices")
    values, run, lengths = _runs(flat(x))
    return values, _if(return_inverse, reshape(run, x.shape)), _if(return_counts, lengths)


@op("aten._unique2.default")
def unique(
    x: Tensor, in_order: Ignored = None, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    ordered, origins = sort(flat(x))
    values, run, lengths = _runs(ordered)
    inverse = scatter(fill(0, DType.INT32, run.shape), [None], cast(origins, DType.INT32), run)
    return values, _if(return_inverse, reshape(inverse, x.shape)), _if(return_counts, lengths)
