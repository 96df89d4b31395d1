"""Attention a query at a time, for decoding: the keys are split across workgroups."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from delegate.ops.ir.kernel import Access, Caps, Launch, Scratch
from delegate.ops.ir.sizes import (
    Condition,
    Size,
    all_of,
    ceil_div,
    clamp,
    maximum,
    negate,
    round_up,
    select,
)
from delegate.schema.dtypes import DType

ROUTE = "attention/decode"
_MOST_WAVES = 3  # the keys are split until there are this many workgroups for each core
_UNSPLIT_STEPS = 3  # merging the splits takes as long as these


@dataclass(frozen=True)
class _Team:
    """The parameters of `attention_rows.wgsl`."""

    G: int
    D: int
    DV: int
    lanes: int
    keys: int

    @property
    def workgroup_bytes(self) -> int:
        return self.G * (16 * (self.D + 3) + 20 * self.keys + 4096 + 2048 // self.lanes)


def chunk_results(whole: Launch, splits: Size, most_rows: int) -> dict[str, Access]:
    """Where workgroups leave each query's sums, maximum and total weight, for their keys."""
    batch, heads, queries, size = whole.writes["y"].tensor.shape
    assert isinstance(size, int)
    widths = {"chunk_sums": size + -size % 4, "chunk_weights": 4}
    reserved = 0 if isinstance(splits, int) else most_rows
    return {
        name: Access(Scratch((splits, batch * queries * heads, n), DType.FLOAT32, reserved * n), 2)
        for name, n in widths.items()
    }


def by_rows(caps: Caps, whole: Launch, shared_heads: int) -> Iterator[Launch]:
    """The launches that do the work of `whole`, which says what to read, write and mask."""
    q, y = whole.reads["q"].tensor, whole.writes["y"].tensor
    (batch, heads, queries, size), length = q.shape, whole.sizes["L"]
    depth, value_depth = ceil_div(size, 4), ceil_div(y.shape[3], 4)
    assert isinstance(depth, int) and isinstance(value_depth, int)
    lanes = max(8, 1 << (value_depth - 1).bit_length())
    alone = _Team(1, depth, value_depth, lanes, 128 if max(depth, lanes) <= 16 else 64)
    teams = (
        replace(alone, G=count, keys=64) for count in (4, 3, 2, 1) if shared_heads % count == 0
    )
    team = next(team for team in teams if team.workgroup_bytes <= caps.workgroup_bytes)

    rows = batch * heads * queries
    steps, most = ceil_div(length, team.keys), _MOST_WAVES * caps.cores
    short = all_of(length <= _UNSPLIT_STEPS * alone.keys, rows <= most)
    wanted = select(short, 1, clamp(most // maximum(rows // team.G, 1), 1, maximum(steps, 1)))
    if f"{ROUTE}-split" in caps.forced_routes:
        short, wanted = False, 3
    chunk = round_up(maximum(ceil_div(length, wanted), 1), team.keys)
    splits = select(whole.when, ceil_div(length, chunk), 1)
    is_split = splits > 1
    chunks = chunk_results(whole, select(is_split, splits, 0), most * team.G)
    reads = {name: Access(a.tensor) if name == "mask" else a for name, a in whole.reads.items()}

    def launch(team: _Team, when: Condition, layers: Size, **changes: object) -> Launch:
        options = {**whole.options, **asdict(team), "partial": False, "merging": False, **changes}
        # A size of 0 is passed at run time, so a loop that starts there is not unrolled.
        return replace(
            whole,
            template="attention/decode",
            route=ROUTE,
            reads=reads,
            groups=layers * (rows // team.G),
            options=options,
            sizes={**whole.sizes, "batches": batch, "chunk": chunk, "zero": 0},
            when=all_of(whole.when, when),
            loops=2 * chunk // team.keys + 2,
        )

    yield launch(alone, short, 1)
    yield launch(team, all_of(negate(short), negate(is_split)), 1)
    yield replace(
        launch(team, is_split, splits, partial=True), route=f"{ROUTE} split", writes=chunks
    )
    merge = launch(alone, is_split, 1, merging=True)
    sizes = {"heads": heads, "S": queries, "batches": batch, "splits": splits}
    yield replace(merge, route="attention/merge", reads=chunks, sizes=sizes, loops=splits, flops=0)
