"""The tiles of the matmul on subgroup matrices, for float and for quantized weights."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

from delegate.ops.ir.caps import Caps, MatrixShape
from delegate.ops.ir.kernel import Launch
from delegate.ops.kernels.subgroup_matrix import Grid, on_matrices


@dataclass(frozen=True)
class MatrixTile:
    """The parameters of `matmul/matrix.wgsl`."""

    BM: int
    BN: int
    BK: int
    threads: int
    slices: int = 1
    quantized: bool = False
    for_any_size: bool = False  # whether it is a candidate when sizes vary, where few are

    @property
    def name(self) -> str:
        family = "quantized" if self.quantized else "matmul"
        return f"{family}/matrix-{self.BM}x{self.BN}x{self.BK}-{self.threads}"

    def grid(self, unit: MatrixShape) -> Grid:
        subgroups = max(1, self.threads // unit.subgroup_sizes[1])
        return Grid.of(self.BM // unit.M, self.BN // unit.N, subgroups, self.slices)

    def vectors(self, unit: MatrixShape) -> int:
        """Its workgroup memory, which holds the operands and later rows of the result."""
        depth, width = self.BK // unit.per_vector + 1, self.BN // unit.per_vector + 1
        staged = self.BM * depth + (self.BN * depth if self.quantized else self.BK * width)
        grid = self.grid(unit)
        return max(staged, grid.slices * grid.down * unit.M * (self.BN // 4 + 2))

    def launch(self, unit: MatrixShape, base: Launch) -> Launch:
        options = {**base.options, **asdict(self), "vectors": self.vectors(unit)}
        launch = replace(base, template="matmul/matrix", options=options)
        return on_matrices(unit, self.grid(unit), launch)


MATRIX_TILES = (
    MatrixTile(128, 192, 64, 256),
    MatrixTile(128, 128, 64, 256, for_any_size=True),
    MatrixTile(128, 128, 32, 128),
    MatrixTile(128, 96, 64, 128),
    MatrixTile(128, 64, 64, 128),
    MatrixTile(128, 32, 64, 128),
    MatrixTile(128, 16, 32, 128),
    MatrixTile(96, 128, 32, 128),
    MatrixTile(96, 96, 32, 128),
    MatrixTile(64, 96, 64, 128),
    MatrixTile(64, 64, 64, 128, for_any_size=True),
    MatrixTile(64, 64, 32, 128),
    MatrixTile(32, 32, 128, 128, 4),
    MatrixTile(32, 32, 64, 128, 2, for_any_size=True),
)
QUANTIZED_MATRIX_TILES = tuple(
    replace(tile, quantized=True)
    for tile in (
        MatrixTile(128, 128, 64, 256),
        MatrixTile(128, 128, 64, 128, for_any_size=True),
        MatrixTile(64, 64, 64, 128, for_any_size=True),
        MatrixTile(64, 64, 32, 128),
        MatrixTile(32, 128, 64, 128, for_any_size=True),
        MatrixTile(32, 32, 128, 128, 4, for_any_size=True),
        MatrixTile(16, 64, 128, 128, for_any_size=True),
    )
)


def usable_matrix_tiles(caps: Caps, tiles: Iterable[MatrixTile]) -> list[MatrixTile]:
    unit = caps.matrix
    return [tile for tile in tiles if unit and 16 * tile.vectors(unit) <= caps.workgroup_bytes]
