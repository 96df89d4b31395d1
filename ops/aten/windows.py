"""Sliding windows over the last dims of a tensor: cutting them out, and adding them back up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from delegate.ops.aten.reductions import widened
from delegate.ops.aten.summing import reduce_last, where_inside
from delegate.ops.ir.addressing import clamped, count_up, crossed, flags, integers, take_at
from delegate.ops.ir.build import pad
from delegate.ops.ir.sizes import LARGEST_SIZE, Size, ceil_div, maximum, minimum
from delegate.ops.ir.tensor import Scalar, Tensor
from delegate.ops.ir.tracing import need, supported
from delegate.ops.ir.view import permute, restride

PerAxis: TypeAlias = int | Sequence[int]

_SMALL_KERNEL = 7  # a kernel up to this size is never trimmed, so its loop can be unrolled


@dataclass(frozen=True)
class Window:
    """How windows slide along one axis."""

    kernel: int
    stride: int
    padding: int
    dilation: int = 1
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        valid = min(self.kernel, self.stride, self.dilation) > 0 and self.padding >= 0
        need(valid, "sizes and steps must be positive, and padding not negative, in {}", self)
        need(max(self.span, self.stride, self.padding) <= LARGEST_SIZE, "{} is too large", self)

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def count(self, size: Size) -> Size:
        """How many windows there are in `size` elements."""
        room = size + 2 * self.padding - self.span
        if self.ceil_mode:  # the last window still has to start before the right padding
            room = minimum(room + self.stride - 1, size + self.padding - 1)
        need(room >= 0, "a window that spans {} does not fit in a size of {}", self.span, size)
        return room // self.stride + 1

    def taps(self, size: Size) -> Size:
        """The kernel's size, less what lies past the end in every window."""
        if not self.ceil_mode or self.kernel <= _SMALL_KERNEL:
            return self.kernel
        return minimum(self.kernel, ceil_div(size + self.padding, self.dilation))


def per_axis(values: PerAxis, rank: int, name: str) -> list[int]:
    given = [values] if isinstance(values, int) else list(values)
    need(len(given) in (1, rank), "argument '{}' needs 1 or {} items, not {}", name, rank, given)
    return given * (rank // len(given))


def windows(
    rank: int,
    kernel: PerAxis,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> list[Window]:
    """One window for each axis, from PyTorch's arguments. No stride means the kernel's size."""
    named = {
        "kernel_size": kernel,
        "stride": kernel if stride == () else stride,
        "padding": padding,
        "dilation": dilation,
    }
    columns = zip(*(per_axis(values, rank, name) for name, values in named.items()))
    return [Window(k, s, p, d, ceil_mode) for k, s, p, d in columns]


def slide(x: Tensor, axes: Sequence[Window], outside: Scalar = 0) -> Tensor:
    """[..., *sizes] as [..., *window counts, *kernels]."""
    lead = x.rank - len(axes)
    counts = [window.count(size) for window, size in zip(axes, x.shape[lead:])]
    margins: list[tuple[Size, Size]] = [(0, 0)] * lead
    kernels = [window.taps(size) for window, size in zip(axes, x.shape[lead:])]
    for window, count, taps, size in zip(axes, counts, kernels, x.shape[lead:]):
        reach = (count - 1) * window.stride + (taps - 1) * window.dilation + 1
        after = maximum(reach - window.padding - size, 0) if window.ceil_mode else window.padding
        margins.append((window.padding, after))
    x = pad(x, margins, outside)
    for axis, window in reversed(list(enumerate(axes))):
        runs = (counts[axis], window.stride), (kernels[axis], window.dilation)
        x = restride(x, lead + axis, 0, *runs)
    return unzipped(x, lead)


def unzipped(x: Tensor, lead: int) -> Tensor:
    """After `lead` dims, turns [a, b, c, d, ...] into [a, c, ..., b, d, ...]."""
    return permute(x, [*range(lead), *range(lead, x.rank, 2), *range(lead + 1, x.rank, 2)])


def _covering(window: Window, count: Size, size: Size) -> tuple[Tensor, Tensor, Tensor]:
    """Three [size, taps] tables of the windows that cover each element: the window's index, the
    element's offset in it, and whether the entry is valid."""
    common = math.gcd(window.stride, window.dilation)
    period = window.stride // common  # between the offsets that can land on one element
    inverse = pow(window.dilation // common, -1, period)
    supported(period * inverse < 2**31, "the stride is too large")
    position = integers("a + b", count_up(size, 1), window.padding)
    offset = integers(
        f"a / {common} % {period} * {inverse} % {period} + b * {period}",
        position,
        count_up(-(-window.kernel // period)),
    )
    start = integers(f"a - b * {window.dilation}", position, offset)
    which = integers(f"max(a, 0) / {window.stride}", start)
    code = f"(a == b * {window.stride}) & (c > b) & ({window.kernel} > d)"
    inside = flags(code, start, which, count, offset)
    return clamped(which, count), clamped(offset, window.kernel), inside


def covering(
    axes: Sequence[Window], counts: Sequence[Size], sizes: Sequence[Size]
) -> list[list[Tensor]]:
    """`_covering`'s three tables for each axis, which broadcast to [*sizes, *taps]."""
    return [crossed(column) for column in zip(*map(_covering, axes, counts, sizes))]


def overlap_add(patches: Tensor, axes: Sequence[Window], sizes: Sequence[Size]) -> Tensor:
    """The transpose of `slide`: sums [..., *window counts, *kernels] into [..., *sizes].

    Each element gathers from the windows over it, so nothing races. 16-bit floats give float32.
    """
    lead = patches.rank - 2 * len(axes)
    which, offsets, insides = covering(axes, patches.shape[lead:], sizes)
    terms = where_inside(widened(take_at(patches, lead, *which, *offsets)), insides)
    return reduce_last(terms, len(axes))
