"""Ops that write through index tensors. Of several plain writes to one place, the last wins."""

from collections.abc import Sequence

from delegate.ops.aten.binary import add, div, mul
from delegate.ops.aten.casts import cast
from delegate.ops.aten.division import floor_divide
from delegate.ops.aten.indexing import corner, fitted_mask, is_mask, subscripts
from delegate.ops.aten.logical import where
from delegate.ops.aten.reductions import reduce, widened
from delegate.ops.aten.summing import extreme
from delegate.ops.ir.addressing import (
    at_least_1d,
    checked,
    count_up,
    flags,
    flat,
    integers,
    linear_index,
    take_along,
    take_at,
    trailed,
)
from delegate.ops.ir.build import compute, fill, filled_with, pad
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import Size, product
from delegate.ops.ir.tensor import Operand, Scalar, Tensor
from delegate.ops.ir.tracing import need, need_equal, supported
from delegate.ops.ir.view import axis, broadcast_shape, expand, reshape, unsqueeze
from delegate.ops.kernels.scatter import scatter
from delegate.schema.dtypes import DType

# For each dim of the target: the dim of the values with the same coordinate, or None if indexed.
Follows = Sequence[int | None]

_UPDATES = {
    DType.FLOAT32: {
        "sum": "a + b",
        "prod": "a * b",
        "amax": "nan_max(a, b)",
        "amin": "nan_min(a, b)",
    },
    DType.INT32: {"sum": "a + b", "prod": "a * b", "amax": "max(a, b)", "amin": "min(a, b)"},
    DType.INT64: {"sum": "i64_add(a, b)"},
}
_OLD_NAMES = {"add": "sum", "multiply": "prod"}


def _overwrite(x: Tensor, follows: Follows, index: Tensor, values: Tensor) -> Tensor:
    """A scatter in which the last of several writers wins. `index` has the rank of `values`."""
    writers = product(size for dim, size in enumerate(values.shape) if dim not in follows)
    if writers != 1 and filled_with(values) is None:
        # An atomic max over the writers' positions finds the last writer of each place.
        lanes = [size if dim in follows else 1 for dim, size in enumerate(index.shape)]
        places = product(size for size, followed in zip(x.shape, follows) if followed is None)
        lane = reshape(count_up(product(lanes)), lanes)
        slot = integers("a + b * c", index, lane, places)
        writer = reshape(count_up(index.numel), index.shape)
        votes = fill(0, DType.INT32, [places * lane.numel])
        last = take_at(scatter(votes, [None], slot, writer, "max(a, b)"), 0, slot)
        index = integers("select(-1, a, b == c)", index, last, writer)
    return scatter(x, follows, index, values)


def _accumulate(x: Tensor, follows: Follows, index: Tensor, values: Tensor, kind: str) -> Tensor:
    wide = widened(x)
    supported(wide.dtype in _UPDATES, f"the {kind} of {x.dtype} values is not computed")
    result = scatter(wide, follows, index, widened(values), _UPDATES[wide.dtype][kind])
    return cast(result, x.dtype)


def _along(dim: int, rank: int) -> Follows:
    return [None if other == dim else other for other in range(rank)]


def _int64_extremes(x: Tensor, dim: int, index: Tensor, values: Tensor, kind: str) -> Tensor:
    """amax or amin of int64 with 32-bit atomics: the high words first, then the winners' low
    words."""
    follows = _along(dim, x.rank)
    high, low = "bitcast<i32>(a.y)", "bitcast<i32>(a.x ^ SIGN_BIT)"
    highs = _accumulate(integers(high, x), follows, index, integers(high, values), kind)
    met = take_along(corner(highs, values.shape, but=dim), dim, index)
    code, loser = f"select(c, {low}, {high} == b)", extreme(DType.INT32, kind == "amin")
    lows = _accumulate(
        integers(code, x, highs, loser), follows, index, integers(code, values, met, loser), kind
    )
    return compute("vec2u(bitcast<u32>(a) ^ SIGN_BIT, bitcast<u32>(b))", lows, highs, dtype=x.dtype)


