"""Attention a query at a time, for decoding: the keys are split across workgroups."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Launch
from delegate.ops.ir.sizes import ceil_div, maximum
from delegate.ops.kernels.attention.problem import MERGE, Partials, Problem
from delegate.ops.kernels.folds import Fold, with_folds
from delegate.ops.kernels.tuning.costs import (
    Candidate,
    Choice,
    Split,
    split_options,
    whole_and_split,
)

ROUTE, FORCED_SPLIT = "attention/decode", "attention/decode-split"
_THREADS = 256
_WAVES = (3,)  # the keys are split until there are this many workgroups for each core
_MERGE_SLOTS = 8
_MOST_QUERIES = 8


@dataclass(frozen=True)
class Tile:
    """The parameters of `attention/decode.wgsl`: G heads with one cache, `keys` at a time."""

    G: int
    keys: int
    lanes: int

    def workgroup_bytes(self, depth: int) -> int:
        return self.G * (16 * (depth + 3) + 20 * self.keys + 4096 + 2048 // self.lanes)


def candidates(caps: Caps, problem: Problem) -> list[Candidate[Tile]]:
    """One head alone, which suits few keys; and as many heads as can share each load."""
    lanes = max(8, 1 << (problem.value_depth - 1).bit_length())
    alone = Tile(1, 128 if max(problem.depth, lanes) <= 16 else 64, lanes)
    groupings = (Tile(n, 64, lanes) for n in (4, 3, 2, 1) if problem.shared_heads % n == 0)
    grouped = next(t for t in groupings if t.workgroup_bytes(problem.depth) <= caps.workgroup_bytes)

    def candidate(tile: Tile) -> Candidate[Tile]:
        groups, steps = problem.rows // tile.G, ceil_div(problem.keys, tile.keys)
        options = split_options(caps, FORCED_SPLIT, _WAVES, groups, maximum(steps, 1))
        split = Split(options, f"{MERGE}-{_MERGE_SLOTS}", problem.rows * 4 * problem.value_depth)
        return Candidate(
            tile,
            ROUTE,
            groups,
            steps,
            step_length=(problem.depth + lanes) // 8 + 2,
            split=split if tile == grouped else None,
            applies=problem.queries <= _MOST_QUERIES,
            cost=f"{ROUTE}-{tile.G}x{tile.keys}",
        )

    tiles = [grouped] if FORCED_SPLIT in caps.forced_routes else dict.fromkeys([alone, grouped])
    return [candidate(tile) for tile in tiles]


def launches(
    caps: Caps, problem: Problem, whole: Launch, choices: Sequence[Choice[Tile]]
) -> Iterator[Launch]:
    """`whole` is the unsplit launch, with the reads, writes and mask that every route shares."""
    largest = max((choice.variant.G for choice in choices), default=0)
    partials = Partials.of(problem, choices, max(_WAVES) * caps.cores * largest)
    reads = {name: access for name, access in whole.reads.items() if name != "spans"}
    reads |= {"mask": Access(whole.reads["mask"].tensor)} if "mask" in whole.reads else {}
    for choice in choices:
        tile = choice.variant
        for is_split, when in whole_and_split(choice):
            splits = choice.splits if is_split else 1
            steps = ceil_div(ceil_div(problem.keys, tile.keys), splits)
            batches = whole.reads["q"].tensor.shape[0]
            options = {"partial": is_split, "rolled": caps.fxc, "made": {}}
            launch = replace(
                whole,
                template=ROUTE,
                route=ROUTE + " split" * is_split,
                reads=reads,
                writes=partials.accesses if is_split else whole.writes,
                groups=splits * (problem.rows // tile.G),
                threads=_THREADS,
                options={**whole.options, **asdict(tile), **options},
                # A size of 0 is passed at run time, so a loop that starts there is not unrolled.
                sizes={**whole.sizes, "batches": batches, "chunk": steps * tile.keys, "zero": 0},
                when=when,
                loops=2 * (tile.G + 1) * steps + 2,
                work=choice.work,
            )
            yield with_folds(caps, launch, along_key=Fold(_THREADS, 4, 1, caps.subgroup))
    yield from partials.merge(whole, problem, _MERGE_SLOTS)
