"""The calls on which every kernel's routes are timed. Each function takes `half`, then sizes."""

from typing import Any

import numpy as np
from common import Graph

from delegate import Program
from delegate.schema.dtypes import DType
from delegate.schema.graph import Node, Ref, TensorInfo


class _Layer(Graph):
    """With `half`, an op as within a model of precision fp16. It computes in float32, from and to
    float16 storage. An op on float16 tensors would round as a cast does, which takes longer."""

    def __init__(self, half: bool) -> None:
        super().__init__(half)
        self._result = DType.FLOAT32

    def program(self, output: Ref) -> Program:
        shape = self._method.values[output.id].shape
        return super().program(self.call("aten._softmax.default", [output, -1, False], shape))

    def _argument(self, arg: Any) -> Any:
        found = super()._argument(arg)
        info = self._method.values[found.id] if isinstance(found, Ref) else None
        if not info or info.dtype is not DType.FLOAT16 or isinstance(arg, Ref):
            return found
        widened = self._value(TensorInfo(DType.FLOAT32, info.shape))
        args = (found, DType.FLOAT32, None, None, None, False, None)
        self._method.nodes.append(Node("aten._to_copy.default", args, (widened,)))
        return widened


def _layer(name: str, args: list[Any], result: list[int], half: bool) -> Program:
    graph = _Layer(half)
    return graph.program(graph.call(name, args, result))


def _weight(*shape: int) -> Any:
    return np.zeros(shape, np.float16)


def linear(half: bool, m: int, n: int, k: int) -> Program:
    return _layer("aten.linear.default", [[m, k], _weight(n, k), _weight(n)], [m, n], half)


def quantized(half: bool, m: int, n: int, k: int) -> Program:
    codes, scales = np.zeros((n, k // 2), np.uint8), _weight(k // 32, n)
    graph = _Layer(half)
    weights = [Graph._argument(graph, array) for array in (codes, scales)]
    return graph.program(graph.call("et_vk.linear_q4gsw.default", [[m, k], *weights, 32], [m, n]))


def convolution(
    half: bool, batch: int, side: int, channels: int, taps: int, groups: int
) -> Program:
    """Channels-last on both sides, as within a network."""
    graph, last, first = _Layer(half), [batch, side, side, channels], [batch, channels, side, side]
    x = graph.call("aten.permute.default", [last, (0, 3, 1, 2)], first)
    weight = _weight(channels, channels // groups, taps, taps)
    y = graph.call(
        "aten.conv2d.default", [x, weight, None, (1,), (taps // 2,), (1,), groups], first
    )
    return graph.program(graph.call("aten.permute.default", [y, (0, 2, 3, 1)], last))


def attention(
    half: bool, heads: int, queries: int, keys: int, size: int, shared: int = 1
) -> Program:
    q, k = [1, heads, queries, size], [1, heads // shared, keys, size]
    args = [q, k, k, None, 0.0, False, None, True]
    return _layer("aten.scaled_dot_product_attention.default", args, q, half)


def recurrence(half: bool, batch: int, hidden: int) -> Program:
    graph, state, weight = Graph(half), [1, batch, hidden], _weight(4 * hidden, hidden)
    args = [
        [1, batch, hidden],
        (state, state),
        (weight, weight),
        False,
        1,
        0.0,
        False,
        False,
        False,
    ]
    return graph.program(graph.call("aten.lstm.input", args, state, state, state))


_LINEAR = [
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
        (1, 56, 144),
        (1, 14, 576),
        (1, 7, 960),
        (12, 28, 240),
        (6, 64, 80),
    ]
    for taps in (3, 5, 9)
]
_QUANTIZED = [(3072, 2048), (2048, 8192), (16384, 2048), (1536, 576), (896, 4864), (6144, 4096)]
_DECODED = [*_QUANTIZED, (2048, 2048), (576, 1536), (4096, 14336), (65536, 2048), (256, 128)]
_ATTENTION = [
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
CASES = [
    *((linear, half, shape) for half in (True, False) for shape in _LINEAR),
    *((convolution, half, shape) for half in (True, False) for shape in _CONVOLUTIONS + _DEPTHWISE),
    *((attention, half, shape) for half in (True, False) for shape in _ATTENTION),
    *((attention, True, shape) for shape in _DECODING),
    *(
        (quantized, half, (m, *shape))
        for half in (True, False)
        for shape in _QUANTIZED
        for m in (24, 128, 512)
    ),
    *((quantized, True, (m, *shape)) for shape in _DECODED for m in (1, 6)),
    *(
        (recurrence, False, (batch, hidden))
        for batch in (1, 4, 16, 64)
        for hidden in (128, 384, 1024)
    ),
]
