"""The layers by which a language model's tokens meet, with numpy's results: attention over caches,
and the recurrent layers."""

import numpy as np

from delegate.schema.graph import Argument, Ref
from delegate.selftest.graph import Array, Graph
from delegate.selftest.layers import Result, log_softmax

_CAPACITY, _HEADS, _KEY_HEADS, _SIZE = 203, 4, 2, 16
_WINDOW, _SCALE, _SOFTCAP = 70, 0.4, 3.0
_TOKENS = 37  # more than the recurrent kernels take at a time


def windowed(graph: Graph) -> Result:
    """A prompt's queries in a sliding window, with soft-capping and sinks."""
    positions = np.arange(100, 150)
    tensors, options, expected = _attention(graph, np.zeros_like(positions), positions)
    args = *tensors, int(positions[0]), *options
    return Result(graph.call("delegate.attend.default", args, expected.shape), lambda: expected)


def batched(graph: Graph) -> Result:
    """The same for one token of each of three sequences."""
    places = np.array([[2, _CAPACITY - 1], [0, 0], [1, _WINDOW]], np.int32)
    tensors, options, expected = _attention(graph, places[:, 0], places[:, 1])
    args = *tensors, graph.input(places), _CAPACITY, *options
    y = graph.call("delegate.attend_batched.default", args, expected.shape)
    return Result(y, lambda: expected)


def one_token(graph: Graph) -> Result:
    """Attention that also normalizes the token's heads, and writes them into the caches."""
    position, counts = _CAPACITY - 9, (_HEADS, _KEY_HEADS, _KEY_HEADS)
    x, gain = graph.random(1, 1, sum(counts), _SIZE), graph.random(_SIZE)
    shares = graph.call("aten._softmax.default", (graph.input(x), 3, False), x.shape)
    heads, exact = list[Ref](), list[Array]()
    for start, count in zip(np.cumsum([0, *counts]).tolist(), counts):
        shape = (1, 1, count, _SIZE)
        rows = graph.call("aten.slice.Tensor", (shares, 2, start, start + count, 1), shape)
        values = np.exp(log_softmax(x[0, 0, start : start + count].astype(np.float64)))
        if len(heads) < 2:
            rows = graph.call("et_vk.rms_norm.default", (rows, graph.weight(gain), 1e-3), shape)
            values *= gain / np.sqrt((values**2).mean(1, keepdims=True) + 1e-3)
        heads.append(rows)
        exact.append(values)
    caches = [graph.random(1, _CAPACITY, _KEY_HEADS, _SIZE) for _ in range(2)]
    k, v = (
        np.concatenate([cache[0, :position], rows[None]]).repeat(_HEADS // _KEY_HEADS, 1)
        for cache, rows in zip(caches, exact[1:])
    )
    weights = np.exp(log_softmax(np.einsum("hd,lhd->hl", exact[0], k) * _SCALE))
    updated = [graph.updated_cache(c, rows, position) for c, rows in zip(caches, heads[1:])]
    args = heads[0], *updated, position, _SCALE, None, False, None, None
    y = graph.call("delegate.attend.default", args, graph.shape(heads[0]))
    return Result(y, lambda: np.einsum("hl,lhd->hd", weights, v)[None, None])


def _attention(
    graph: Graph, slots: Array, positions: Array
) -> tuple[list[Ref], tuple[float | Ref, ...], Array]:
    """The queries and caches, the options, and the result."""
    q, sinks = graph.random(1, len(positions), _HEADS, _SIZE, scale=2), graph.random(_HEADS) + 3
    caches = [graph.random(int(slots.max()) + 1, _CAPACITY, _KEY_HEADS, _SIZE) for _ in range(2)]
    expected = np.zeros(q.shape)
    for token, (slot, position) in enumerate(zip(slots, positions)):
        seen = slice(max(0, position + 1 - _WINDOW), position + 1)
        k, v = (x[slot, seen].repeat(_HEADS // _KEY_HEADS, 1).astype(np.float64) for x in caches)
        scores = _SOFTCAP * np.tanh(np.einsum("hd,lhd->hl", q[0, token], k) * _SCALE / _SOFTCAP)
        weights = np.exp(log_softmax(np.column_stack([scores, sinks])))[:, :-1]
        expected[0, token] = np.einsum("hl,lhd->hd", weights, v)
    options = _SCALE, _WINDOW, False, _SOFTCAP, graph.input(sinks)
    return [graph.input(x) for x in (q, *caches)], options, expected


def causal_conv(graph: Graph) -> Result:
    state, x, weight = graph.random(3, 70), graph.random(_TOKENS, 70), graph.random(70, 4)
    rows = np.concatenate([state, x])
    expected = sum(rows[tap : tap + _TOKENS] * weight[:, tap] for tap in range(4))
    args = graph.input(state), 1, graph.input(x), graph.input(weight), 1
    y, last = graph.results("delegate.causal_conv.default", args, x.shape, state.shape)
    both = graph.call("aten.cat.default", [(y, last), 0], rows.shape)
    return Result(both, lambda: np.concatenate([expected, rows[-3:]]))


def scan(is_delta_rule: bool, graph: Graph) -> Result:
    """The gated delta rule, or Mamba's scan with a rate for each element of the state."""
    state, v = graph.random(2, 19, 36), graph.random(_TOKENS, 2, 19)
    q, k = (graph.random(_TOKENS, 1, 36, scale=0.2) for _ in range(2))
    beta = 1 / (1 + np.exp(graph.random(_TOKENS, 2, 1)))
    rates = -abs(graph.random(*((2, 1, 1) if is_delta_rule else state.shape)))
    decay = np.exp(beta[..., None] * rates)
    args: tuple[Argument, ...] = graph.input(state), 1, *map(graph.input, (q, k, v))
    if is_delta_rule:
        name, args = "gated_delta_rule", (*args, graph.input(decay), graph.input(beta), 1e-6)
        q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    else:
        name, args = "selective_scan", (*args, graph.input(beta), graph.input(rates))
    h, results = state.astype(np.float64), []
    for t in range(_TOKENS):
        h = h * decay[t]
        h += (beta[t] * (v[t] - is_delta_rule * h @ k[t, 0]))[..., None] * k[t, 0]
        results.append(h @ q[t, 0])
    expected = np.concatenate([results, h.transpose(2, 0, 1)])
    y, last = graph.results(f"delegate.{name}.default", args, v.shape, state.shape)
    last = graph.call("aten.permute.default", [last, (2, 0, 1)], expected[_TOKENS:].shape)
    return Result(graph.call("aten.cat.default", [(y, last), 0], expected.shape), lambda: expected)
