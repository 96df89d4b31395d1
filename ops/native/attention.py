"""Causal attention over a cache, with sliding windows, chunks, soft-capping and sinks; and the
ops of batched decoding, in which each token has a cache and a position of its own.

Queries and caches are [B, positions, H, D].
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from delegate.ops.aten.attention import fits_kernel, repeat_heads
from delegate.ops.aten.matmul import matmul, may_round, scores_of
from delegate.ops.aten.norms import normalize
from delegate.ops.aten.reductions import widened
from delegate.ops.aten.views import concatenate, select
from delegate.ops.executorch.llm import SWAP_HEADS, as_cached, checked_start, need_heads
from delegate.ops.ir import sizes
from delegate.ops.ir.addressing import count_up, flags, integers, take_at, trailed
from delegate.ops.ir.build import compute, host_call, put
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import LARGEST_SIZE, Size
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import current, fixed, in_float32, need, need_equal, supported
from delegate.ops.ir.view import expand, move, narrow, permute, reshape
from delegate.ops.kernels.attention.kernel import Attention, Window
from delegate.schema.dtypes import DType
from delegate.schema.errors import InputError

# A step's longest sequence is rounded up to this, so that later steps reuse its routes and grids.
_LENGTH_STEP = 64


@op("delegate.attend.default")
def attend_in_window(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    position: Size,
    scale: float,
    window: int | None = None,
    chunked: bool = False,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """The queries are at the positions from `position` on. `Attention` explains the options."""
    kernel = _kernel(q, keys, values, scale, window, chunked, softcap)
    need_equal(q.shape[0], keys.shape[0], "the batch sizes of the queries and the cache")
    length, capacity = q.shape[1], keys.shape[1]
    start = checked_start(position, length, capacity, "cache")
    first: Size = 0
    most = capacity
    if kernel.window:  # the keys before the first query's window are not even passed
        first = kernel.window.first_key(start)
        most = sizes.minimum(capacity, kernel.window.size + sizes.highest(length))
    offset = sizes.clamp(start - first, 0, most)
    count = sizes.minimum(offset + length, most)
    keys, values = (narrow(cache, 1, first, count) for cache in (keys, values))
    if fits_kernel(q, values):
        return _fused(replace(kernel, causal_offset=offset), q, keys, values, sinks=sinks)
    positions = integers("a + b", count_up(length, 1), offset)
    return _op_by_op(kernel, q, keys, values, positions, sinks)


@op("delegate.locate_tokens.default")
def locate_tokens(positions: Tensor, slots: Tensor, caches: int, capacity: int) -> Sequence[Any]:
    """Checks each token's slot and position on the host. Returns them as the places[B, 2] that
    the ops below take, and a length that no sequence exceeds."""
    for x in (positions, slots):
        need(x.rank == 1 and x.dtype.is_integer, "expected a vector of integers, but found {}", x)
    count = need_equal(positions.shape[0], slots.shape[0], "the numbers of positions and of slots")
    need(count > 0, "there must be a token")
    need(all(0 < n <= LARGEST_SIZE for n in (caches, capacity)), "the caches' sizes are impossible")
    longest = current().new_symbol(1, capacity, capacity)
    results = [((count, 2), DType.INT32), longest]
    return host_call(partial(_places, caches, capacity), [positions, slots], [], results)


def _places(caches: int, capacity: int, positions: np.ndarray, slots: np.ndarray) -> list[Any]:
    for name, given, limit in (("positions", positions, capacity), ("slots", slots, caches)):
        if given.min() < 0 or given.max() >= limit:
            raise InputError(f"{name}: expected 0 to {limit - 1}, found {given.tolist()}")
    if len(set(slots.tolist())) < len(slots):
        raise InputError(f"slots: each token needs its own, but they are {slots.tolist()}")
    longest = min(sizes.round_up(int(positions.max()) + 1, _LENGTH_STEP), capacity)
    return [np.stack([slots, positions], 1).astype(np.int32), longest]


@op("delegate.update_caches.default", mutates=(1,))
def update_caches(rows: Tensor, caches: Tensor, places: Tensor) -> Tensor:
    """Writes each of the tokens' rows [1, B, H, D] at its place."""
    rows = as_cached(rows, caches)
    need_equal(rows.shape[0], 1, "the new rows' first dim and 1")
    rows = select(rows, 0, 0)
    return put(caches, rows, *_slots_and_positions(places, rows.shape[0]))


