"""The tiles of attention by blocks of queries: on multiply-adds, and on subgroup matrices."""

from dataclasses import asdict, dataclass, replace

from delegate.ops.ir.caps import Caps, MatrixShape
from delegate.ops.ir.kernel import Launch
from delegate.ops.ir.sizes import Size
from delegate.ops.kernels.attention.problem import Problem
from delegate.ops.kernels.subgroup_matrix import Grid, on_matrices, operand

_MOST_SUMS = 16  # vectors that a thread keeps in registers
_MOST_MATRIX_FLOATS = 200  # of queries and results, in one thread's registers


@dataclass(frozen=True)
class Tile:
    """The parameters of `attention/blocks.wgsl`: TX by TY threads, for TM * TY queries and 4 * TX
    keys at a time. TM is at most 4."""

    TX: int
    TY: int
    TM: int
    for_any_size = True

    @property
    def queries(self) -> int:
        return self.TM * self.TY

    @property
    def keys(self) -> int:
        return 4 * self.TX

    @property
    def threads(self) -> int:
        return self.TX * self.TY

    @property
    def name(self) -> str:
        return f"attention/{self.queries}x{self.keys}-{self.threads}"

    @property
    def workgroup_bytes(self) -> int:
        """An upper bound on the workgroup memory, for any head size."""
        return 16 * (16 * self.queries + 64 * (self.TX + 1) + self.threads)

    def fits(self, caps: Caps, problem: Problem) -> bool:
        sums = self.TM * -(-problem.value_depth // self.TX)
        return self.workgroup_bytes <= caps.workgroup_bytes and sums <= _MOST_SUMS

    def cost(self, problem: Problem) -> str:
        return self.name

    def step_length(self, problem: Problem) -> int:
        """The work of one loop step, in vectors along a head. The softmax counts as 4."""
        return problem.depth + -(-problem.value_depth // self.TX) * self.TX + 4

    def launch(self, caps: Caps, problem: Problem, base: Launch, steps: Size) -> Launch:
        reads = {name: replace(a, staged=name in ("q", "k", "v")) for name, a in base.reads.items()}
        # A step has one iteration for each slab, and one to leave each loop.
        loops = self.step_length(problem) // 4 + (problem.depth + problem.value_depth) // 16 + 3
        options = {**base.options, **asdict(self)}
        return replace(
            base, template="attention/blocks", reads=reads, options=options, loops=steps * loops
        )


@dataclass(frozen=True)
class MatrixTile:
    """The parameters of `attention/matrix.wgsl`."""

    queries: int
    keys: int
    threads: int
    for_any_size: bool = False

    @property
    def name(self) -> str:
        return f"attention/matrix-{self.queries}x{self.keys}-{self.threads}"

    def fits(self, caps: Caps, problem: Problem) -> bool:
        if caps.matrix is None or self.threads < caps.matrix.subgroup_sizes[1]:
            return False
        floats = (problem.size // 2 + problem.value_size) * self.queries // self.threads
        nbytes = 16 * self._vectors(caps.matrix, problem) + 8 * self.threads + 16
        return nbytes <= caps.workgroup_bytes and floats <= _MOST_MATRIX_FLOATS

    def cost(self, problem: Problem) -> str:
        """The key into the cost table. Wide heads have their own, as their occupancy is lower."""
        return self.name + "-wide" * (problem.size + problem.value_size > 128)

    def step_length(self, problem: Problem) -> int:
        """The work of one loop step, in matrices of 16 along a head. The softmax counts as 8."""
        return -(-problem.size // 16) + -(-problem.value_size // 16) + 8

    def launch(self, caps: Caps, problem: Problem, base: Launch, steps: Size) -> Launch:
        unit = caps.matrix
        assert unit is not None
        reads = {name: replace(a, staged=name == "mask") for name, a in base.reads.items()}
        reads |= {name: operand(unit, reads[name].tensor) for name in "qkv"}
        depth, value_depth = _padded(unit, problem)
        options = {**base.options, **asdict(self), "vectors": self._vectors(unit, problem)}
        options |= {"size": problem.size, "value_size": problem.value_size}
        options |= {"depth": depth, "value_depth": value_depth}
        launch = replace(
            base, template="attention/matrix", reads=reads, options=options, loops=steps
        )
        grid = Grid.of(self.queries // unit.M, 1, self.threads // unit.subgroup_sizes[1])
        return on_matrices(unit, grid, launch)

    def _vectors(self, unit: MatrixShape, problem: Problem) -> int:
        """Its workgroup memory: keys, values and scores. The queries borrow the last two's room."""
        depth, value_depth = (n // unit.per_vector + 1 for n in _padded(unit, problem))
        rest = self.keys * value_depth + self.queries * (self.keys // 4 + 1)
        return self.keys * depth + max(rest, self.queries * depth)


def _padded(unit: MatrixShape, problem: Problem) -> tuple[int, int]:
    """The head sizes, in whole matrices."""
    return problem.size + -problem.size % unit.K, problem.value_size + -problem.value_size % unit.N


# The last tile fits every device.
TILES = (Tile(16, 16, 4), Tile(16, 8, 4), Tile(16, 8, 2), Tile(8, 16, 2), Tile(8, 8, 2))
MATRIX_TILES = (
    MatrixTile(64, 64, 128),
    MatrixTile(64, 32, 128, for_any_size=True),
    MatrixTile(32, 64, 128),
    MatrixTile(32, 32, 64, for_any_size=True),
    MatrixTile(16, 128, 128),
)
