"""ExecuTorch's operators for language models: rotary embeddings, the KV cache and attention."""

from delegate.ops.aten.activations import silu
from delegate.ops.aten.attention import attend, repeat_heads
from delegate.ops.aten.binary import add, mul
from delegate.ops.aten.casts import cast
from delegate.ops.aten.norms import rms_norm
from delegate.ops.aten.numbers import item
from delegate.ops.aten.views import concatenate, flip, select
from delegate.ops.ir import sizes
from delegate.ops.ir.arguments import UnusedIntegers
from delegate.ops.ir.build import assemble, compute, fill, iota, require
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import Size, all_of
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import current, fixed, need, need_equal, supported
from delegate.ops.ir.view import expand, narrow, permute, reshape
from delegate.schema.dtypes import DType

SWAP_HEADS = (0, 2, 1, 3)  # between [B, S, H, D] and [B, H, S, D]
# Under 65520, which rounds to infinity, or not finite to begin with.
_FITS_HALF = "(magnitude_bits(a) < 0x477ff000u) | (magnitude_bits(a) >= 0x7f800000u)"


def _llama(name: str) -> tuple[str, str]:
    """Both names of a `llama` op: inside a delegate, an op that mutates has no namespace."""
    return f"llama.{name}.default", f"{name}.default"


@op("et_vk.rms_norm.default")
def vulkan_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm(x, x.shape[-1:], weight, eps)


@op("et_vk.swiglu.default")
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up as two pointwise ops, which is the form that the rewrite rules match."""
    return mul(silu(gate), up)


def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor, pair_dim: int) -> Tensor:
    """Turns the pairs (a, b) along `pair_dim` into (a cos - b sin, b cos + a sin)."""
    wide = cast(x, DType.FLOAT32)
    first = iota((2, *[1] * (-1 - pair_dim)))
    swapped = flip(wide, [pair_dim])
    partner = compute("select(a, -a, b == 0)", swapped, first, name="negate_if", cheap=True)
    return cast(add(mul(wide, cos), mul(partner, sin)), x.dtype)


def _half(length: Size) -> int:
    length = fixed(length, "the number of rotated channels")
    need(length % 2 == 0, "the number of rotated channels must be even, but it is {}", length)
    return length // 2


def _in_pairs(x: Tensor) -> Tensor:
    return reshape(x, (*x.shape[:-1], _half(x.shape[-1]), 2))


def _table(table: Tensor, rows: Size, *row_shape: Size) -> Tensor:
    """A row for each position, shaped to broadcast over the heads."""
    wanted = rows * sizes.product(row_shape)
    need_equal(table.numel, wanted, "the table's and the positions' element counts")
    return reshape(table, (rows, 1, *row_shape))


def need_heads(*tensors: Tensor) -> None:
    for x in tensors:
        need(x.rank == 4, "expected a tensor of rank 4, but found {}", x)


@op("et_vk.apply_rotary_emb.default")
def rotate_neighbours(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    need_heads(q, k)
    tables = [_table(table, q.shape[1], _half(q.shape[3]), 1) for table in (cos, sin)]
    return [reshape(rotate_pairs(_in_pairs(x), tables[0], tables[1], -1), x.shape) for x in (q, k)]


@op("et_vk.apply_rotary_emb_interleaved.default")
def rotate_by_one_table(x: Tensor, table: Tensor) -> Tensor:
    need(x.rank == 3, "expected [B, N, C], but found {}", x)
    pairs = select(_table(table, x.shape[1], _half(x.shape[2]), 2), 1, 0)
    cos, sin = (narrow(pairs, 2, part, 1) for part in (0, 1))
    return reshape(rotate_pairs(_in_pairs(x), cos, sin, -1), x.shape)


@op("et_vk.apply_rotary_emb_hf.default")
def rotate_halves(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position: Size) -> list[Tensor]:
    need_heads(q, k)
    need(cos.rank >= 2 and sin.rank >= 2, "the tables need rows, but they are {}, {}", cos, sin)
    length, width, half = q.shape[1], cos.shape[-1], _half(cos.shape[-1])

    def rows(table: Tensor) -> Tensor:
        start = checked_start(position, length, table.shape[-2], "rotary table")
        return _table(narrow(table, table.rank - 2, start, length), length, 2, half)

    def rotate(x: Tensor) -> Tensor:
        need(width <= x.shape[3], "the tables are wider than {}", x)
        halves = reshape(narrow(x, 3, 0, width), (*x.shape[:3], 2, half))
        turned = reshape(rotate_pairs(halves, rows(cos), rows(sin), -2), (*x.shape[:3], width))
        if width == x.shape[3]:
            return turned
        return concatenate([turned, narrow(x, 3, width, x.shape[3] - width)], 3)

    return [rotate(q), rotate(k)]


def checked_start(position: Size | Tensor, length: Size, capacity: Size, what: str) -> Size:
    """Checks that `length` rows from `position` fit, and tells the compiler so."""
    start = item(position) if isinstance(position, Tensor) else position
    need(isinstance(start, int | sizes.Expr), "the position must be an integer")
    assert isinstance(start, int | sizes.Expr)
    fits = all_of(start >= 0, start + length <= capacity)
    need(fits, "{} rows from position {} do not fit a " + what + " of {}", length, start, capacity)
    return sizes.clamp(start, 0, capacity)


def as_cached(rows: Tensor, cache: Tensor) -> Tensor:
    """`rows` in the cache's dtype. A value that does not fit fails the call."""
    need_heads(cache, rows)
    for dim in (2, 3):
        need_equal(rows.shape[dim], cache.shape[dim], f"the new rows' and the cache's dim {dim}")
    if current().half_precision and (rows.dtype, cache.dtype) == (DType.FLOAT32, DType.FLOAT16):
        fits = compute(_FITS_HALF, rows, dtype=DType.BOOL, cheap=True)
        rows = require(rows, fits, 'a value is too large for a float16 cache; use precision="fp32"')
    return cast(rows, cache.dtype)


