"""What the attention kernels share: the problem's sizes, and split keys with their merge."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from delegate.ops.ir.kernel import Access, Launch, Scratch
from delegate.ops.ir.sizes import Size, ceil_div
from delegate.ops.kernels.tuning.costs import Choice, splits_taken
from delegate.schema.dtypes import DType

FORCED_SPLIT, MERGE = "attention/split", "attention/merge"
_MERGE_THREADS = 128


class Problem(NamedTuple):
    layers: Size  # batches times heads
    queries: Size
    keys: Size
    seen: Size  # the keys that a query sees, on average
    size: int  # the head size of the queries and keys
    value_size: int
    causal: bool
    shared_heads: int

    @property
    def rows(self) -> Size:
        return self.layers * self.queries

    @property
    def depth(self) -> int:
        """The head size, in vectors of four."""
        return -(-self.size // 4)

    @property
    def value_depth(self) -> int:
        return -(-self.value_size // 4)


class Partials(NamedTuple):
    """Where each part of the keys leaves a query's sums, and its maximum and total weight."""

    splits: Size
    accesses: dict[str, Access]

    @staticmethod
    def of(problem: Problem, choices: Sequence[Choice[Any]], most_rows: int) -> "Partials":
        splits = splits_taken(choices)
        reserved = 0 if isinstance(splits, int) else most_rows
        widths = {"chunk_sums": 4 * problem.value_depth, "chunk_weights": 4}
        scratch = {
            name: Scratch((splits, problem.rows, n), DType.FLOAT32, reserved * n)
            for name, n in widths.items()
        }
        return Partials(splits, {name: Access(memory, 2) for name, memory in scratch.items()})

    def merge(self, whole: Launch, problem: Problem, slots: int) -> Iterator[Launch]:
        """The launch that merges the parts, with `slots` threads for each vector of the result."""
        if (self.splits > 1) is not False:
            sinks = {name: access for name, access in whole.reads.items() if name == "sinks"}
            options = {"DV": problem.value_depth, "slots": slots, "threads": _MERGE_THREADS}
            yield replace(
                whole,
                template=MERGE,
                route=MERGE,
                reads=self.accesses | sinks,
                groups=ceil_div(problem.rows * problem.value_depth, _MERGE_THREADS // slots),
                threads=_MERGE_THREADS,
                options={**options, "has_sinks": bool(sinks)},
                sizes={
                    "heads": whole.sizes["heads"],
                    "S": problem.queries,
                    "rows": problem.rows,
                    "splits": self.splits,
                },
                when=self.splits > 1,
                loops=self.splits,
                flops=0,
            )
