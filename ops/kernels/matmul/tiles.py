"""The matmul's tiles, and the cost model that picks one for a shape."""

from dataclasses import astuple, dataclass
from functools import lru_cache

from delegate.ops.ir.kernel import Caps
from delegate.ops.ir.sizes import (
    Condition,
    Size,
    ceil_div,
    clamp,
    highest,
    last_symbol,
    maximum,
    round_up,
)
from delegate.ops.kernels.tuning.costs import Cost, best_split, fastest, split_options

_MOST_SPLITS = 16
MOST_SPLIT_WAVES = 3  # K is split only until there are this many workgroups for each core
_SUM_NANOSECONDS = 2500  # the launch that adds up the splits
_SUMMED_PER_NANOSECOND = 400


@dataclass(frozen=True)
class Tile:
    """The parameters of `matmul.wgsl`, or with no TM, those of `matvec.wgsl`."""

    BM: int
    BN: int
    BK: int
    TM: int
    TN: int
    slices: int
    half: bool = False
    flip: bool = False

    @property
    def name(self) -> str:
        if not self.TM:
            return f"matmul/rows-{self.BM}"
        return f"matmul/{self.BM}x{self.BN}x{self.BK}{'-f16' * self.half}"

    @property
    def threads(self) -> int:
        return (self.BM // self.TM if self.TM else 1) * (self.BN // self.TN) * self.slices

    @property
    def workgroup_bytes(self) -> int:
        if not self.TM:
            return 16 * self.BM * self.threads
        tx, ty, depth = self.BN // self.TN, self.BM // self.TM, self.BK // (8 if self.half else 4)
        lanes = max(tx, ty)
        staged = (self.BM + 4 * max(self.BN // 4, lanes)) * depth
        summed = self.TM * self.threads if self.slices > 1 else 0
        padded = staged if self.half else max(staged, summed)
        return 16 * (padded // lanes * (lanes + (2 if depth == 4 else 1)) + summed * self.half)

    def loops(self, k: Size) -> Size:
        """A thread's most iterations. One whose f16 sums overflow goes over K for each vector."""
        vectors = ceil_div(self.TM, self.slices) * self.TN // 4
        return k // self.BK + 2 + vectors * (k * self.half + 2)


# `benchmarks/tune_matmul.py` fits these, to steps of BK.
TILES: dict[Tile, Cost] = {
    Tile(128, 128, 16, 16, 8, 1, flip=True): Cost(2, 2378, 2516, 1781, 327),
    Tile(128, 64, 16, 8, 8, 1, flip=True): Cost(3, 2666, 213, 417, 704),
    Tile(64, 128, 16, 8, 8, 1, flip=True): Cost(5, 2394, 325, 418, 713),
    Tile(128, 32, 16, 8, 4, 1, flip=True): Cost(3, 1814, 248, 197, 399),
    Tile(64, 64, 32, 8, 8, 2): Cost(2, 2855, 307, 0, 778),
    Tile(64, 64, 16, 8, 4, 1): Cost(5, 1659, 262, 277, 421),
    Tile(64, 32, 32, 8, 4, 2): Cost(2, 1737, 266, 0, 413),
    Tile(32, 64, 32, 4, 8, 2): Cost(4, 1842, 246, 0, 471),
    Tile(64, 16, 32, 4, 4, 2): Cost(2, 1076, 423, 0, 166),
    Tile(32, 32, 128, 8, 4, 8): Cost(12, 905, 0, 913, 1235),
    Tile(32, 32, 32, 4, 4, 2): Cost(5, 1023, 336, 0, 219),
    Tile(16, 32, 64, 4, 4, 4): Cost(3, 794, 422, 0, 221),
    Tile(16, 16, 128, 4, 4, 16): Cost(12, 816, 246, 362, 455),
    Tile(4, 32, 128, 0, 4, 32): Cost(11, 789, 320, 0, 253),
    Tile(1, 32, 128, 0, 4, 32): Cost(3, 60, 595, 0, 0),
    Tile(64, 64, 64, 8, 4, 1, half=True): Cost(2, 1663, 979, 286, 649),
    Tile(64, 64, 32, 8, 4, 1, half=True): Cost(3, 1249, 554, 400, 430),
    Tile(64, 32, 64, 4, 4, 1, half=True): Cost(2, 1204, 413, 0, 532),
    Tile(32, 64, 64, 4, 4, 1, half=True): Cost(4, 1590, 367, 0, 582),
    Tile(16, 32, 256, 4, 4, 8, half=True): Cost(11, 1079, 0, 578, 1249),
    Tile(16, 32, 128, 4, 4, 4, half=True): Cost(12, 1056, 312, 311, 445),
}
# Each route that a call takes for the first time is compiled then, so varying sizes get fewer.
_ONLY_FOR_FIXED_SIZES = {
    *[(128, 128, 16), (64, 128, 16), (128, 32, 16), (64, 64, 32), (64, 32, 32)],
    *[(64, 16, 32), (16, 16, 128)],
}


@dataclass(frozen=True)
class Choice:
    tile: Tile
    when: Condition
    splits: Size


def chunk_of(tile: Tile, k: Size, splits: Size) -> Size:
    """How much of K each workgroup takes."""
    return round_up(ceil_div(k, splits), tile.BK)


def _candidates(caps: Caps, half: bool, varies: bool, k: Size) -> list[Tile]:
    def can_sum_halves(tile: Tile) -> bool:
        finishes = caps.loop_budget is None or highest(tile.loops(k)) <= caps.loop_budget
        return half and caps.f16 and finishes

    usable = [
        tile
        for tile in TILES
        if tile.workgroup_bytes <= caps.workgroup_bytes and (not tile.half or can_sum_halves(tile))
    ]
    forced = [tile for tile in usable if tile.name in caps.forced_routes]
    if varies:
        skipped = _ONLY_FOR_FIXED_SIZES
        usable = [tile for tile in usable if tile.half or astuple(tile)[:3] not in skipped]
    return forced or usable


@lru_cache(maxsize=1024)
def choose(caps: Caps, half: bool, batches: Size, m: Size, n: Size, k: Size) -> list[Choice]:
    """The tiles that may run, each with when it does and how many workgroups share K."""
    tiles = _candidates(caps, half, last_symbol([batches, m, n, k]) >= 0, k)
    timed = {tile: _best_split(caps, tile, batches, m, n, k) for tile in tiles}
    return [Choice(*choice) for choice in fastest(timed)]


def estimate(cost: Cost, cores: int, tile: Tile, count: Size, k: Size, splits: Size) -> Size:
    """The time for `count` tiles, without that for adding up the splits."""
    return cost.of(ceil_div(count * splits, cores), ceil_div(ceil_div(k, splits), tile.BK))


def _best_split(
    caps: Caps, tile: Tile, batches: Size, m: Size, n: Size, k: Size
) -> tuple[Size, Size]:
    count = maximum(batches * ceil_div(m, tile.BM) * ceil_div(n, tile.BN), 1)
    most = clamp(k // max(2 * tile.BK, 64), 1, _MOST_SPLITS)
    options = split_options(caps.cores, range(1, MOST_SPLIT_WAVES + 1), count, most)
    return best_split(
        [3] if "matmul/split" in caps.forced_routes else options,
        lambda splits: estimate(TILES[tile], caps.cores, tile, count, k, splits),
        lambda splits: _SUM_NANOSECONDS + splits * batches * m * n // _SUMMED_PER_NANOSECOND,
    )
