"""The depthwise convolution kernel. Each thread slides along a strip of one row of the result, so
it loads an input once for all the taps that meet it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Kernel, Launch
from delegate.ops.ir.sizes import Size, ceil_div
from delegate.ops.ir.tensor import Tensor
from delegate.ops.kernels.tuning.costs import Candidate, choose

WIDEST_KERNEL = 64  # the taps along a row are unrolled
STRIPS = (1, 2, 4, 8)
_THREADS = 128
_MOST_UNROLLED_LOADS = 64


@dataclass(frozen=True)
class Depthwise(Kernel):
    """y[row, i, c] is the sum of x[row, line, i * stride + tap * dilation, c] * w[line, tap, c].

    A row stands for the batch and all axes but the last, and a line for the taps along those.
    """

    stride: int
    dilation: int
    streams: ClassVar[bool] = False
    half_storage: ClassVar[bool] = True

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        x, weight = args
        (rows, width, channels), (lines, taps, _) = out.shape, weight.shape
        assert isinstance(lines, int) and isinstance(taps, int)
        vectors = ceil_div(channels, 4)

        def inputs(strip: int) -> list[int]:
            """The places along a line that a strip reads."""
            return sorted(
                {i * self.stride + t * self.dilation for i in range(strip) for t in range(taps)}
            )

        def groups(strip: int) -> Size:
            return ceil_div(rows * ceil_div(width, strip) * vectors, _THREADS)

        candidates = [
            Candidate(n, f"depthwise/{n}", groups(n), lines, len(inputs(n)) + taps) for n in STRIPS
        ]
        for strip, when, _, work in choose(caps, candidates):
            unrolled = lines if lines * (len(inputs(strip)) + taps) <= _MOST_UNROLLED_LOADS else 1
            options = {"stride": self.stride, "dilation": self.dilation, "taps": taps}
            options |= {"strip": strip, "lines": lines, "unrolled": unrolled, "threads": _THREADS}
            sizes = {"rows": rows, "width": width, "vectors": vectors, "input_width": x.shape[2]}
            yield Launch(
                "depthwise",
                work.cost,
                {"x": Access(x, 3), "w": Access(weight, 2)},
                {"y": Access(out, 2)},
                groups(strip),
                _THREADS,
                {**options, "places": inputs(strip)},
                {**sizes, "strips": ceil_div(width, strip)},
                when=when,
                loops=lines,
                flops=2 * out.numel * lines * taps,
                work=work,
            )
