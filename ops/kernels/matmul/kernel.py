"""The matmul kernel: y[batch, M, N] = a[batch, M, K] @ b[batch, K, N], summed in float32.

Linear layers, convolutions and quantized weights differ only in what the generated loads do.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import ClassVar

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Kernel, Launch
from delegate.ops.ir.sizes import Size, divides, highest, last_symbol
from delegate.ops.ir.tensor import Tensor
from delegate.ops.kernels.folds import Fold, with_folds
from delegate.ops.kernels.matmul.matrix_tiles import MATRIX_TILES, MatrixTile, usable_matrix_tiles
from delegate.ops.kernels.matmul.split_k import Problem, tiled_launches
from delegate.ops.kernels.matmul.tiles import NARROW, Tile, usable_tiles
from delegate.ops.kernels.subgroup_matrix import operand
from delegate.ops.kernels.tuning.costs import EVERY_CANDIDATE, Choice, choose

_MOST_VECTOR_STEPS = 4  # unrolled steps of a one-row matvec, whose loads overlap


@dataclass(frozen=True)
class Matmul(Kernel):
    """`b` may have more columns than the result, as a packed weight does."""

    half_operands: bool = False  # whether a and b may be rounded to float16, for subgroup matrices
    half_sums: bool = False  # whether runs of products may also be summed in float16
    streams: ClassVar[bool] = False
    half_storage: ClassVar[bool] = True

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        a, b = args
        batches, m, n = out.shape
        problem = Problem(batches, m, n, a.shape[2])

        def complete(tile: Tile | MatrixTile, base: Launch, chunk: Size) -> Launch:
            if isinstance(tile, Tile):
                return _on_multiply_adds(caps, tile, base, a, b, chunk)
            unit = caps.matrix
            assert unit is not None
            reads = {"a": operand(unit, a), "b": operand(unit, b)}
            options = {"ragged": not divides(tile.BK, problem.k), "gate": ()}
            return tile.launch(unit, replace(base, reads=reads, options=options))

        return tiled_launches(caps, problem, _choices(caps, self, problem), out, complete)


@lru_cache(maxsize=1024)
def _choices(caps: Caps, kernel: Matmul, problem: Problem) -> list[Choice[Tile | MatrixTile]]:
    matrices = usable_matrix_tiles(caps, MATRIX_TILES) if kernel.half_operands else []
    tiles = usable_tiles(caps, kernel.half_sums, problem.k)
    if matrices:  # the others can win only for a few rows, or for small fixed shapes
        is_fixed = last_symbol(problem) < 0
        kept = [tile for tile in tiles if not tile.TM or (is_fixed and not tile.half)]
        tiles = [tile for tile in tiles if tile in kept or tile.name in caps.forced_routes]
    every: list[Tile | MatrixTile] = [*tiles, *matrices]
    candidates = problem.candidates(caps, every)
    if EVERY_CANDIDATE not in caps.forced_routes:  # checks and tuning try it on their wide layers
        is_few = problem.groups(NARROW) <= caps.cores
        candidates = [c._replace(applies=is_few) if c.variant is NARROW else c for c in candidates]
    # A norm is fused only into the launch right after it, so that tile comes first.
    return sorted(choose(caps, candidates), key=lambda choice: choice.variant is not NARROW)


def _on_multiply_adds(
    caps: Caps, tile: Tile, base: Launch, a: Tensor, b: Tensor, chunk: Size
) -> Launch:
    options = {**asdict(tile), "ragged": not divides(tile.BK if tile.TM else 4, a.shape[2])}
    reads = {"a": Access(a, 2, staged=tile.TM > 0), "b": Access(b, 2, staged=tile.TM > 0)}
    launch = replace(base, reads=reads, options=options, loops=tile.loops(chunk))
    if tile.TM:
        return replace(launch, template="matmul/tiled", enables=("f16",) * tile.half)
    unrolled = max(1, min(highest(chunk) // tile.BK, _MOST_VECTOR_STEPS // tile.BM))
    launch = replace(launch, template="matmul/matvec", options={**options, "unrolled": unrolled})
    slices = Fold(tile.threads, tile.slices, tile.BN // 4, caps.subgroup, most_read=32)
    everyone = Fold(tile.threads, tile.threads, 1, caps.subgroup)  # for `after_norm`
    return with_folds(caps, launch, across_slices=slices, everyone=everyone)
