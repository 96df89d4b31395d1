"""The kernel for an embedding whose matrix is in one of GGUF's block types."""

from collections.abc import Iterator
from dataclasses import dataclass

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Kernel, Launch
from delegate.ops.ir.sizes import ceil_div
from delegate.ops.ir.tensor import Tensor
from delegate.ops.kernels.matmul.decoders import Decoder

_THREADS = 64


@dataclass(frozen=True)
class QuantizedLookup(Kernel):
    """y[i] is row indices[i] of the matrix, decoded."""

    decoder: Decoder

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        words, indices = args
        yield Launch(
            "matmul/quantized_lookup",
            "quantized/lookup",
            {"word": Access(words), "words": Access(words, 1), "indices": Access(indices)},
            {"y": Access(out, 1)},
            groups=ceil_div(indices.numel * self.decoder.blocks * self.decoder.bits, _THREADS),
            threads=_THREADS,
            options={"decoder": self.decoder},
            sizes={"count": indices.numel, "zero": 0},
        )
