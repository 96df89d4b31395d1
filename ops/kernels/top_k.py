"""The kernel with which a router picks its experts: top-k of short rows, with their softmax."""

from collections.abc import Iterator
from dataclasses import dataclass

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Kernel, Launch
from delegate.ops.ir.tensor import Tensor

LONGEST_ROW, LARGEST_K = 1024, 32
SOFTMAXES = ("", "all", "chosen")  # what the values are a softmax of


@dataclass(frozen=True)
class TopK(Kernel):
    """From x [rows, length] to int32 [rows, 2k]: the largest values' bits, then their places."""

    length: int
    k: int
    softmax: str

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        threads = min(256, max(LARGEST_K, 1 << (self.length - 1).bit_length()))
        yield Launch(
            "top_k",
            "top_k",
            {"x": Access(args[0])},
            {"y": Access(out)},
            groups=out.shape[0],
            threads=threads,
            options={**vars(self), "threads": threads},
            loops=(self.length + 2) * (self.length // threads + 2),
        )
