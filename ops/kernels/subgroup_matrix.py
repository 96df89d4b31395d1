"""What the kernels on subgroup matrices share: how subgroups divide a tile, and the launch."""

from dataclasses import dataclass, replace

from delegate.ops.ir.caps import MatrixShape
from delegate.ops.ir.kernel import Access, Launch, Scratch
from delegate.ops.ir.tensor import Tensor


@dataclass(frozen=True)
class Grid:
    """Subgroups, `down` by `across`, each with `rows` by `columns` matrices of the result.
    `slices` copies of the grid divide the inner dim. Any further subgroups only load and store."""

    down: int
    across: int
    slices: int
    rows: int
    columns: int

    @staticmethod
    def of(rows: int, columns: int, subgroups: int, slices: int = 1) -> "Grid":
        """Divides `rows` by `columns` matrices into near-square parts, which load the least."""
        grid = Grid(1, 1, min(slices, subgroups), rows, columns)
        while 2 * grid.subgroups <= subgroups:
            can_halve_rows, can_halve_columns = grid.rows % 2 == 0, grid.columns % 2 == 0
            if can_halve_rows and (grid.rows >= grid.columns or not can_halve_columns):
                grid = replace(grid, down=2 * grid.down, rows=grid.rows // 2)
            elif can_halve_columns:
                grid = replace(grid, across=2 * grid.across, columns=grid.columns // 2)
            else:
                break
        return grid

    def rows_at_once(self, room: int) -> int:
        """The largest equal share of a subgroup's rows that is at most `room`."""
        return max(count for count in range(1, room + 1) if self.rows % count == 0)

    @property
    def subgroups(self) -> int:
        return self.down * self.across * self.slices


def operand(unit: MatrixShape, x: Tensor | Scratch) -> Access:
    """Loads along the last dim, in the type that the unit multiplies."""
    return Access(x, len(x.shape) - 1, staged=True, packed=unit.operand)


def on_matrices(unit: MatrixShape, grid: Grid, launch: Launch) -> Launch:
    """The launch with what `shaders/parts/matrix.wgsl` needs."""
    has_idle = grid.subgroups * unit.subgroup_sizes[0] < launch.threads
    options = {"unit": unit, "grid": grid, "has_idle": has_idle, "threads": launch.threads}
    enables = ("f16",) * (unit.operand == "f16") + (
        "subgroups",
        "chromium_experimental_subgroup_matrix",
    )
    return replace(
        launch, options={**launch.options, **options}, enables=enables, by_subgroups=True
    )
