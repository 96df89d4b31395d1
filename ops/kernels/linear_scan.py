"""The recurrence of linear attention and of state-space models, over all tokens in one dispatch."""

from collections.abc import Iterator
from dataclasses import dataclass

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Kernel, Launch
from delegate.ops.ir.sizes import Size, ceil_div
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import fixed
from delegate.ops.kernels.folds import Fold, with_folds
from delegate.ops.kernels.sequences import Sequences

WIDEST_KEY = 512  # a row of the state stays in registers
_MOST_LANES = 8  # threads on one row, which then read 128 adjacent bytes
_MOST_TOKENS = 16  # in workgroup memory at once
_TILE_BYTES = 15 << 10


@dataclass(frozen=True)
class LinearScan(Kernel):
    """For each token, each row h of a head's state [H, V, K] becomes

        h = decay * h;  h += beta * (v - (h . k if `corrects` else 0)) * k

    and gives h . q. It takes the state, q and k [S, G, K], which H / G heads share, v [S, H, V],
    decay [S, H, V or 1, K or 1] and beta [S, H, V or 1]. With places after those, the state is
    [slots * H, V, K].
    """

    carries_first = True

    continues: Size  # 0 if the state counts as zeros
    corrects: bool = False  # the delta rule
    epsilon: float | None = None  # if given, q and k are first divided by their norms

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        state, q, k, v, decay, beta, *places = args
        (tokens, heads, rows), width = v.shape, state.shape[2]
        sequences = Sequences.of(tokens, places)
        quads = -(-fixed(width, "the keys' width") // 4)
        # A row's threads share a subgroup, so the loop over a tile's tokens needs no barrier.
        lanes = min(caps.subgroup, _MOST_LANES, 1 << quads.bit_length() - 1)
        threads = max(64, 16 * lanes)
        block, vectors = threads // lanes, -(-quads // lanes)
        tile = min(_MOST_TOKENS, _TILE_BYTES // (32 * vectors * lanes + 20 * block))
        by_key, blocks = decay.shape[3] != 1, ceil_div(rows, block)
        reads = {"state": Access(state, 2), "q": Access(q, 2), "k": Access(k, 2), "v": Access(v)}
        reads |= {"decay": Access(decay, 3 if by_key else None), "beta": Access(beta)}
        options = {"threads": threads, "lanes": lanes, "block": block, "vectors": vectors}
        options |= {"tile": tile, "quads": quads, "corrects": self.corrects, "by_key": by_key}
        options |= {"decay_by_row": decay.shape[2] != 1, "beta_by_row": beta.shape[2] != 1}
        sizes = {"S": sequences.length, "heads": heads, "V": rows, "blocks": blocks}
        sizes |= {"sharing": heads // q.shape[1], "continues": self.continues}
        launch = Launch(
            "linear_scan",
            "linear_scan/delta" if self.corrects else "linear_scan/selective",
            reads | sequences.reads,
            {"y": Access(out), "next": Access(state, 2)},
            sequences.number * heads * blocks,
            threads,
            options | {"normalizes": self.epsilon is not None, "is_batched": bool(places)},
            sizes,
            {} if self.epsilon is None else {"epsilon": self.epsilon},
            loops=sequences.length * (5 + -(-vectors * lanes // threads)),
            flops=(7 if self.corrects else 5) * out.numel * width,
        )
        yield with_folds(caps, launch, along_row=Fold(threads, lanes, 1, caps.subgroup))
