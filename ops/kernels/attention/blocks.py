"""Attention for blocks of queries, and the cost model that picks the block and splits the keys."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from delegate.ops.ir.kernel import Access, Caps, Launch
from delegate.ops.ir.sizes import (
    Condition,
    Size,
    all_of,
    ceil_div,
    clamp,
    maximum,
    round_up,
    select,
)
from delegate.ops.kernels.attention.decode import chunk_results
from delegate.ops.kernels.tuning.costs import Cost, best_split, fastest, split_options

SPLIT = "attention/split"
_MOST_SPLITS = 16
_SPLIT_WAVES = (2, 4, 6)  # the keys are split into so many workgroups for each core
_MOST_SUMS = 16  # vectors that a thread keeps in registers
_MERGE_NANOSECONDS = 3000
_MERGED_PER_NANOSECOND = 80  # vectors


@dataclass(frozen=True)
class Block:
    """TX by TY threads, for TM * TY queries and 4 * TX keys at a time. TM is at most 4."""

    TX: int
    TY: int
    TM: int

    @property
    def queries(self) -> int:
        return self.TM * self.TY

    @property
    def keys(self) -> int:
        return 4 * self.TX

    @property
    def name(self) -> str:
        return f"attention/{self.queries}x{self.keys}-{self.TX * self.TY}"

    @property
    def workgroup_bytes(self) -> int:
        """At most."""
        return 16 * (16 * self.queries + 64 * (self.TX + 1) + self.TX * self.TY)

    def loops(self, depth: int, value_depth: int) -> int:
        """A step's iterations, at most: one for each slab, and one to leave each loop."""
        return self.work(depth, value_depth) // 4 + (depth + value_depth) // 16 + 3

    def work(self, depth: int, value_depth: int) -> int:
        """A step's length, in the units of its cost. The softmax takes as long as 4 vectors."""
        return depth + -(-value_depth // self.TX) * self.TX + 4


# `benchmarks/tune_attention.py` fits these, to the steps of `work`. The last fits every device.
BLOCKS = {
    Block(16, 16, 4): Cost(10, 1195, 13, 0, 139),
    Block(16, 8, 4): Cost(2, 804, 25, 0, 74),
    Block(16, 8, 2): Cost(3, 942, 33, 0, 42),
    Block(8, 16, 2): Cost(3, 776, 25, 0, 41),
    Block(8, 8, 2): Cost(3, 806, 45, 0, 12),
}


class Problem(NamedTuple):
    layers: Size  # batches times heads
    queries: Size
    keys: Size  # that a query sees, on average
    depth: int  # in vectors, as is the next
    value_depth: int


def estimate(cost: Cost, cores: int, block: Block, problem: Problem, splits: Size) -> Size:
    """In nanoseconds, without the merge."""
    groups = problem.layers * ceil_div(problem.queries, block.queries) * splits
    steps = ceil_div(ceil_div(problem.keys, splits), block.keys)
    return cost.of(ceil_div(groups, cores), steps * block.work(problem.depth, problem.value_depth))


def usable_blocks(caps: Caps, value_depth: int) -> list[Block]:
    usable = [
        block
        for block in BLOCKS
        if block.workgroup_bytes <= caps.workgroup_bytes
        and block.TM * -(-value_depth // block.TX) <= _MOST_SUMS
    ]
    return [block for block in usable if block.name in caps.forced_routes] or usable


@lru_cache(maxsize=1024)
def choose(caps: Caps, problem: Problem, may_split: bool) -> list[tuple[Block, Condition, Size]]:
    """The blocks that may run, each with when it does and how many workgroups share the keys."""
    blocks = usable_blocks(caps, problem.value_depth)
    return fastest({block: _best_split(caps, block, problem, may_split) for block in blocks})


def _best_split(caps: Caps, block: Block, problem: Problem, may_split: bool) -> tuple[Size, Size]:
    count = maximum(problem.layers * ceil_div(problem.queries, block.queries), 1)
    most = clamp(problem.keys // (2 * block.keys), 1, _MOST_SPLITS) if may_split else 1
    sums = problem.layers * problem.queries * problem.value_depth
    options = split_options(caps.cores, _SPLIT_WAVES, count, most)
    return best_split(
        [3] if SPLIT in caps.forced_routes else options,
        lambda splits: estimate(BLOCKS[block], caps.cores, block, problem, splits),
        lambda splits: _MERGE_NANOSECONDS + splits * sums // _MERGED_PER_NANOSECOND,
    )


def by_blocks(caps: Caps, whole: Launch) -> Iterator[Launch]:
    """The launches that do the work of `whole`, which says what to read, write and mask."""
    (batch, heads, queries, _), keys = whole.reads["q"].tensor.shape, whole.sizes["L"]
    depth, value_depth = whole.options["D"], whole.options["DV"]
    assert isinstance(depth, int) and isinstance(value_depth, int)
    # Causal blocks differ in length, which evens out the cores' work as splitting would.
    seen = clamp(whole.sizes.get("offset", keys) + ceil_div(queries, 2), 0, keys)
    problem = Problem(batch * heads, queries, seen, depth, value_depth)
    choices = choose(caps, problem, not whole.options["causal"])
    merged: Size = 0
    for _, when, splits in choices:
        merged = select(all_of(whole.when, when, splits > 1), splits, merged)
    largest = max(block.queries for block, _, _ in choices)
    chunks = chunk_results(whole, merged, max(_SPLIT_WAVES) * caps.cores * largest)
    reads = {
        n: a if n == "mask" else Access(a.tensor, 3, staged=True) for n, a in whole.reads.items()
    }
    sizes = {**whole.sizes, "layers": problem.layers}
    for block, when, splits in choices:
        count = ceil_div(queries, block.queries)
        chunk = round_up(ceil_div(keys, splits), block.keys)
        for partial, applies in ((False, splits <= 1), (True, splits > 1)):
            if (runs := all_of(whole.when, when, applies)) is not False:
                yield replace(
                    whole,
                    route=block.name + " split" * partial,
                    reads=reads,
                    writes=chunks if partial else whole.writes,
                    groups=problem.layers * count * (splits if partial else 1),
                    threads=block.TX * block.TY,
                    options={**whole.options, **asdict(block), "partial": partial},
                    sizes={**sizes, "blocks": count, **({"chunk": chunk} if partial else {})},
                    when=runs,
                    loops=chunk // block.keys * block.loops(depth, value_depth),
                )
    if (merged > 1) is not False:
        yield replace(
            whole,
            template="attention/merge",
            route="attention/merge",
            reads=chunks,
            groups=ceil_div(problem.layers * queries * value_depth, 128),
            threads=128,
            sizes={**sizes, "splits": merged},
            when=merged > 1,
            flops=0,
        )
