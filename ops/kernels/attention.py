"""The attention kernel, on q[B, H, S, D], k[B, H, L, D], v[B, H, L, DV] and a mask[B, H, S, L]."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import ClassVar

from delegate.ops.core.kernel import Access, Caps, Kernel, Launch, first_of
from delegate.ops.core.layout import Layout, Shape, dense
from delegate.ops.core.sizes import Size, all_of, any_of, ceil_div, last_symbol
from delegate.ops.core.tensor import Tensor
from delegate.ops.kernels import attention_rows

WIDEST_HEAD = 128  # for blocks of queries; wider ones would not fit a thread's registers
ABSORBS_SCORES = -1e30  # adding a mask below this to any sane score gives the mask
_FEW_QUERIES = 8


@dataclass(frozen=True)
class Block:
    """TX by TY threads, for TM * TY queries and 4 * TX keys at a time."""

    TX: int
    TY: int
    TM: int

    @property
    def queries(self) -> int:
        return self.TM * self.TY

    @property
    def name(self) -> str:
        return f"attention/{self.queries}x{4 * self.TX}-{self.TX * self.TY}"

    def workgroup_bytes(self, depth: int, value_depth: int) -> int:
        keys = 4 * self.TX * max(depth + 1, value_depth)
        return 16 * (self.queries * (depth + self.TX + 2) + keys + self.TX * self.TY)


# The first loads least for each product. The second, with half the queries, is for when there are
# too few to fill the cores. The others fit where workgroup memory is small.
BLOCKS = [Block(16, 8, 4), Block(16, 8, 2), Block(8, 8, 2), Block(4, 8, 1)]


@dataclass(frozen=True)
class Attention(Kernel):
    scale: float
    causal_offset: Size | None = None  # query i sees the keys up to i + this
    safe: bool = True  # a query with every key masked gives zeros, not NaN
    shared_heads: int = 1  # how many neighbouring heads have the same keys and values
    fills: bool = False  # a mask below `ABSORBS_SCORES` replaces the score, even a NaN
    streams: ClassVar[bool] = False
    narrow: ClassVar[bool] = True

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
            "attention",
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
        budget = caps.workgroup_bytes if 4 * max(depth, value_depth) <= WIDEST_HEAD else 0
        blocks = {b.name: b for b in BLOCKS if b.workgroup_bytes(depth, value_depth) <= budget}
        few = any_of(not blocks, queries <= 1, all_of(queries <= _FEW_QUERIES, keys >= 128))
        crowded = all_of(queries > 16, batch * heads * ceil_div(queries, 16) > caps.cores)
        routes = {name: block.queries <= 16 or crowded for name, block in blocks.items()}
        for route, when in first_of(caps, {attention_rows.ROUTE: few, **routes}).items():
            if route == attention_rows.ROUTE:
                yield from attention_rows.by_rows(
                    caps, replace(whole, when=when), self.shared_heads
                )
                continue
            block = blocks[route]
            count = ceil_div(queries, block.queries)
            yield replace(
                whole,
                route=route,
                groups=batch * heads * count,
                threads=block.TX * block.TY,
                options={**whole.options, **asdict(block)},
                sizes={**whole.sizes, "blocks": count, "layers": batch * heads},
                when=when,
                loops=ceil_div(keys, 4 * block.TX) * (depth // math.gcd(depth, 4) + block.TX + 3),
            )
