"""The attention kernel, on q[B, H, S, D], k[B, H, L, D], v[B, H, L, DV] and a mask[B, H, S, L]."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Kernel, Launch
from delegate.ops.ir.layout import Layout, Shape, dense
from delegate.ops.ir.sizes import Size, ceil_div, clamp, last_symbol, maximum, minimum
from delegate.ops.ir.tensor import Tensor
from delegate.ops.kernels.attention import blocks, decode
from delegate.ops.kernels.attention.problem import Problem
from delegate.ops.kernels.tuning.costs import Candidate, Choice, choose

WIDEST_HEAD = 256  # a wider one would not fit a thread's registers
ABSORBS_SCORES = -1e30  # adding a mask below this to any sane score gives the mask
SPAN_QUERIES = 64
_FAST_MATH_LOWEST = -1e38  # as in `shaders/library/fast_math/`
_SCALARS = ("spans", "sinks", "places")  # the arguments that are not loaded as vectors


class Window(NamedTuple):
    """Limits causal attention to the last `size` keys, or to the query's own chunk of that size."""

    size: int
    chunked: bool = False

    def first_key(self, position: Size) -> Size:
        if self.chunked:
            return position // self.size * self.size
        return maximum(position + 1 - self.size, 0)


@dataclass(frozen=True)
class Attention(Kernel):
    """After q, k and v come the arguments that `extras` names:

    mask[B, H, S, L]: added to the scores.
    spans[B, H, n, 2]: for every `SPAN_QUERIES` queries, how many keys at the start and at the end
        the mask hides from them all. With n = 0, none is skipped; n = 1 serves all.
    sinks[H]: the score of one more key, whose value is zero.
    places[B, 2]: for batched decoding, with S = 1. Each query's index into dim 0 of k and v, and
        its position, which is the last key that it sees.
    """

    scale: float
    causal_offset: Size | None = None  # query i sees the keys up to i + this
    safe: bool = True  # a query with every key masked gives zeros, not NaN
    shared_heads: int = 1  # how many neighbouring heads have the same keys and values
    fills: bool = False  # a mask below `ABSORBS_SCORES` replaces the score, even a NaN
    half_operands: bool = False  # whether q, k and v may be rounded to float16
    extras: tuple[str, ...] = ()
    window: Window | None = None
    softcap: float | None = None  # a score becomes softcap * tanh(score / softcap)
    streams: ClassVar[bool] = False
    half_storage: ClassVar[bool] = True

    def is_fixed(self) -> bool:
        return last_symbol([self.causal_offset]) < 0

    def layout(self, shape: Shape, args: tuple[Tensor, ...]) -> Layout:
        return dense(shape, (0, 2, 1, 3))  # as the projection that follows reads it

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        q, k, v = args[:3]
        (batch, heads, queries, size), keys, value_size = q.shape, k.shape[2], v.shape[3]
        assert isinstance(size, int) and isinstance(value_size, int)
        named = zip(("q", "k", "v", *self.extras), args)
        reads = {name: Access(x, None if name in _SCALARS else 3) for name, x in named}
        is_batched, window = "places" in reads, self.window
        if is_batched and window:
            keys = minimum(keys, window.size)
        sizes, seen = {"heads": heads, "S": queries, "L": keys}, keys
        if self.causal_offset is not None:
            sizes["offset"] = self.causal_offset
            seen = clamp(self.causal_offset + ceil_div(queries, 2), 0, keys)
            seen = minimum(seen, window.size) if window else seen
        if "spans" in reads:
            sizes["spans"] = reads["spans"].tensor.shape[2]
        causal = self.causal_offset is not None
        problem = Problem(
            batch * heads, queries, keys, seen, size, value_size, causal, self.shared_heads
        )
        whole = Launch(
            "",
            "",
            reads,
            {"y": Access(out, 3)},
            groups=0,
            options={
                "D": problem.depth,
                "DV": problem.value_depth,
                "causal": causal,
                "masked": "mask" in reads,
                "span_queries": SPAN_QUERIES * ("spans" in reads),
                "fills_below": self.fills and ABSORBS_SCORES,
                "window": window,
                "capped": self.softcap is not None,
                "has_sinks": "sinks" in reads,
                "batched": is_batched,
            },
            sizes=sizes,
            floats={
                "scale": self.scale,
                "lowest": _FAST_MATH_LOWEST if caps.fast_math else -math.inf,
                "empty": 0.0 if self.safe else math.nan,
                **({} if self.softcap is None else {"softcap": self.softcap}),
            },
            flops=2 * problem.rows * keys * (size + value_size),
        )
        choices = _choices(caps, problem, self.half_operands, is_batched)
        by_rows = [choice for choice in choices if isinstance(choice.variant, decode.Tile)]
        yield from decode.launches(caps, problem, whole, by_rows)
        yield from blocks.launches(caps, problem, whole, [c for c in choices if c not in by_rows])


@lru_cache(maxsize=1024)
def _choices(
    caps: Caps, problem: Problem, half_operands: bool, is_batched: bool
) -> list[Choice[Any]]:
    candidates: list[Candidate[Any]] = [*decode.candidates(caps, problem)]
    if not is_batched:
        candidates += blocks.candidates(caps, problem, half_operands)
    return choose(caps, candidates)
