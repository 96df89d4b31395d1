"""Scaled dot-product attention."""

import math

from delegate.ops.aten import binary
from delegate.ops.aten.casts import cast
from delegate.ops.aten.matmul import matmul, may_round, scores_of
from delegate.ops.aten.norms import normalize
from delegate.ops.aten.reductions import reduce
from delegate.ops.aten.views import concatenate
from delegate.ops.ir import view
from delegate.ops.ir.addressing import flags
from delegate.ops.ir.build import compute, fill, filled_with, iota, pad
from delegate.ops.ir.layout import Shape, inner_stride
from delegate.ops.ir.primitives import Expand, Reshape
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import LARGEST_SIZE, Size, all_of, ceil_div, divides, lowest, select
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import fixed, in_float32, need, need_equal, supported
from delegate.ops.kernels.attention.kernel import (
    ABSORBS_SCORES,
    SPAN_QUERIES,
    WIDEST_HEAD,
    Attention,
)
from delegate.schema.dtypes import DType

_FEWEST_SKIPPED_KEYS = 513  # with fewer keys, scanning the mask costs more than skipping saves


def fits_kernel(q: Tensor, v: Tensor) -> bool:
    return all(isinstance(x.shape[-1], int) and 0 < x.shape[-1] <= WIDEST_HEAD for x in (q, v))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    causal_offset: Size | None = None,
    safe: bool = True,
    fills: bool = False,
) -> Tensor:
    """Attention in float32 over q[..., S, D], k[..., L, D] and v[..., L, DV], which broadcast.

    A bool mask keeps the keys where it is true, and any other is added to the scores. With a
    `causal_offset` of at least 0, query i sees the keys up to i + that.
    `Attention` explains `safe` and `fills`.
    """
    need(min(q.rank, k.rank, v.rank) >= 2, "queries, keys and values need 2 dims or more")
    floats = all(x.dtype.is_float and x.dtype.bits <= 32 for x in (q, k, v))
    supported(floats, f"attention over {q.dtype} values is not computed")
    size = need_equal(q.shape[-1], k.shape[-1], "the head sizes of queries and keys")
    keys = need_equal(k.shape[-2], v.shape[-2], "the numbers of keys and of values")
    scale = 1 / math.sqrt(fixed(size, "the head size") or 1) if scale is None else scale
    batch = view.broadcast_shape(*(x.shape[:-2] for x in (q, k, v, mask) if x is not None))
    queries = q.shape[-2]
    q, k = view.expand(q, (*batch, queries, size)), view.expand(k, (*batch, keys, size))
    v = view.expand(v, (*batch, keys, v.shape[-1]))
    spans = None
    if mask is not None and mask.dtype is DType.BOOL and filled_with(mask) is True:
        mask = None
    if mask is not None:
        mask = _unbroadcast(mask)
        mask = _additive(mask) if mask.dtype is DType.BOOL else cast(mask, DType.FLOAT32)
        mask = view.expand(mask, (*batch, queries, keys))
        spans = _hidden_spans(mask) if causal_offset is None else None
    if not fits_kernel(q, v):
        products = scores_of(q, k)
        with in_float32():
            scores = binary.mul(products, scale)
            for bias in filter(None, [mask, _causal(queries, keys, causal_offset)]):
                scores = binary.add(scores, bias)
        return matmul(normalize(scores, [q.rank - 1], "safe_softmax" if safe else "softmax"), v)
    args = tuple(_with_heads(x, batch) for x in (q, k, v, mask) if x is not None)
    shape = (*args[0].shape[:3], v.shape[-1])
    shared_heads = math.gcd(*map(_repeats_of_a_head, args[1:3]))
    extras = ("mask",) * (mask is not None) + ("spans",) * (spans is not None)
    kernel = Attention(scale, causal_offset, safe, shared_heads, fills, may_round(q, k, v), extras)
    if spans is not None:
        args += (_with_heads(view.expand(spans, (*batch, *spans.shape[-2:])), batch),)
    y = Tensor(kernel, args, shape, DType.FLOAT32)
    return view.reshape(y, (*batch, *shape[2:]))


