"""Attention for a block of queries in each workgroup, as in FlashAttention."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Launch
from delegate.ops.ir.sizes import all_of, ceil_div, clamp, last_symbol
from delegate.ops.kernels.attention.problem import FORCED_SPLIT, MERGE, Partials, Problem
from delegate.ops.kernels.attention.tiles import MATRIX_TILES, TILES, MatrixTile, Tile
from delegate.ops.kernels.tuning.costs import (
    Candidate,
    Choice,
    Split,
    split_options,
    whole_and_split,
)

AnyTile: TypeAlias = Tile | MatrixTile

_MOST_SPLITS = 16
_WAVES = (2, 4, 6)  # the workgroups per core that a split of the keys may aim for


def candidates(caps: Caps, problem: Problem, half_operands: bool) -> list[Candidate[AnyTile]]:
    is_fixed = last_symbol(problem) < 0
    matrices = [tile for tile in MATRIX_TILES if half_operands and tile.fits(caps, problem)]
    # With sizes that vary, each candidate costs time on the host for every new shape.
    leaves_others = is_fixed or not any(tile.for_any_size for tile in matrices)

    def candidate(tile: AnyTile, is_wanted: bool) -> Candidate[AnyTile]:
        groups = problem.layers * ceil_div(problem.queries, tile.queries)
        # Causal blocks differ in length, which evens out the cores' work as splitting would.
        most = 1 if problem.causal else clamp(problem.keys // (2 * tile.keys), 1, _MOST_SPLITS)
        options = split_options(caps, FORCED_SPLIT, _WAVES, groups, most)
        split = Split(options, MERGE, problem.rows * 4 * problem.value_depth)
        steps, applies = ceil_div(problem.seen, tile.keys), all_of(is_wanted, problem.queries > 1)
        length, cost = tile.step_length(problem), tile.cost(problem)
        return Candidate(tile, tile.name, groups, steps, length, split, applies, cost)

    found = [candidate(tile, leaves_others) for tile in TILES if tile.fits(caps, problem)]
    return found + [candidate(tile, is_fixed or tile.for_any_size) for tile in matrices]


def launches(
    caps: Caps, problem: Problem, whole: Launch, choices: Sequence[Choice[AnyTile]]
) -> Iterator[Launch]:
    """`whole` is the unsplit launch, with the reads, writes and mask that every route shares."""
    largest = max((choice.variant.queries for choice in choices), default=0)
    partials = Partials.of(problem, choices, max(_WAVES) * caps.cores * largest)
    for choice in choices:
        tile = choice.variant
        blocks = ceil_div(problem.queries, tile.queries)
        steps = ceil_div(ceil_div(problem.keys, choice.splits), tile.keys)
        for is_split, when in whole_and_split(choice):
            sizes = {**whole.sizes, "layers": problem.layers, "blocks": blocks}
            base = replace(
                whole,
                route=tile.name + " split" * is_split,
                writes=partials.accesses if is_split else whole.writes,
                groups=problem.layers * blocks * (choice.splits if is_split else 1),
                threads=tile.threads,
                options={**whole.options, "partial": is_split, "rolled": caps.fxc},
                sizes=sizes | ({"chunk": steps * tile.keys} if is_split else {}),
                when=when,
                work=choice.work,
            )
            yield tile.launch(caps, problem, base, steps)
    yield from partials.merge(whole, problem, slots=1)
