"""The matmul kernel: y[batch, M, N] = a[batch, M, K] @ b[batch, K, N], summed in float32.

Linear layers, convolutions and quantized weights differ only in what the generated loads do.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import ClassVar

from delegate.ops.ir.kernel import Access, Caps, Kernel, Launch, Scratch
from delegate.ops.ir.sizes import Condition, Size, all_of, ceil_div, divides, highest, select
from delegate.ops.ir.tensor import Tensor
from delegate.ops.kernels.matmul.tiles import MOST_SPLIT_WAVES, Tile, choose, chunk_of
from delegate.schema.dtypes import DType

_MOST_VECTOR_STEPS = 4  # whose loads are in flight together, for one row


@dataclass(frozen=True)
class Matmul(Kernel):
    """`b` may have more columns than the result, as a packed weight does."""

    half: bool = False  # whether the program's precision allows packed f16 arithmetic
    streams: ClassVar[bool] = False
    half_storage: ClassVar[bool] = True

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        a, b = args
        batches, m, n = out.shape
        choices = choose(caps, self.half, batches, m, n, a.shape[2])
        splits: Size = 0
        for choice in choices:
            splits = select(all_of(choice.when, choice.splits > 1), choice.splits, splits)
        width = ceil_div(n, 4)
        # K is split only while the tiles are too few for the cores, which bounds the partial sums.
        largest = max(choice.tile.BM * choice.tile.BN for choice in choices)
        reserve = 0 if isinstance(splits, int) else MOST_SPLIT_WAVES * caps.cores * largest
        partial = Scratch((splits * batches, m, 4 * width), DType.FLOAT32, reserve)
        for choice in choices:
            whole, split = (all_of(choice.when, c) for c in (choice.splits <= 1, choice.splits > 1))
            if whole is not False:
                yield _tiled(choice.tile, a, b, out, out, 1, whole)
            if split is not False:
                yield _tiled(choice.tile, a, b, out, partial, choice.splits, split)
        if (splits > 1) is not False:
            yield Launch(
                "matmul/sum",
                "matmul/sum",
                {"x": Access(partial, 2)},
                {"y": Access(out, 2)},
                groups=ceil_div(batches * m * width, 128),
                threads=128,
                options={"unrolled": splits if isinstance(splits, int) else 8},
                sizes={"batches": batches, "M": m, "width": width, "splits": splits},
                when=splits > 1,
            )


def _tiled(
    tile: Tile,
    a: Tensor,
    b: Tensor,
    out: Tensor,
    y: Tensor | Scratch,
    splits: Size,
    when: Condition,
) -> Launch:
    (batches, m, n), k = out.shape, a.shape[2]
    tiles_m, tiles_n, chunk = ceil_div(m, tile.BM), ceil_div(n, tile.BN), chunk_of(tile, k, splits)
    sizes = {"batches": batches, "M": m, "N": n, "K": k, "chunk": chunk}
    options = {**asdict(tile), "ragged": not divides(tile.BK if tile.TM else 4, k)}
    if not tile.TM:
        options["unrolled"] = max(1, min(highest(chunk) // tile.BK, _MOST_VECTOR_STEPS // tile.BM))
    return Launch(
        "matmul/tiled" if tile.TM else "matmul/matvec",
        tile.name + (" split" if y is not out else ""),
        {"a": Access(a, 2, staged=tile.TM > 0), "b": Access(b, 2, staged=tile.TM > 0)},
        {"y": Access(y, 2)},
        groups=splits * batches * tiles_m * tiles_n,
        threads=tile.threads,
        options=options,
        sizes={**sizes, "tiles_m": tiles_m, "tiles_n": tiles_n},
        when=when,
        loops=tile.loops(chunk),
        flops=2 * batches * m * n * k,
    )
