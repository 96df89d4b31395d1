"""The layers whose kernels have several routes, at any size, with numpy's results.

Each result has a deviation of about 1, so that one absolute tolerance suits them all.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from delegate.schema.graph import Ref
from delegate.selftest.graph import Array, Graph


class Result(NamedTuple):
    value: Ref
    expected: Callable[[], Array]  # too slow to call at the sizes that are only timed


def linear(graph: Graph, m: int, n: int, k: int) -> Result:
    x, w, b = graph.random(m, k), graph.random(n, k, scale=k**-0.5), graph.random(n)
    y = graph.call("aten.linear.default", [graph.input(x), *map(graph.weight, (w, b))], (m, n))
    return _within_a_model(graph, y, lambda: _exact(x) @ _exact(w).T + b)


def quantized(graph: Graph, m: int, n: int, k: int) -> Result:
    x, codes = graph.random(m, k), graph.integers(256, n, k // 2, dtype=np.uint8)
    scales = graph.random(k // 32, n, scale=0.2 * k**-0.5)

    def expected() -> Array:
        levels = np.stack([codes % 16, codes // 16], -1).reshape(n, k) - 8.0
        return np.asarray(_exact(x) @ (levels * scales.T.repeat(32, 1)).T)

    args = graph.input(x), graph.constant(codes), graph.constant(scales), 32
    return _within_a_model(graph, graph.call("et_vk.linear_q4gsw.default", args, (m, n)), expected)


def convolution(
    graph: Graph, batch: int, side: int, channels: int, taps: int, groups: int
) -> Result:
    """Channels-last on both sides, as within a network."""
    x, each = graph.random(batch, side, side, channels), channels // groups
    w = graph.random(channels, each, taps, taps, scale=each**-0.5 / taps)

    def expected() -> Array:
        padded = np.pad(_exact(x), [(0, 0), *[(taps // 2, taps // 2)] * 2, (0, 0)])
        windows = sliding_window_view(padded, (taps, taps), (1, 2))
        grouped = windows.reshape(batch, side, side, groups, -1)
        sums = np.einsum("bhwgi,goi->bhwgo", grouped, w.reshape(groups, each, -1), optimize=True)
        return np.asarray(sums).reshape(x.shape)

    first = (batch, channels, side, side)
    image = graph.call("aten.permute.default", [graph.input(x), (0, 3, 1, 2)], first)
    args = image, graph.weight(w), None, (1,), (taps // 2,), (1,), groups
    y = graph.call("aten.conv2d.default", args, first)
    last = graph.call("aten.permute.default", [y, (0, 2, 3, 1)], x.shape)
    return _within_a_model(graph, last, expected)


def attention(
    graph: Graph, heads: int, queries: int, keys: int, size: int, shared: int = 1
) -> Result:
    q = graph.random(1, heads, queries, size, scale=2)
    k, v = (graph.random(1, heads // shared, keys, size, scale=scale) for scale in (1, 3))

    def expected() -> Array:
        scores = _exact(q) @ _exact(k).repeat(shared, 1).mT / size**0.5
        return np.asarray(np.exp(log_softmax(scores)) @ v.repeat(shared, 1))

    args = *map(graph.input, (q, k, v)), None, 0.0, False, None, True
    y = graph.call("aten.scaled_dot_product_attention.default", args, q.shape)
    return _within_a_model(graph, y, expected)


def recurrence(graph: Graph, batch: int, hidden: int, steps: int = 1) -> Result:
    x = graph.random(steps, batch, hidden)
    states = [graph.random(1, batch, hidden) for _ in range(2)]
    weights = [graph.random(4 * hidden, hidden, scale=hidden**-0.5) for _ in range(2)]

    def expected() -> Array:
        (h, c), results = (_exact(state[0]) for state in states), []
        for step in x:
            gates = step @ weights[0].T + h @ weights[1].T
            i, f, _, o = np.split(1 / (1 + np.exp(-gates)), 4, 1)
            c = f * c + i * np.tanh(np.split(gates, 4, 1)[2])
            results.append(h := o * np.tanh(c))
        return np.stack(results)

    tensors = graph.input(x), tuple(map(graph.input, states)), tuple(map(graph.weight, weights))
    args = *tensors, False, 1, 0.0, False, False, False
    return Result(graph.call("aten.lstm.input", args, x.shape, *[(1, batch, hidden)] * 2), expected)


def log_softmax(x: Array) -> Array:
    shifted = x - x.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def _within_a_model(graph: Graph, y: Ref, expected: Callable[[], Array]) -> Result:
    """A layer's result is stored as float16 only if another op reads it."""
    read = graph.call("aten._log_softmax.default", [y, -1, False], graph.shape(y))
    return Result(read, lambda: log_softmax(expected()))


def _exact(x: Array) -> Array:
    return x.astype(np.float64)
