"""The layers and sizes on which every kernel's routes are timed."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from delegate.ops.ir.sizes import highest, round_up
from delegate.selftest.cases import Layer
from delegate.selftest.layers import Result, attention, convolution, linear, quantized, recurrence


class Family(NamedTuple):
    share: int  # of the time of `delegate tune`
    layers: list[Layer]  # the first is small, and has every route that is timed on the others


def _family(
    share: int, make: Callable[..., Result], half: bool, sizes: Iterable[tuple[int, ...]]
) -> Family:
    return Family(share, [Layer(make, half, each) for each in sizes])


class _Scaling(NamedTuple):
    """How a kind of layer is made smaller. Its other sizes are in its shaders' text."""

    work: Callable[..., int]  # proportional to its arithmetic
    units: dict[int, int]  # by position: the sizes that may shrink, to multiples of these


_PRODUCT = _Scaling(lambda *sizes: math.prod(sizes), {0: 128, 1: 128, 2: 128})
_SCALINGS: dict[Callable[..., Result], _Scaling] = {
    linear: _PRODUCT,
    quantized: _PRODUCT,
    attention: _Scaling(lambda *sizes: math.prod(sizes[:4]), {0: 12, 1: 64, 2: 128}),
    convolution: _Scaling(lambda n, side, c, taps, _: n * c * (side * taps) ** 2, {0: 1, 1: 8}),
    recurrence: _Scaling(lambda batch, hidden: batch * hidden**2, {1: 128}),
}


def work_of(layer: Layer) -> int:
    return _SCALINGS[layer.make].work(*layer.sizes)


def shrunk(layer: Layer, most_work: float) -> Layer:
    """Halves the sizes in turn, which keeps their proportions, until the work is small enough or
    none can shrink further."""
    while True:
        before = layer
        for place, unit in _SCALINGS[layer.make].units.items():
            sizes = list(layer.sizes)
            if work_of(layer) > most_work and sizes[place] > unit:
                sizes[place] = highest(round_up(sizes[place] // 2, unit))
                layer = layer._replace(sizes=tuple(sizes))
        if layer == before:
            return layer


def shares_shaders(layer: Layer, other: Layer) -> bool:
    """Whether the two are likely to differ only in their shaders' parameters. A size of 1 drops out
    of the text, and a weight's edge is in it unless that has several whole panels."""
    units = _SCALINGS[layer.make].units

    def is_parameter(place: int, size: int) -> bool:
        return place in units and (size > 1 if place == 0 else size % 64 == 0)

    pairs = enumerate(zip(layer.sizes, other.sizes))
    return all(size == its or is_parameter(place, size) for place, (size, its) in pairs)


# Each list starts with sizes that even a software adapter does quickly.
_LINEAR = [
    *[(128, 128, 256), (8, 256, 256), (256, 64, 512), (48, 512, 256), (512, 128, 256)],
    *[
        (2048, 2048, 2048),
        (100352, 256, 64),
        (6272, 256, 1024),
        (4096, 768, 768),
        (4096, 3072, 768),
        (1536, 512, 2048),
        (25088, 512, 128),
    ],
    *[(1500, 1536, 384), (512, 1024, 1024), (128, 2304, 768), (128, 768, 768), (128, 768, 3072)],
    *[(200, 3072, 768), (200, 768, 768), (128, 1536, 384), (80, 384, 1536), (3136, 256, 64)],
    *[(49, 2048, 512), (784, 128, 512), (12544, 96, 16), (196, 64, 384), (196, 1024, 256)],
    *[(32, 1024, 2048), (16, 4096, 1024), (8, 768, 3072), (4, 2048, 2048), (1, 1024, 2048)],
    *[(1, 768, 768), (1, 16384, 1024), (1370, 1152, 384), (3136, 384, 1536), (384, 3072, 768)],
    *[(65536, 16, 144), (50176, 8, 72), (36864, 32, 864)],
]
_CONVOLUTIONS = [
    *[(32, 14, 256, 3, 1), (16, 56, 64, 3, 1), (1, 56, 64, 3, 1), (1, 28, 128, 3, 1)],
    *[
        (1, 7, 512, 3, 1),
        (1, 256, 32, 3, 1),
        (32, 7, 512, 3, 1),
        (1, 14, 256, 3, 1),
        (4, 28, 256, 3, 16),
    ],
]
_DEPTHWISE = [
    (batch, side, channels, taps, channels)
    for batch, side, channels in [
        (1, 7, 960),
        (1, 56, 144),
        (1, 14, 576),
        (12, 28, 240),
        (6, 64, 80),
    ]
    for taps in (3, 5, 9)
]
_QUANTIZED = [(3072, 2048), (2048, 8192), (16384, 2048), (1536, 576), (896, 4864), (6144, 4096)]
_PREFILLED = [
    *[(64, 256, 256), (128, 128, 512), (24, 512, 512)],
    *[(m, *shape) for shape in _QUANTIZED for m in (16, 32, 128, 512)],
]
_DECODED = [
    (m, *shape)
    for shape in [
        *[(256, 128), *_QUANTIZED, (2048, 2048), (576, 1536), (4096, 14336), (65536, 2048)],
        *[(5120, 1024), (1024, 3072), (2560, 4096), (28672, 4096), (12288, 1280), (131072, 896)],
    ]
    for m in (1, 6)
]
_ATTENTION = [
    *[(2, 64, 128, 64), (4, 128, 128, 64), (2, 32, 512, 64)],
    *[(384, 128, 128, 64), (12, 128, 128, 64), (12, 197, 197, 64), (12, 384, 384, 64)],
    *[(8, 1200, 1200, 64), (32, 512, 512, 64), (12, 128, 128, 32), (192, 49, 49, 32)],
    *[(8, 100, 1000, 32), (16, 2048, 2048, 40), (16, 1024, 1024, 80), (16, 1024, 77, 80)],
    *[(8, 1024, 1024, 128), (32, 64, 512, 128), (16, 256, 256, 160), (4, 512, 512, 256)],
    *[(12, 24, 24, 64), (1024, 16, 16, 16), (32, 4, 1000, 64), (12, 8, 60, 64)],
]
_DECODING = [
    (heads, 1, keys, size, shared)
    for heads, size, shared in [(32, 64, 4), (32, 128, 4), (9, 64, 3), (16, 128, 2), (12, 64, 1)]
    for keys in (64, 192, 384, 768, 2048, 8192)
]
_RECURRENT = [(batch, hidden) for batch in (1, 4, 16, 64) for hidden in (128, 384, 1024)]
# Those that matter most come first, since a slow device may not get to the last.
FAMILIES = [
    _family(8, linear, False, _LINEAR),
    _family(3, quantized, True, _DECODED),
    _family(3, attention, False, _ATTENTION),
    _family(4, linear, True, _LINEAR),
    _family(2, quantized, True, _PREFILLED),
    _family(1, attention, True, _ATTENTION),
    _family(1, attention, True, _DECODING),
    _family(1, convolution, False, _DEPTHWISE),
    _family(1, quantized, False, _PREFILLED),
    _family(1, recurrence, False, _RECURRENT),
]
# The reference costs are fitted to these too, whose speed depends on sizes in the shader's text.
CONVOLUTIONS = [
    *(Layer(convolution, half, sizes) for half in (True, False) for sizes in _CONVOLUTIONS),
    *(Layer(convolution, True, sizes) for sizes in _DEPTHWISE),
]
