"""Makes one dispatch of all that lies between the product for Q, K and V and attention over a
cache: norms of the heads, rotary embeddings of any form, and the writes into the cache."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from delegate.ops.aten.norms import Normalized
from delegate.ops.ir import view
from delegate.ops.ir.addressing import count_up
from delegate.ops.ir.build import compute, inline
from delegate.ops.ir.layout import Layout, coalesced, dense, expanded, inner_stride, inverse
from delegate.ops.ir.primitives import Assemble, Inline, Pointwise, Put, Stored, View
from delegate.ops.ir.sizes import product
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import current
from delegate.ops.kernels.attention.head_norm import HeadNorm
from delegate.ops.kernels.attention.kernel import Attention
from delegate.ops.kernels.normalize import LONGEST_HELD_ROW
from delegate.ops.rewrites.rotary import complex_product_in_pairs
from delegate.ops.rewrites.rules import Uses, rule
from delegate.schema.dtypes import DType

_DEEPEST = 40  # steps that are searched; a norm with its gain and a rotation takes about 20
_MOST_PIECES = 3


@rule(Attention, Assemble, Put)
def fuse_heads(y: Tensor, uses: Uses) -> Tensor | None:
    """Rewrites the queries of attention over a cache, and the rows that are written into one."""
    is_attention = isinstance(y.primitive, Attention)
    if not _is_updated_cache(_under_views(y.args[1]) if is_attention else y):
        return None
    args, place = [*y.args], 0 if is_attention else 1
    for change in (complex_product_in_pairs, _norm_last, _concatenation_as_choice):
        args[place] = _rewritten(args[place], change)
    return None if args[place] is y.args[place] else _with_args(y, args)


def _under_views(x: Tensor) -> Tensor:
    return _under_views(x.args[0]) if isinstance(x.primitive, View) else x


def _is_updated_cache(x: Tensor) -> bool:
    if not isinstance(x.primitive, Assemble | Put) or x.rank != 4 or len(x.args) < 2:
        return False
    old = x.args[0]
    return isinstance(old.primitive, Stored) and old.primitive.role == "state"


def _with_args(x: Tensor, args: Sequence[Tensor]) -> Tensor:
    current().source, current().wide = x.source, x.is_wide
    return Tensor(x.primitive, tuple(args), x.shape, x.dtype)


def _is_followed(x: Tensor) -> bool:
    """Whether the search goes on to its arguments."""
    is_in_rows = isinstance(x.primitive, View | Pointwise | Inline | Normalized | HeadNorm)
    return not x.is_constant and (is_in_rows or bool(_starts(x)))


def _rewritten(root: Tensor, change: Callable[[Tensor], Tensor | None]) -> Tensor:
    """`root`, with the first tensor that `change` replaces on each path down from it replaced."""

    @cache
    def visit(x: Tensor, depth: int) -> Tensor:
        if (changed := change(x)) is not None:
            return changed
        args = [visit(arg, depth - 1) for arg in x.args] if depth and _is_followed(x) else x.args
        return x if tuple(args) == x.args else _with_args(x, args)

    return visit(root, _DEEPEST)


def _starts(x: Tensor) -> list[int]:
    """Where each piece starts, if `x` is assembled from a few slices of its last dim."""
    if not isinstance(x.primitive, Assemble) or not x.rank or len(x.args) > _MOST_PIECES:
        return []
    starts = []
    for piece, (*others, (start, step)) in zip(x.args, x.primitive.places):
        is_slice = step == 1 and piece.shape[:-1] == x.shape[:-1] and set(others) <= {(0, 1)}
        if not is_slice or not isinstance(start, int):
            return []
        starts.append(start)
    return starts


def _concatenation_as_choice(x: Tensor) -> Tensor | None:
    """Each element chooses its piece, so the result needs no memory. Rotary embeddings of part of
    a head, of neighbouring pairs, or half by half all end in a concatenation."""
    if x.is_constant or x.dtype is not DType.FLOAT32 or not (starts := _starts(x)):
        return None
    pieces = [_rewritten(piece, _concatenation_as_choice) for piece in x.args]
    current().source, current().wide = x.source, x.is_wide
    width = x.shape[-1]
    result, *later = (
        view.restride(inline(piece), x.rank - 1, -start, (width, 1), overreads=True)
        for piece, start in zip(pieces, starts)
    )
    for spread, start, piece in zip(later, starts[1:], pieces[1:]):
        code = "select(a, b, u32(c - d) < u32(e))"
        result = compute(code, result, spread, count_up(width), start, piece.shape[-1])
    return result


class _Linear(NamedTuple):
    """A tensor that is `values`, each times the factor by which a norm scales one of its rows."""

    values: Tensor
    norm: Tensor
    rows: Layout  # its offsets are the numbers of those rows, in `_row_order`


def _norm_last(y: Tensor) -> Tensor | None:
    """f(rms_norm(x)) as f(x) / rms(x), for an f that is linear within each row, as a gain and a
    rotation are. f is then pointwise work in the loads of the norm's kernel."""
    found = _as_linear(y)
    if found is None:
        return None
    (x,), norm = found.norm.args, found.norm.primitive
    assert isinstance(norm, Normalized)
    shape = product(x.shape[:-1]), x.shape[-1]
    order = sorted(range(y.rank), key=lambda dim: -inner_stride(found.rows.dims[dim]))
    runs = coalesced(run for dim in order for run in found.rows.dims[dim])
    if runs != coalesced(zip(shape, (1, 0))) or found.rows.offset != 0:
        return None
    current().source = f"{found.norm.source}+{y.source}"
    current().wide = found.norm.is_wide or y.is_wide
    values = view.permute(found.values, order)
    args = view.reshape(view.permute(inline(x), _row_order(x)), shape), view.reshape(values, shape)
    result = Tensor(HeadNorm(norm.epsilon), args, shape, DType.FLOAT32)
    return view.permute(view.reshape(result, values.shape), inverse(order))


