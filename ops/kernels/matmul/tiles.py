"""The tiles of the float matmul on ordinary multiply-adds."""

from dataclasses import dataclass

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.sizes import Size, ceil_div, highest

_QUICKLY_COMPILED_SUMS = 32  # of a thread


@dataclass(frozen=True)
class Tile:
    """The parameters of `matmul/tiled.wgsl`, or with no TM, those of `matmul/matvec.wgsl`."""

    BM: int
    BN: int
    BK: int
    TM: int
    TN: int
    slices: int
    half: bool = False
    flip: bool = False
    eager: bool = False  # whether to fetch with no branch, which measures faster for a few tiles
    # Whether it is a candidate when sizes vary. Few are, as each may have to be compiled.
    for_any_size: bool = True
    # Whether it is only for columns too few to fill the cores. It saves their split-K, and reads
    # the weights in runs too short for a wide layer.
    narrow: bool = False

    @property
    def name(self) -> str:
        if not self.TM:
            return f"matmul/rows-{self.BM}{'-narrow' * self.narrow}"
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
        """A bound on a thread's loop iterations. If f16 sums overflow, each is summed again."""
        vectors = ceil_div(self.TM, self.slices) * self.TN // 4
        return k // self.BK + 2 + vectors * (k * self.half + 2)


NARROW = Tile(1, 8, 512, 0, 4, 128, narrow=True)
TILES = (
    Tile(128, 128, 16, 16, 8, 1, flip=True, eager=True, for_any_size=False),
    Tile(128, 64, 16, 8, 8, 1, flip=True),
    Tile(64, 128, 16, 8, 8, 1, flip=True, eager=True, for_any_size=False),
    Tile(128, 32, 16, 8, 4, 1, flip=True, for_any_size=False),
    Tile(64, 64, 32, 8, 8, 2, for_any_size=False),
    Tile(64, 64, 16, 8, 4, 1),
    Tile(64, 32, 32, 8, 4, 2, for_any_size=False),
    Tile(32, 64, 32, 4, 8, 2),
    Tile(64, 16, 32, 4, 4, 2, for_any_size=False),
    Tile(32, 32, 128, 8, 4, 8),
    Tile(32, 32, 32, 4, 4, 2),
    Tile(16, 32, 64, 4, 4, 4),
    Tile(16, 16, 128, 4, 4, 16, for_any_size=False),
    Tile(4, 32, 128, 0, 4, 32),
    Tile(1, 32, 128, 0, 4, 32),
    NARROW,
    Tile(64, 64, 64, 8, 4, 1, half=True, eager=True),
    Tile(64, 64, 32, 8, 4, 1, half=True, eager=True),
    Tile(64, 32, 64, 4, 4, 1, half=True),
    Tile(32, 64, 64, 4, 4, 1, half=True),
    Tile(16, 32, 256, 4, 4, 8, half=True),
    Tile(16, 32, 128, 4, 4, 4, half=True),
)


def usable_tiles(caps: Caps, half_sums: bool, k: Size) -> list[Tile]:
    def can_sum_halves(tile: Tile) -> bool:
        finishes = caps.loop_budget is None or highest(tile.loops(k)) <= caps.loop_budget
        return half_sums and caps.f16 and finishes

    fitting = (tile for tile in TILES if tile.workgroup_bytes <= caps.workgroup_bytes)
    if caps.fxc:
        fitting = (tile for tile in fitting if tile.TM * tile.TN <= _QUICKLY_COMPILED_SUMS)
    return [tile for tile in fitting if not tile.half or can_sum_halves(tile)]
