"""Runs the `delegate.*` attention ops on their own, against the formula in numpy."""

from typing import NamedTuple

import numpy as np
from formats.sample_methods import to_bytes
from harness import dispatches, load, poison

import delegate
from delegate.schema.dtypes import DType
from delegate.schema.graph import Input, Method, Node, NumberInfo, Ref, TensorInfo

CAPACITY, HEADS, KEY_HEADS, SCALE = 300, 4, 2, 0.4


class Variant(NamedTuple):
    window: int | None = None
    chunked: bool = False
    softcap: float | None = None
    has_sinks: bool = False


SLIDING, CHUNKED = Variant(70, softcap=1.5), Variant(90, chunked=True, has_sinks=True)


def first_key(position, variant):
    window = variant.window or CAPACITY
    return position // window * window if variant.chunked else max(0, position + 1 - window)


def attended(q, keys, values, position, variant, sinks):
    """For one query [H, D] and its cache."""
    first, softcap = first_key(position, variant), variant.softcap
    keys, values = (x[first : position + 1].repeat(HEADS // KEY_HEADS, 1) for x in (keys, values))
    scores = np.einsum("hd,lhd->hl", q.astype(np.float64), keys) * SCALE
    weights = np.exp(softcap * np.tanh(scores / softcap) if softcap else scores)
    totals = weights.sum(1) + variant.has_sinks * np.exp(sinks)
    return np.einsum("hl,lhd->hd", weights / totals[:, None], values)


def check(variant, positions, slots=None, size=16, routes=(), dtype=np.float32, tolerance=1e-4):
    """With `slots`, each query has its own cache. Returns the routes that ran."""
    random, count = np.random.default_rng(0), len(positions)
    q = random.standard_normal((1, count, HEADS, size)).astype(dtype)
    caches = 1 if slots is None else max(slots) + 1
    keys, values = random.standard_normal((2, caches, CAPACITY, KEY_HEADS, size)).astype(dtype)
    sinks = np.array([-200, 0, 3, 200], np.float32)
    rows = list(zip(q[0], slots or [0] * count, positions))
    for _, slot, position in rows[-1:] if slots is None else rows:
        keys[slot, position + 1 :] = values[slot, position + 1 :] = np.nan  # must not be read
    for _, slot, position in rows[:1] if slots is None else rows:
        first = first_key(position, variant)
        keys[slot, :first] = values[slot, :first] = np.nan  # nor must these
    expected = [
        attended(x, keys[s], values[s], p, variant, sinks.astype(float)) for x, s, p in rows
    ]

    arrays = [q, keys, values, sinks, np.array(positions), np.array(slots or [0] * count)]
    infos = [TensorInfo(DType(x.dtype.name), x.shape) for x in arrays]
    infos += [TensorInfo(DType.FLOAT32, q.shape), TensorInfo(DType.INT32, (count, 2)), NumberInfo()]
    *inputs, y, places, longest = map(Ref, range(len(infos)))
    options = SCALE, *variant[:3], inputs[3] if variant.has_sinks else None
    nodes = [Node("delegate.attend.default", (*inputs[:3], positions[0], *options), (y,))]
    if slots is not None:
        located = places, longest
        nodes = [
            Node("delegate.locate_tokens.default", (*inputs[4:], caches, CAPACITY), located),
            Node("delegate.attend_batched.default", (*inputs[:3], *located, *options), (y,)),
        ]
    method = Method("forward", infos, nodes, [Input(f"x{x.id}", x) for x in inputs], [y])
    with load(to_bytes(method), routes) as program:
        poison(program)
        np.testing.assert_allclose(delegate.run(program, arrays)[0][0], expected, *[tolerance] * 2)
        return [dispatch.launch.route for dispatch in dispatches(program, arrays)]