def _row_order(x: Tensor) -> tuple[int, ...]:
    return (*(dim for dim in x.order if dim != x.rank - 1), x.rank - 1)


def _as_linear(root: Tensor) -> _Linear | None:
    @cache
    def visit(y: Tensor, depth: int) -> _Linear | None:
        if y.dtype is not DType.FLOAT32 or y.is_constant:
            return None
        if _is_rms_norm(y):
            (x,) = y.args
            return _Linear(
                inline(x), y, expanded(dense((*x.shape[:-1], 1), _row_order(x)), x.shape)
            )
        parts = [visit(arg, depth - 1) for arg in y.args] if depth and _is_followed(y) else []
        linear = [part for part in parts if part is not None]
        if not linear or any(part.norm is not linear[0].norm for part in linear):
            return None
        rows = _rows_after(y, [part and part.rows for part in parts])
        if rows is None:
            return None
        values = _with_args(y, [part.values if part else x for part, x in zip(parts, y.args)])
        is_computed = isinstance(y.primitive, Pointwise)  # a second reader must not store it
        return _Linear(inline(values) if is_computed else values, linear[0].norm, rows)

    return visit(root, _DEEPEST)


def _is_rms_norm(y: Tensor) -> bool:
    norm = y.primitive
    if not isinstance(norm, Normalized) or (norm.kind, norm.dims) != ("rms", (y.rank - 1,)):
        return False
    return isinstance(y.shape[-1], int) and 0 < y.shape[-1] <= LONGEST_HELD_ROW


def _rows_after(y: Tensor, given: Sequence[Layout | None]) -> Layout | None:
    """`_Linear.rows` of `y`, from those arguments that have any. None if it is not linear."""
    step, known = y.primitive, [rows for rows in given if rows is not None]
    if isinstance(step, View):
        moved = None if step.repeats() else step.apply(known[0], y.shape)
        return moved and Layout(tuple(map(coalesced, moved.dims)), moved.offset)
    name = step.name if isinstance(step, Pointwise) else ""
    if isinstance(step, Assemble) and not any(inner_stride(rows.dims[-1]) for rows in known):
        name = "concatenate"
        whole = coalesced([(y.shape[-1], 0)])
        known = [Layout((*rows.dims[:-1], whole), rows.offset) for rows in known]
    is_sum = name in ("add", "sub", "concatenate") and len(known) == len(given)
    is_product = name in ("mul", "neg", "negate_if") and len(known) == 1
    return known[0] if (is_sum or is_product) and len(set(known)) == 1 else None