def _int64_products(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    """A product of int64 by a reduction over each whole line, as no atomic multiplies 64 bits."""
    place = count_up(x.shape[dim], x.rank - dim)
    factors = where(flags("a == b", unsqueeze(index, dim), place), unsqueeze(values, dim), 1)
    products = reduce(factors, [dim + 1], "prod")
    return mul(x, pad(products, [(0, n - m) for n, m in zip(x.shape, products.shape)], 1))


def scatter_along(
    x: Tensor, dim: int, index: Tensor, values: Tensor, kind: str | None, include_self: bool = True
) -> Tensor:
    """Writes or reduces `values` into `x` at the safe `index` along `dim`; all have one rank."""
    need(values.dtype is x.dtype, "the source must be {}, but it is {}", x.dtype, values.dtype)
    follows = _along(dim, x.rank)
    if kind is None:
        return _overwrite(x, follows, index, values)
    if kind == "mean":
        supported(x.dtype is not DType.BOOL, "cannot average bools")
        total = scatter_along(x, dim, index, values, "sum", include_self)
        ones = fill(1, DType.INT32, values.shape)
        count = scatter_along(fill(include_self, DType.INT32, x.shape), dim, index, ones, "sum")
        count = integers("max(a, 1)", count)
        return cast((div if x.dtype.is_float else floor_divide)(total, count), x.dtype)
    need(kind in _UPDATES[DType.INT32], "there is no reduction {!r}", kind)
    if not include_self:
        identity = {"sum": 0, "prod": 1}.get(kind, extreme(x.dtype, kind == "amin"))
        x = scatter(x, follows, index, fill(identity, x.dtype, values.shape))
    if x.dtype is not DType.INT64 or kind == "sum":
        return _accumulate(x, follows, index, values, kind)
    if kind == "prod":
        return _int64_products(x, dim, index, values)
    return _int64_extremes(x, dim, index, values, kind)


@op("aten.scatter_reduce.two")
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Operand, kind: str | None, include_self: bool = True
) -> Tensor:
    dim = axis(dim, x.rank)
    if index.numel == 0:
        return x
    target, index = at_least_1d(x), at_least_1d(index)
    corner(target, index.shape, but=dim)
    if isinstance(source, Tensor):
        values = corner(at_least_1d(source), index.shape)
    else:
        values = fill(source, x.dtype, index.shape)
    index = checked(index, target.shape[dim])
    return reshape(scatter_along(target, dim, index, values, kind, include_self), x.shape)


@op(*(f"aten.scatter.{form}" for form in ("src", "value", "reduce", "value_reduce")))
def scatter_(
    x: Tensor, dim: int, index: Tensor, source: Operand, kind: str | None = None
) -> Tensor:
    return scatter_reduce(x, dim, index, source, kind and _OLD_NAMES.get(kind, kind))


@op("aten.scatter_add.default")
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter_reduce(x, dim, index, source, "sum")


def _write_slices(
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    kind: str | None,
    include_self: bool = True,
    wraps: bool = False,
) -> Tensor:
    need(index.rank <= 1, "the index must be a vector, but it is {}", index)
    dim = axis(dim, x.rank)
    target, source = at_least_1d(x), at_least_1d(source)
    need(source.rank == target.rank, "the source {} does not have the rank of {}", source, x)
    shape = [index.numel if d == dim else size for d, size in enumerate(target.shape)]
    for size, wanted in zip(source.shape, shape):
        need_equal(size, wanted, "the sizes of the source and of the indexed slices")
    index = reshape(index, [size if d == dim else 1 for d, size in enumerate(shape)])
    index = checked(index, target.shape[dim], wraps)
    result = scatter_along(target, dim, index, reshape(source, shape), kind, include_self)
    return reshape(result, x.shape)


@op("aten.index_reduce.default")
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, kind: str, include_self: bool = True
) -> Tensor:
    return _write_slices(x, dim, index, source, kind, include_self)


@op("aten.index_copy.default")
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _write_slices(x, dim, index, source, None)


@op("aten.index_add.default")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Scalar = 1) -> Tensor:
    scaled = source if alpha == 1 else mul(source, fill(alpha, source.dtype))
    return _write_slices(x, dim, index, scaled, "sum")


@op("aten.index_fill.int_Scalar", "aten.index_fill.int_Tensor")
def index_fill(x: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    shape = list(at_least_1d(x).shape)
    shape[axis(dim, x.rank)] = index.numel
    return _write_slices(x, dim, index, expand(cast(value, x.dtype), shape), None, wraps=True)


def _broadcast_values(values: Tensor, shape: Sequence[Size]) -> Tensor:
    while values.rank > len(shape) and values.shape[0] == 1:
        values = reshape(values, values.shape[1:])
    return expand(values, shape)


@op("aten.index_put.default", "aten._unsafe_index_put.default")
def index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    values = cast(values, x.dtype)
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) == 1 and is_mask(given[0][1]):
        dim, mask = given[0]
        after = x.rank - dim - mask.rank
        # If every selected element gets the same value, this is a `where`, and no count is read
        # back.
        if after >= 0 and product(values.shape[: max(values.rank - after, 0)]) == 1:
            mask = trailed(fitted_mask(mask, x, dim), after)
            values = _broadcast_values(values, x.shape)
            return where(mask, add(x, values) if accumulate else values, x)

    found, place = subscripts(x, indices)
    block = broadcast_shape(*(index.shape for index in found.values()))
    others = [dim for dim in range(x.rank) if dim not in found]
    kept = [x.shape[dim] for dim in others]
    values = _broadcast_values(values, (*kept[:place], *block, *kept[place:]))
    index = linear_index(list(found.values()), [x.shape[dim] for dim in found])
    index = reshape(index, (*[1] * place, *block, *[1] * (len(others) - place)))
    moved = {dim: at if at < place else at + len(block) for at, dim in enumerate(others)}
    follows = [moved.get(dim) for dim in range(x.rank)]
    if accumulate:
        return _accumulate(x, follows, index, values, "sum")
    return _overwrite(x, follows, index, values)


@op("aten.put.default")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    need_equal(index.numel, source.numel, "the index's and the source's element counts")
    return reshape(index_put(flat(x), [flat(index)], flat(source), accumulate), x.shape)
