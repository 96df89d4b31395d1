"""The variants of the quantized matmul on ordinary multiply-adds and packed dot products."""

from dataclasses import dataclass

BLOCK = 32  # weights of a row that are decoded together
VECTOR = "quantized/vector"


@dataclass(frozen=True)
class Strip:
    """The parameters of `matmul/quantized_matvec.wgsl`."""

    TX: int
    threads: int = 128
    int16: bool = False  # whether the activations are rounded to int16, for packed dot products

    @property
    def name(self) -> str:
        return f"{VECTOR}{'-int16' * self.int16}-{self.TX}"

    @property
    def rows(self) -> int:
        return 4 * self.threads // self.TX

    @property
    def chunk(self) -> int:
        """The blocks of x that are staged together. Rounding them is work for every thread."""
        return max(self.TX, self.threads // 4) if self.int16 else self.TX


@dataclass(frozen=True)
class Tile:
    """The parameters of `matmul/quantized_tiled.wgsl`."""

    BM: int
    BN: int
    TM: int
    KB: int
    slices: int
    int8: bool  # whether the activations are rounded to int8
    for_any_size: bool = True

    @property
    def BK(self) -> int:
        return BLOCK * self.KB

    @property
    def name(self) -> str:
        return f"quantized/{self.BM}x{self.BN}-{self.threads}{'-int8' * self.int8}"

    @property
    def threads(self) -> int:
        return self.BM // self.TM * self.BN // 8 * self.slices

    @property
    def workgroup_bytes(self) -> int:
        a_lines, b_lines = (10, 9) if self.int8 else (32, 32)
        return 4 * self.KB * (a_lines * self.BM + b_lines * (self.BN + 4))

    def fits(self, available: int, has_offsets: bool) -> bool:
        """Whether that many bytes hold it. With `int8`, the weights' offsets take another line."""
        extra = 4 * self.KB * (self.BN + 4) if self.int8 and has_offsets else 0
        return self.workgroup_bytes + extra <= available


STRIPS = (
    *map(Strip, (4, 8, 16, 32, 64)),
    Strip(8, 128, int16=True),
    Strip(16, 256, int16=True),
    Strip(32, 128, int16=True),
    Strip(64, 256, int16=True),
    Strip(128, 256, int16=True),
)
TILES = (
    Tile(64, 64, 4, 2, 1, int8=True),
    Tile(64, 64, 4, 2, 2, int8=True),
    Tile(32, 32, 4, 4, 4, int8=True),
    Tile(32, 16, 4, 8, 8, int8=True),
    Tile(128, 128, 8, 1, 1, int8=False),
    Tile(64, 64, 8, 1, 2, int8=False),
    Tile(64, 32, 4, 1, 2, int8=False),
    Tile(32, 32, 4, 1, 4, int8=False),
)
