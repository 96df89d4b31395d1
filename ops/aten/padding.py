"""Padding. Negative amounts crop."""

from collections.abc import Sequence

from delegate.ops.ir import build
from delegate.ops.ir.addressing import count_up, integers, take_grid
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import Size, all_of, minimum
from delegate.ops.ir.tensor import Scalar, Tensor
from delegate.ops.ir.tracing import need

# Where position `a` of the padded line reads from, in a line of size `b`.
_SOURCES = {
    "reflect": "b - 1 - abs(b - 1 - abs(a))",
    "replicate": "clamp(a, 0, b - 1)",
    "circular": "(a + b) % b",
}


def _margins(x: Tensor, pad: Sequence[Size]) -> list[tuple[Size, Size]]:
    """(before, after) for the last dims of `x`, first to last."""
    fits = len(pad) % 2 == 0 and len(pad) <= 2 * x.rank
    need(fits, "{} must hold a pair for each of the last dims of {}", pad, x)
    return list(zip(pad[::2], pad[1::2]))[::-1]


@op("aten.constant_pad_nd.default")
def constant_pad_nd(x: Tensor, pad: Sequence[Size], value: Scalar = 0) -> Tensor:
    margins = _margins(x, pad)
    margins = [(0, 0)] * (x.rank - len(margins)) + margins
    for size, (before, after) in zip(x.shape, margins):
        left = size + minimum(before, 0) + minimum(after, 0)
        need(left >= 0, "cannot crop a size of {} by {} and {}", size, before, after)
    if x.numel == 0:
        return build.fill(value, x.dtype, [n + a + b for n, (a, b) in zip(x.shape, margins)])
    return build.pad(x, margins, value)


def _extend(x: Tensor, pad: Sequence[Size], mode: str) -> Tensor:
    margins = _margins(x, pad)
    need(len(margins) > 0, "the padding must not be empty")
    tables = []
    for size, (before, after) in zip(x.shape[-len(margins) :], margins):
        length = before + size + after
        fits = all_of(size > 0, length >= 0)
        if mode != "replicate":
            most = size - (mode == "reflect")
            fits = all_of(fits, before <= most, after <= most)
        need(fits, "cannot {}-pad a size of {} by {} and {}", mode, size, before, after)
        start: Size = 0
        if mode == "circular":  # it wraps around what cropping leaves
            start, end = -minimum(before, 0), size + minimum(after, 0)
            size = end - start
            need(all_of(size > 0, before <= size, after <= size), "cropping leaves too little")
        position = integers("a - b", count_up(length), before + start)
        tables.append(integers(f"c + ({_SOURCES[mode]})", position, size, start))
    return take_grid(x, tables)


@op(*(f"aten.reflection_pad{rank}d.default" for rank in (1, 2, 3)))
def reflection_pad(x: Tensor, padding: Sequence[Size]) -> Tensor:
    return _extend(x, padding, "reflect")


@op(*(f"aten.replication_pad{rank}d.default" for rank in (1, 2, 3)))
def replication_pad(x: Tensor, padding: Sequence[Size]) -> Tensor:
    return _extend(x, padding, "replicate")


@op("aten.pad.default")
def pad_in_mode(
    x: Tensor, pad: Sequence[Size], mode: str = "constant", value: float | None = None
) -> Tensor:
    if mode == "constant":
        return constant_pad_nd(x, pad, 0 if value is None else value)
    need(mode in _SOURCES, "there is no padding mode {!r}", mode)
    return _extend(x, pad, mode)
