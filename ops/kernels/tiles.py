"""The matmul's tiles, and the cost model that picks one for a shape."""

from dataclasses import dataclass
from functools import lru_cache

from delegate.ops.core.kernel import Caps
from delegate.ops.core.sizes import (
    Condition,
    Size,
    ceil_div,
    clamp,
    equal,
    maximum,
    minimum,
    round_up,
    select,
)


@dataclass(frozen=True)
class Tile:
    BM: int
    BN: int
    BK: int
    TM: int = 0  # 0 for the kernel for a few rows
    TN: int = 4
    slices: int = 1
    ahead: int = 1
    half: int = 0  # how many products are summed in f16; 0 for f32 throughout
    flip: bool = False
    roll: int = 0

    @property
    def name(self) -> str:
        if not self.TM:
            return f"matmul/rows-{self.BM}"
        shape = f"{self.BM}x{self.BN}x{self.BK}-{self.TM}x{self.TN}"
        return f"matmul/{shape}-{self.threads}{'a' * (self.ahead - 1)}{f'h{self.half}' * bool(self.half)}{'f' * self.flip}{f'r{self.roll}' * bool(self.roll)}"

    @property
    def threads(self) -> int:
        return (self.BM // self.TM if self.TM else 1) * (self.BN // self.TN) * self.slices

    @property
    def workgroup_bytes(self) -> int:
        if not self.TM:
            return 16 * self.BM * self.threads
        a = self.BK * (self.BM // 4 + 1) if self.flip else self.BM * (self.BK // 4 + 1)
        staged = a + self.BK * self.BN // 4
        summed = self.TM * self.threads if self.slices > 1 else 0
        return 8 * staged + 16 * summed if self.half else 16 * max(staged, summed)


TILES = [
    Tile(128, 64, 16, 8, 8),
    Tile(64, 64, 16, 8, 4),
    Tile(64, 32, 32, 8, 4, slices=2),
    Tile(32, 32, 32, 4, 4, slices=4),
    Tile(16, 32, 64, 4, 4, slices=8),
    Tile(4, 32, 128, slices=32),
    Tile(1, 32, 128, slices=32),
]


@dataclass(frozen=True)
class Choice:
    tile: Tile
    when: Condition
    splits: Size


@lru_cache(maxsize=1024)
def choose(caps: Caps, batches: Size, m: Size, n: Size, k: Size) -> list[Choice]:
    """The tiles that may run, each with when it does and how many workgroups share K."""
    usable = [tile for tile in TILES if tile.workgroup_bytes <= caps.workgroup_bytes]
    usable = [tile for tile in usable if tile.name in caps.forced_routes] or usable
    best: Size = 0
    least: Size | None = None
    all_splits = []
    for number, tile in enumerate(usable):
        count = maximum(batches * ceil_div(m, tile.BM) * ceil_div(n, tile.BN), 1)
        splits = clamp(minimum(caps.cores // count, k // 256), 1, 16)
        if "matmul/split" in caps.forced_routes:
            splits = 3
        all_splits.append(splits)
        reuse = 64 * (tile.BM + tile.BN) // 4 + tile.BM * tile.BN
        cost = ceil_div(count * splits, caps.cores) * reuse * chunk_of(tile, k, splits)
        cost = cost + select(splits > 1, 400000, 0)
        best = number if least is None else select(cost < least, number, best)
        least = cost if least is None else minimum(cost, least)
    choices = [Choice(tile, equal(best, i), all_splits[i]) for i, tile in enumerate(usable)]
    return [choice for choice in choices if choice.when is not False]


def chunk_of(tile: Tile, k: Size, splits: Size) -> Size:
    """How much of K each workgroup takes."""
    return round_up(ceil_div(k, splits), tile.BK)