def _hidden_spans(mask: Tensor) -> Tensor | None:
    """For each block of queries, how many leading and trailing keys the mask hides.

    `Attention` skips those, which pays for padding, sliding windows and other bands.

    CSE shares this between layers. A mask that varies by head is a bias, and is not scanned.
    """
    (queries, keys), last = mask.shape[-2:], mask.rank - 1
    varies = [inner_stride(runs) > 0 for runs in mask.layout.dims]
    fewest = 2 * SPAN_QUERIES if mask.is_constant else _FEWEST_SKIPPED_KEYS  # scanned at load
    is_long = all_of(queries >= SPAN_QUERIES, keys >= fewest)
    if is_long is False or not varies[-1] or (mask.rank > 3 and varies[-3]):
        return None
    mask = _unbroadcast(mask)
    rows = select(is_long, mask.shape[-2], 0)
    visible = flags("!(a < b)", view.narrow(mask, last - 1, 0, rows), ABSORBS_SCORES)
    # A row with no visible key gives 0 from both ends, so it keeps all its keys.
    ends = (visible, view.restride(visible, last, keys - 1, (keys, -1)))
    hidden = concatenate([reduce(end, [last], "argmax", keepdim=True) for end in ends], last)
    count = ceil_div(rows, SPAN_QUERIES)
    margins = [*[(0, 0)] * (last - 1), (0, count * SPAN_QUERIES - rows), (0, 0)]
    grouped = view.reshape(
        pad(hidden, margins, LARGEST_SIZE), (*mask.shape[:-2], count, SPAN_QUERIES, 2)
    )
    return reduce(grouped, [last], "min")


def _unbroadcast(x: Tensor) -> Tensor:
    """`x` with at most one element along each dim in which it does not vary."""
    for dim, runs in enumerate(x.layout.dims):
        if not inner_stride(runs) and lowest(x.shape[dim]) > 0:
            x = view.narrow(x, dim, 0, 1)
    return x


def _with_heads(x: Tensor, batch: Shape) -> Tensor:
    heads = min(len(batch), 1)
    return view.merge(x, len(batch) - heads, heads, 1, 1)


def _repeats_of_a_head(x: Tensor) -> int:
    """How many neighbouring heads of x[B, H, L, D] are one head, broadcast."""
    wide = x.args[0] if isinstance(x.primitive, Reshape) else x
    if not isinstance(wide.primitive, Expand) or wide.rank < 3 or wide.shape[-2:] != x.shape[2:]:
        return 1
    count = wide.shape[-3]
    is_broadcast = isinstance(count, int) and count > 0 and wide.args[0].shape[-3] == 1
    return count if isinstance(count, int) and is_broadcast and divides(count, x.shape[1]) else 1


def _additive(keep: Tensor) -> Tensor:
    zero = fill(0.0, DType.FLOAT32)
    return compute("select(b, a, c)", zero, -math.inf, keep, cheap=True)


def _causal(queries: Size, keys: Size, offset: Size | None) -> Tensor | None:
    if offset is None:
        return None
    rows, columns = iota((queries, 1)), iota((keys,))
    return _additive(compute("b <= a + c", rows, columns, offset, dtype=DType.BOOL, cheap=True))


def repeat_heads(x: Tensor, heads: Size) -> Tensor:
    """Repeats each key or value head (dim -3) for its group of query heads, as a view."""
    own = x.shape[-3]
    if own == heads:
        return x
    own, heads = fixed(own, "the number of heads"), fixed(heads, "the number of heads")
    need(own > 0 and heads % own == 0, "{} query heads cannot share {} key heads", heads, own)
    grouped = view.expand(view.unsqueeze(x, -3), (*x.shape[:-2], heads // own, *x.shape[-2:]))
    return view.reshape(grouped, (*x.shape[:-3], heads, *x.shape[-2:]))


@op("aten.scaled_dot_product_attention.default")
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    supported(dropout_p == 0, "dropout inside attention is not computed")
    if enable_gqa:
        need(min(query.rank, key.rank, value.rank) >= 3, "grouped heads need a head dim")
        key, value = repeat_heads(key, query.shape[-3]), repeat_heads(value, query.shape[-3])
    return attend(query, key, value, attn_mask, scale, 0 if is_causal else None)
