"""A depthwise convolution along the tokens, which keeps its last inputs for the next call."""

from collections.abc import Iterator
from dataclasses import dataclass

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Kernel, Launch
from delegate.ops.ir.sizes import Size, ceil_div
from delegate.ops.ir.tensor import Tensor
from delegate.ops.kernels.sequences import Sequences

LONGEST_REACH = 32  # earlier tokens, which a thread holds in registers
_STRIP = 8  # tokens for each thread
_THREADS = 64


@dataclass(frozen=True)
class CausalConv(Kernel):
    """Takes the earlier rows [reach, C], the new ones [S, C] and the weights [taps, C].

    With places after those, the earlier rows are [slots * reach, C].
    """

    half_storage = True
    carries_first = True

    continues: Size  # 0 if the earlier rows count as zeros
    dilation: int

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        state, x, weights, *places = args
        taps, channels = weights.shape
        assert isinstance(taps, int)
        reach, sequences = (taps - 1) * self.dilation, Sequences.of(x.shape[0], places)
        strip, vectors = max(_STRIP, reach), ceil_div(channels, 4)
        reads = {"state": Access(state, 1), "x": Access(x, 1), "w": Access(weights, 1)}
        options = {"threads": _THREADS, "strip": strip, "reach": reach, "dilation": self.dilation}
        sizes = {"S": sequences.length, "sequences": sequences.number, "vectors": vectors}
        yield Launch(
            "causal_conv",
            "causal_conv",
            reads | sequences.reads,
            {"y": Access(out, 1), "next": Access(state, 1)},
            ceil_div(vectors * sequences.number * ceil_div(sequences.length, strip), _THREADS),
            _THREADS,
            options | {"is_batched": bool(places)},
            sizes | {"continues": self.continues},
            loops=strip,
            flops=2 * taps * out.numel,
        )