@op("delegate.attend_batched.default")
def attend_batched(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    places: Tensor,
    longest: Size,
    scale: float,
    window: int | None = None,
    chunked: bool = False,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Each of the queries [1, B, H, D] attends to its own cache, up to its own position."""
    kernel = _kernel(q, keys, values, scale, window, chunked, softcap)
    need_equal(q.shape[0], 1, "the queries' first dim and 1")
    slots, positions = _slots_and_positions(places, q.shape[1])
    q, longest = move(q, 1, 0), sizes.clamp(longest, 1, keys.shape[1])
    if fits_kernel(q, values):
        keys, values = (narrow(cache, 1, 0, longest) for cache in (keys, values))
        return move(_fused(kernel, q, keys, values, sinks=sinks, places=places), 0, 1)
    seen = positions  # counted from each query's first key
    if kernel.window:
        longest = sizes.minimum(longest, kernel.window.size)
        seen = integers("a % b" if chunked else "min(a, b - 1)", positions, kernel.window.size)
    # Past its position a cache holds what an earlier sequence left, which may be NaN.
    operands = count_up(longest), trailed(seen, 1), trailed(positions, 1)
    filled = integers("c - b + min(a, b)", *operands)
    keys, values = (take_at(cache, 0, trailed(slots, 1), filled) for cache in (keys, values))
    return move(_op_by_op(kernel, q, keys, values, trailed(seen, 3), sinks), 0, 1)


def _slots_and_positions(places: Tensor, count: Size) -> list[Tensor]:
    fits = places.dtype is DType.INT32 and places.shape == (count, 2)
    need(fits, "expected a slot and a position for each of {} tokens, found {}", count, places)
    return [select(places, 1, column) for column in (0, 1)]


def _kernel(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    window: int | None,
    chunked: bool,
    softcap: float | None,
) -> Attention:
    need_heads(q, keys, values)
    floats = all(x.dtype.is_float and x.dtype.bits <= 32 for x in (q, keys, values))
    supported(floats, f"attention over {q.dtype} values is not computed")
    need_equal(q.shape[3], keys.shape[3], "the head sizes of queries and keys")
    for dim in range(3):
        need_equal(keys.shape[dim], values.shape[dim], f"the two caches' dim {dim}")
    heads, own = (fixed(x.shape[2], "the number of heads") for x in (q, keys))
    need(0 < own <= heads and heads % own == 0, "{} heads cannot share {} key heads", heads, own)
    need(window is None or 0 < window <= LARGEST_SIZE, "a window cannot hold {} keys", window)
    need(softcap is None or 0 < softcap < math.inf, "scores cannot be capped at {}", softcap)
    return Attention(
        scale,
        shared_heads=heads // own,
        half_operands=may_round(q, keys, values),
        window=None if window is None else Window(window, chunked),
        softcap=softcap,
    )


def _fused(
    kernel: Attention,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    sinks: Tensor | None,
    places: Tensor | None = None,
) -> Tensor:
    q, keys, values = (repeat_heads(permute(x, SWAP_HEADS), q.shape[2]) for x in (q, keys, values))
    optional = {"sinks": sinks and _one_for_each(sinks, q.shape[1]), "places": places}
    extras = {name: x for name, x in optional.items() if x is not None}
    args, shape = (q, keys, values, *extras.values()), (*q.shape[:3], values.shape[3])
    y = Tensor(replace(kernel, extras=tuple(extras)), args, shape, DType.FLOAT32)
    return permute(y, SWAP_HEADS)


def _op_by_op(
    kernel: Attention,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    sinks: Tensor | None,
) -> Tensor:
    """For heads that are too wide for the kernel. `positions` broadcasts to [B, H, S, 1]."""
    q, keys, values = (permute(x, SWAP_HEADS) for x in (q, keys, values))
    (batch, heads, length, size), (_, own, count, _) = q.shape, keys.shape
    grouped = (batch, own, kernel.shared_heads * length)  # so that each key is read once
    span, chunked = kernel.window or (LARGEST_SIZE, False)
    is_near = "a / c == b / c" if chunked else "c > b - a"
    visible = flags(f"(b >= a) & ({is_near})", count_up(count), positions, span)
    products = scores_of(reshape(q, (*grouped, size)), keys)
    with in_float32():
        scores = compute("a * b", reshape(products, (batch, heads, length, count)), kernel.scale)
        if kernel.softcap:
            scores = compute("b * safe_tanh(a / b)", scores, kernel.softcap)
        scores = compute("select(b, a, c)", scores, -math.inf, visible)
        if sinks is not None:
            column = expand(trailed(_one_for_each(sinks, heads), 2), (batch, heads, length, 1))
            scores = concatenate([scores, column], 3)
    weights = reshape(narrow(normalize(scores, [3], "softmax"), 3, 0, count), (*grouped, count))
    y = reshape(matmul(weights, values), (batch, heads, length, values.shape[3]))
    return permute(y, SWAP_HEADS)


def _one_for_each(sinks: Tensor, heads: Size) -> Tensor:
    fits = sinks.shape == (heads,) and sinks.dtype.is_float and sinks.dtype.bits <= 32
    need(fits, "expected a sink for each of {} heads, but found {}", heads, sinks)
    return widened(sinks)
