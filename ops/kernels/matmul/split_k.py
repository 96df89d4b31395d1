"""What every tiled matmul shares: its candidate, its sizes, and split-K with the final sum."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeVar

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Launch, Scratch
from delegate.ops.ir.sizes import Condition, Size, ceil_div, clamp, last_symbol, round_up
from delegate.ops.ir.tensor import Tensor
from delegate.ops.kernels.tuning.costs import (
    Candidate,
    Choice,
    Split,
    split_options,
    splits_taken,
    whole_and_split,
)
from delegate.schema.dtypes import DType

FORCED_SPLIT, _SUM = "matmul/split", "matmul/sum"
_MOST_SPLITS = 16
_WAVES = (1, 2, 3)  # the workgroups per core that split-K may aim for


class Tiling(Protocol):
    @property
    def BM(self) -> int: ...
    @property
    def BN(self) -> int: ...
    @property
    def BK(self) -> int: ...
    @property
    def threads(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def for_any_size(self) -> bool: ...


_Tile = TypeVar("_Tile", bound=Tiling)


class Problem(NamedTuple):
    batches: Size
    m: Size
    n: Size
    k: Size

    def groups(self, tile: Tiling) -> Size:
        return self.batches * ceil_div(self.m, tile.BM) * ceil_div(self.n, tile.BN)

    def candidates(
        self, caps: Caps, tiles: Sequence[_Tile], may_split: bool = True
    ) -> list[Candidate[_Tile]]:
        def candidate(tile: _Tile) -> Candidate[_Tile]:
            groups, most = self.groups(tile), clamp(self.k // max(2 * tile.BK, 64), 1, _MOST_SPLITS)
            options = split_options(caps, FORCED_SPLIT, _WAVES, groups, most)
            split = Split(options, _SUM, self.batches * self.m * self.n) if may_split else None
            applies = tile.for_any_size or last_symbol(self) < 0
            return Candidate(tile, tile.name, groups, ceil_div(self.k, tile.BK), 1, split, applies)

        return [candidate(tile) for tile in tiles]


def tiled_launches(
    caps: Caps,
    problem: Problem,
    choices: Sequence[Choice[_Tile]],
    out: Tensor,
    complete: Callable[[_Tile, Launch, Size], Launch],
) -> Iterator[Launch]:
    """For `out` [batches, M, N]. `complete` gets a tile, the launch so far and its share of K, and
    adds the template and the reads."""
    (batches, m, n, k), splits = problem, splits_taken(choices)
    width = ceil_div(n, 4)
    # K is split only while the tiles are too few for the cores, which bounds the partial sums.
    largest = max((choice.variant.BM * choice.variant.BN for choice in choices), default=0)
    reserve = 0 if isinstance(splits, int) else max(_WAVES) * caps.cores * largest
    partial = Scratch((splits * batches, m, 4 * width), DType.FLOAT32, reserve)
    for choice in choices:
        tile = choice.variant
        for is_split, when in whole_and_split(choice):
            count = choice.splits if is_split else 1
            chunk = round_up(ceil_div(k, count), tile.BK)
            sizes = {"batches": batches, "M": m, "N": n, "K": k, "chunk": chunk}
            sizes |= {"tiles_m": ceil_div(m, tile.BM), "tiles_n": ceil_div(n, tile.BN)}
            base = Launch(
                "",
                tile.name + " split" * is_split,
                {},
                {"y": Access(partial if is_split else out, 2)},
                groups=count * problem.groups(tile),
                threads=tile.threads,
                sizes=sizes,
                when=when,
                loops=chunk // tile.BK + 2,
                flops=2 * batches * m * n * k,
            )
            yield replace(complete(tile, base, chunk), work=choice.work)
    if (splits > 1) is not False:
        yield sum_of_layers(partial, out, splits, splits > 1)


def sum_of_layers(partial: Scratch, out: Tensor, splits: Size, when: Condition) -> Launch:
    """Adds up `partial` [splits * batches, M, N rounded up to a multiple of 4]."""
    (batches, m, _), width = out.shape, partial.shape[2] // 4
    return Launch(
        _SUM,
        _SUM,
        {"x": Access(partial, 2)},
        {"y": Access(out, 2)},
        groups=ceil_div(batches * m * width, 128),
        threads=128,
        options={"unrolled": splits if isinstance(splits, int) else 8},
        sizes={"batches": batches, "M": m, "width": width, "splits": splits},
        when=when,
    )
