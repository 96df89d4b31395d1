"""The attention kernel, on q[B, H, S, D], k[B, H, L, D], v[B, H, L, DV] and a mask[B, H, S, L]."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from delegate.ops.ir.kernel import Access, Caps, Kernel, Launch
from delegate.ops.ir.layout import Layout, Shape, dense
from delegate.ops.ir.sizes import Size, all_of, any_of, ceil_div, last_symbol, negate
from delegate.ops.ir.tensor import Tensor
from delegate.ops.kernels.attention import decode
from delegate.ops.kernels.attention.blocks import by_blocks

WIDEST_HEAD = 256  # a wider one would not fit a thread's registers
ABSORBS_SCORES = -1e30  # adding a mask below this to any sane score gives the mask
_FEW_QUERIES = 8


@dataclass(frozen=True)
class Attention(Kernel):
    scale: float
    causal_offset: Size | None = None  # query i sees the keys up to i + this
    safe: bool = True  # a query with every key masked gives zeros, not NaN
    shared_heads: int = 1  # how many neighbouring heads have the same keys and values
    fills: bool = False  # a mask below `ABSORBS_SCORES` replaces the score, even a NaN
    streams: ClassVar[bool] = False
    half_storage: ClassVar[bool] = True

    def is_fixed(self) -> bool:
        return last_symbol([self.causal_offset]) < 0

    def layout(self, shape: Shape, args: tuple[Tensor, ...]) -> Layout:
        return dense(shape, (0, 2, 1, 3))  # as the projection that follows reads it

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        q, k, v = args[:3]
        (batch, heads, queries, size), keys = q.shape, k.shape[2]
        depth, value_depth = ceil_div(size, 4), ceil_div(v.shape[3], 4)
        assert isinstance(depth, int) and isinstance(value_depth, int)
        causal = {} if self.causal_offset is None else {"offset": self.causal_offset}
        whole = Launch(
            "attention/blocks",
            "",
            {name: Access(x, 3) for name, x in zip(("q", "k", "v", "mask"), args)},
            {"y": Access(out, 3)},
            groups=0,
            options={
                "D": depth,
                "DV": value_depth,
                "causal": bool(causal),
                "masked": len(args) > 3,
                "fills_below": self.fills and ABSORBS_SCORES,
            },
            sizes={"heads": heads, "S": queries, "L": keys, **causal},
            floats={
                "scale": self.scale,
                "lowest": -math.inf,
                "empty": 0.0 if self.safe else math.nan,
            },
            flops=2 * batch * heads * queries * keys * (size + v.shape[3]),
        )
        few = any_of(queries <= 1, all_of(queries <= _FEW_QUERIES, keys >= 128))
        if any(route.startswith("attention/") for route in caps.forced_routes):
            few = decode.ROUTE in caps.forced_routes
        if few is not False:
            yield from decode.by_rows(caps, replace(whole, when=few), self.shared_heads)
        if few is not True:
            yield from by_blocks(caps, replace(whole, when=negate(few)))
