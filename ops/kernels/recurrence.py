"""The kernel of a recurrent layer: one dispatch for each step, with both directions in it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, TypeAlias

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Kernel, Launch, Scratch
from delegate.ops.ir.sizes import ceil_div
from delegate.ops.ir.tensor import Tensor
from delegate.ops.kernels.folds import Fold, with_folds
from delegate.ops.kernels.tuning.costs import Candidate, choose
from delegate.schema.dtypes import DType

Cell: TypeAlias = Literal["lstm", "gru", "rnn_tanh", "rnn_relu"]

ROWS = (1, 2, 4)  # of the batch, in one workgroup
UNITS = 8  # hidden units in one workgroup
_THREADS = 256


@dataclass(frozen=True)
class Recurrence(Kernel):
    """Gives the states after every step, [S, B, parts, directions, H], where the parts are the
    hidden state and an LSTM's cell. H is a multiple of `UNITS`.

    It takes the input's gates [S, B, directions, 4 * H], the weights [directions, H, 4 * H] and the
    first states [B, parts, directions, H]. A unit's gates lie side by side, padded to four.
    """

    cell: Cell
    streams: ClassVar[bool] = False
    stores_once: ClassVar[bool] = False  # each step reads what the one before stored

    def is_fixed(self) -> bool:
        return False  # a launch at load cannot have `repeats`

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        gates, weights, first = args
        steps, batch, _, directions, hidden = out.shape
        slices = _THREADS // UNITS
        groups = {rows: directions * (hidden // UNITS) * ceil_div(batch, rows) for rows in ROWS}
        depth = ceil_div(hidden, 8 * slices)
        candidates = [Candidate(n, f"recurrence/{n}", groups[n], depth) for n in ROWS]
        # Every dispatch has the same parameters, so each workgroup counts the steps for itself.
        counters = Access(Scratch((groups[1],), DType.INT32))
        base = Launch(
            "recurrence",
            "recurrence/start",
            {},
            {"step": counters},
            ceil_div(groups[1], _THREADS),
            _THREADS,
            {"cell": "", "threads": _THREADS},
            {"count": groups[1]},
        )
        yield base
        reads = {"gates": Access(gates, 3), "w": Access(weights, 2), "first": Access(first, 3)}
        for rows, when, _, work in choose(caps, candidates):
            launch = replace(
                base,
                route=work.cost,
                reads={**reads, "state": Access(out, 4), "counter": counters},
                writes={"y": Access(out, 4), "step": counters},
                groups=groups[rows],
                options={"cell": self.cell, "rows": rows, "units": UNITS, "slices": slices},
                sizes={"S": steps, "B": batch, "H": hidden, "directions": directions},
                when=when,
                loops=depth,
                flops=8 * batch * directions * hidden * hidden,
                work=work,
                repeats=steps,
            )
            yield with_folds(caps, launch, along_k=Fold(_THREADS, slices, UNITS, caps.subgroup, 8))
