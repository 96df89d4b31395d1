"""Sums, products, extrema and variances."""

from collections.abc import Sequence
from dataclasses import dataclass

from delegate.ops.aten import binary, comparisons, logical
from delegate.ops.aten.casts import cast
from delegate.ops.ir import view
from delegate.ops.ir.arguments import Ignored, ResultDType
from delegate.ops.ir.build import compute, fill
from delegate.ops.ir.layout import inverse
from delegate.ops.ir.primitives import Composite
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import Size, product
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import need, supported
from delegate.ops.kernels.reduce import Kind, Reduce, ReduceWindow, can_reduce
from delegate.schema.dtypes import DType

Dims = int | Sequence[int] | None

_LARGEST_WINDOW = 49


def axes(x: Tensor, dims: Dims) -> list[int]:
    """The dims that an argument names, in order. None and an empty list mean all."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    found = sorted(view.axis(dim, x.rank) for dim in listed)
    need(len(set(found)) == len(found), "a dim appears twice in {}", dims)
    return found if x.rank else []


def as_rows(x: Tensor, dims: Sequence[int], keep_order: bool = False) -> tuple[Tensor, list[int]]:
    """`x` as a matrix [kept dims, `dims`], each part in memory order, and the permutation used."""
    kept = [dim for dim in x.order if dim not in dims]
    order = kept + (sorted(dims) if keep_order else [dim for dim in x.order if dim in dims])
    return view.merge(view.permute(x, order), len(kept), len(dims)), order


def widened(x: Tensor) -> Tensor:
    """`x` in the dtype that it is accumulated in."""
    if x.dtype.bits >= 32:
        return x
    return cast(x, DType.FLOAT32 if x.dtype.is_float else DType.INT32)


def reduce(x: Tensor, dims: Sequence[int], kind: Kind, keepdim: bool = False) -> Tensor:
    """Reduces over `dims`, keeping the dtype. argmax and argmin give an int32 row-major position
    within `dims`: that of the first NaN, or else of the first extreme."""
    dims = axes(x, dims) if dims else []
    finds = kind.startswith("arg")
    rows, order = as_rows(widened(x), dims, keep_order=finds)
    supported(can_reduce(kind, rows.dtype), f"the {kind} of {x.dtype} values is not computed")
    dtype, n = DType.INT32 if finds else rows.dtype, rows.shape[1]
    if n == 1:
        result = fill(0, dtype, rows.shape) if finds else rows
    else:
        kernel = (
            ReduceWindow
            if isinstance(n, int) and n <= _LARGEST_WINDOW and len(dims) > 1
            else Reduce
        )
        result = Tensor(kernel(kind), (rows,), rows.shape[:1], dtype)
    result = view.reshape(result, [1 if dim in dims else x.shape[dim] for dim in order])
    result = view.permute(result, inverse(order))
    result = result if keepdim else _without(result, dims)
    return result if finds else cast(result, x.dtype)


def _count(x: Tensor, dims: Sequence[int]) -> Size:
    return product(x.shape[dim] for dim in dims)


@dataclass(frozen=True)
class Mean(Composite):
    """The mean over `dims`, with keepdim.

    With `pivoted` it sums offsets from the first element, so that equal values give exactly that
    value, and a variance of 0. An outlier in first place costs digits, but it also raises the
    deviation, against which the error is measured.
    """

    dims: tuple[int, ...]
    pivoted: bool = False

    def expand(self, result: Tensor, *args: Tensor) -> Tensor:
        x = first = args[0]
        count = _count(x, self.dims)
        if not self.pivoted or count == 0:
            return binary.div(reduce(x, self.dims, "sum", keepdim=True), fill(count, DType.FLOAT32))
        for dim in self.dims:  # a dim that proves empty gives NaN, whatever is read here
            first = view.narrow(first, dim, 0, 1)
        pivot = compute("select(0.0, a, is_finite(a))", first, cheap=True)
        return binary.add(average(binary.sub(x, pivot), self.dims), pivot)


@dataclass(frozen=True)
class Any(Composite):
    """Whether any element along `dims` is true, with keepdim."""

    dims: tuple[int, ...]

    def expand(self, result: Tensor, *args: Tensor) -> Tensor:
        return comparisons.gt(reduce(cast(args[0], DType.INT32), self.dims, "max", True), 0)


def _folded(primitive: Mean | Any, x: Tensor, keepdim: bool) -> Tensor:
    shape = tuple(1 if dim in primitive.dims else n for dim, n in enumerate(x.shape))
    y = Tensor(primitive, (x,), shape, x.dtype)
    return y if keepdim else _without(y, primitive.dims)


def _without(x: Tensor, dims: Sequence[int]) -> Tensor:
    return view.reshape(x, [n for dim, n in enumerate(x.shape) if dim not in dims])


def average(x: Tensor, dims: Sequence[int], keepdim: bool = True) -> Tensor:
    supported(can_reduce("sum", x.dtype), f"the mean of {x.dtype} values is not computed")
    return _folded(Mean(tuple(dims)), widened(x), keepdim)


@op("aten.sum.dim_IntList")
def sum_(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *rest: Ignored, dtype: ResultDType
) -> Tensor:
    if dtype is DType.BOOL:
        return any_(x, dim or None, keepdim)
    if x.dtype is DType.BOOL and dtype is DType.INT64:  # a count always fits in 32 bits
        dtype = DType.INT32
    return reduce(cast(x, dtype), axes(x, dim), "sum", keepdim)


@op("aten.sum.default")
def sum_all(x: Tensor, *rest: Ignored, dtype: ResultDType) -> Tensor:
    return sum_(x, dtype=dtype)


@op("aten.prod.dim_int")
def prod(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *rest: Ignored, dtype: ResultDType
) -> Tensor:
    return reduce(cast(x, dtype), axes(x, dim), "prod", keepdim)


@op("aten.prod.default")
def prod_all(x: Tensor, *rest: Ignored, dtype: ResultDType) -> Tensor:
    return prod(x, dtype=dtype)


@op("aten.mean.dim")
def mean(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *rest: Ignored, dtype: ResultDType
) -> Tensor:
    need(dtype.is_float or dtype.is_complex, "the mean of {} values is not defined", dtype)
    return average(cast(x, dtype), axes(x, dim), keepdim)


@op("aten.mean.default")
def mean_all(x: Tensor, *rest: Ignored, dtype: ResultDType) -> Tensor:
    return mean(x, dtype=dtype)


def _extremum(x: Tensor, dim: Dims, keepdim: bool, kind: Kind) -> Tensor:
    dims = axes(x, dim)
    need(_count(x, dims) > 0, "cannot take the {} over a dim of size 0", kind)
    return reduce(x, dims, kind, keepdim)


def _register_extrema(name: Kind, finder: Kind) -> None:
    @op(f"aten.a{name}.default", f"aten.{name}.default")
    def value(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return _extremum(x, dim, keepdim, name)

    @op(f"aten.{finder}.default")
    def position(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return _extremum(x, dim, keepdim, finder)

    @op(f"aten.{name}.dim")
    def both(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
        return value(x, dim, keepdim), position(x, dim, keepdim)


_register_extrema("max", "argmax")
_register_extrema("min", "argmin")


@op("aten.any.default", "aten.any.dim", "aten.any.dims")
def any_(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    dims = axes(x, dim) if dim != () else []  # here an empty list means none
    return _folded(Any(tuple(dims)), cast(x, DType.BOOL), keepdim)


@op("aten.all.default", "aten.all.dim", "aten.all.dims")
def all_(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return logical.logical_not(any_(logical.logical_not(x), dim, keepdim))


def moments(
    x: Tensor, dims: Sequence[int], correction: float = 0, keepdim: bool = True
) -> tuple[Tensor, Tensor]:
    """The variance, from centred values, and the mean, both in float32."""
    supported(x.dtype.is_float and x.dtype.bits <= 32, f"the variance of {x.dtype} is not computed")
    centre = _folded(Mean(tuple(dims), pivoted=True), widened(x), keepdim=True)
    centred = binary.sub(widened(x), centre)
    variance = average(binary.mul(centred, centred), dims, keepdim)
    if correction:
        count = fill(_count(x, dims), DType.FLOAT32)
        variance = compute("a * divide(b, max(b - c, 0.0))", variance, count, float(correction))
    return variance, view.reshape(centre, variance.shape)


@op("aten.var_mean.correction")
def var_mean(
    x: Tensor, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    variance, _ = moments(x, axes(x, dim), 1 if correction is None else correction, keepdim)
    return variance, average(x, axes(x, dim), keepdim)


@op("aten.var.correction")
def var(
    x: Tensor, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    return var_mean(x, dim, correction, keepdim)[0]


@op("aten.var.dim")
def var_dim(x: Tensor, dim: Dims = None, unbiased: bool = True, keepdim: bool = False) -> Tensor:
    return var(x, dim, int(unbiased), keepdim)
