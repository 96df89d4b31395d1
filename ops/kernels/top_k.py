"""The kernel with which a router picks its experts: top-k of short rows, with their softmax."""

from collections.abc import Iterator
from dataclasses import dataclass

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Kernel, Launch
from delegate.ops.ir.tensor import Tensor

LONGEST_ROW, LARGEST_K = 1024, 32
SOFTMAXES = ("", "all", "chosen")  # what the values are a softmax of
_THREADS = LONGEST_ROW // 4  # each loads one vector of the row
_RUN = 8  # vectors that are compared in a step of the loop, whose reads then overlap


@dataclass(frozen=True)
class TopK(Kernel):
    """From x [rows, length] to int32 [rows, 2k]: the largest values' bits, then their places."""

    length: int
    k: int
    softmax: str

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        width = min(_THREADS, max(LARGEST_K, 1 << (self.length - 1).bit_length()))
        steps = -(-self.length // (4 * _RUN))
        parts = min(_THREADS // width, steps)
        steps, threads = -(-steps // parts), parts * width
        yield Launch(
            "top_k",
            "top_k",
            {"x": Access(args[0], 1)},
            {"y": Access(out)},
            groups=out.shape[0],
            threads=threads,
            options={**vars(self), "threads": threads, "parts": parts, "steps": steps, "run": _RUN},
            loops=(steps + 4) * (self.length // width + 1) + self.length,
        )