def _updated(cache: Tensor, rows: Tensor, position: Size | Tensor) -> Tensor:
    rows = as_cached(rows, cache)
    need_equal(rows.shape[0], cache.shape[0], "the new rows' and the cache's dim 0")
    start = checked_start(position, rows.shape[1], cache.shape[1], "cache")
    return assemble(cache.shape, [(cache, {}), (rows, {1: (start, 1)})])


@op(*_llama("update_cache"), mutates=(1,))
def update_cache(rows: Tensor, cache: Tensor, position: Size | Tensor) -> tuple[Tensor, Tensor]:
    """Returns the op's dummy result, and the updated cache."""
    return fill(0, rows.dtype, (1,)), _updated(cache, rows, position)


@op(*_llama("custom_sdpa"))
def attend_to_cache(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    position: Size | Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    need_heads(q, keys, values)
    supported(dropout == 0, "attention with dropout is not computed")
    need_equal(keys.shape[1], values.shape[1], "the lengths of the two caches")
    start = checked_start(position, q.shape[1], keys.shape[1], "cache")
    if mask is None or is_causal:  # a mask alone covers the whole cache
        filled = sizes.minimum(start + q.shape[1], keys.shape[1])
        if mask is not None:
            mask = expand(mask, (*mask.shape[:-1], keys.shape[1]))
            mask = narrow(mask, mask.rank - 1, 0, filled)
        keys, values = (narrow(cache, 1, 0, filled) for cache in (keys, values))
    keys, values = (repeat_heads(permute(x, SWAP_HEADS), q.shape[2]) for x in (keys, values))
    y = attend(permute(q, SWAP_HEADS), keys, values, mask, scale, start if is_causal else None)
    return permute(y, SWAP_HEADS)


@op(*_llama("sdpa_with_kv_cache"), mutates=(3, 4))
def update_and_attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    position: Size | Tensor,
    length: UnusedIntegers,  # the exporter writes 1, whatever the length is
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    keys, values = _updated(keys, k, position), _updated(values, v, position)
    return attend_to_cache(q, keys, values, position, mask, dropout, is_causal, scale), keys, values


@op("et_vk.sdpa.default")
def attend_to_heads(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, scale: float | None = None
) -> Tensor:
    need_heads(q, k, v)
    return attend(q, repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1]), mask, scale)
