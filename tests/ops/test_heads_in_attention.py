"""One token's attention makes its own heads and writes the caches, where that is the same thing."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from harness import dispatches, poison
from torch.nn.functional import rms_norm
from torch.nn.functional import scaled_dot_product_attention as sdpa

import delegate
from delegate.selftest.cases import with_caps
from delegate.selftest.graph import Graph
from delegate.selftest.sequences import one_token

CAPACITY, EPSILON = 200, 1e-3
SPLIT = "attention/decode", "attention/decode-split"


class Case(NamedTuple):
    heads: int = 4
    key_heads: int = 2
    size: int = 16
    value_size: int = 0  # if it differs
    normed: str = "qk"
    position: int = 70
    written_at: int = 0  # counted from the position
    tokens: int = 1
    window: int | None = None
    q_is_returned: bool = False
    q_is_added: bool = False
    half: bool = False


def built(case):
    """The graph, its output, and PyTorch's: the attention, and then the caches."""
    graph, position, tokens = Graph(case.half), case.position, case.tokens
    counts = case.heads, case.key_heads, case.key_heads
    sizes = case.size, case.size, case.value_size or case.size
    x = graph.random(1, tokens, sum(counts), max(sizes), scale=0.3)
    sums = graph.call("aten.cumsum.default", (graph.input(x), 3, None), x.shape)
    refs, tensors, start = [], [], 0
    for name, count, size in zip("qkv", counts, sizes):
        shape, gain = (1, tokens, count, size), graph.random(size, scale=2 * size**-0.25)
        args = sums, 2, start, start + count, 1
        ref = graph.call("aten.slice.Tensor", args, (*shape[:3], max(sizes)))
        ref = graph.call("aten.slice.Tensor", (ref, 3, 0, size, 1), shape)
        tensor = torch.tensor(x).double().cumsum(3)[:, :, start : start + count, :size]
        if name in case.normed:
            ref = graph.call("et_vk.rms_norm.default", (ref, graph.weight(gain), EPSILON), shape)
            tensor = rms_norm(tensor, (size,), torch.tensor(gain).double(), EPSILON)
        refs.append(graph.call("aten.sin.default", (ref,), shape))  # after a norm, its epilogue
        tensors.append(tensor.sin())
        start += count
    at = position + case.written_at
    for i in (1, 2):
        cache = graph.random(1, CAPACITY, case.key_heads, sizes[i])
        cache[:, at : at + tokens] = cache[:, position + tokens :] = np.nan  # must not be read
        refs[i], rows = graph.updated_cache(cache, refs[i], at), tensors[i]
        tensors[i] = torch.tensor(cache).double()
        tensors[i][:, at : at + tokens] = rows
    behind = torch.arange(position, position + tokens)[:, None] - torch.arange(position + tokens)
    mask = (behind >= 0) & (behind < (case.window or CAPACITY))
    q, k, v = (t[:, : position + tokens].transpose(1, 2) for t in tensors)
    y = sdpa(q, k, v, mask, scale=0.5, enable_gqa=True).transpose(1, 2)
    args = *refs, position, 0.5, case.window, False, None, None
    attended = graph.call("delegate.attend.default", args, y.shape)
    if case.q_is_added:
        attended = graph.call("aten.add.Tensor", (attended, refs[0], 1), y.shape)
    results = [(attended, y + tensors[0] if case.q_is_added else y)]
    results += list(zip(refs, tensors))[0 if case.q_is_returned else 1 :]
    flat = [
        graph.call("aten.view.default", (ref, (-1,)), (t.numel(),), dtype=dtype)
        for (ref, t), dtype in zip(results, [np.float32] * (len(results) - 2) + [cache.dtype] * 2)
    ]
    expected = torch.cat([t.flatten() for _, t in results]).numpy()
    return graph, graph.call("aten.cat.default", (tuple(flat), 0), expected.shape), expected


def made_in_attention(program, graph):
    launches = [dispatch.launch for dispatch in dispatches(program, graph.example)]
    return "".join(sorted(name for launch in launches for name in launch.options.get("made", "")))


def check(device, case, routes=SPLIT[:1], **caps):
    graph, output, expected = built(case)
    caps = {"forced_routes": frozenset(routes), "storage_bindings": 10, "cores": 1, **caps}
    with graph.program(output, with_caps(device, **caps)) as program:
        poison(program)
        tolerance = 1e-2 if case.half else 1e-4
        (found,) = delegate.run(program, graph.example)
        np.testing.assert_allclose(found, expected, tolerance, tolerance)
        return made_in_attention(program, graph)


@pytest.mark.parametrize(
    ("case", "routes"),
    [
        (Case(position=0), SPLIT[:1]),
        (Case(position=127, normed=""), SPLIT[:1]),
        (Case(position=128, normed="qkv", half=True), SPLIT),
        (Case(8, 1, 24, position=CAPACITY - 1), SPLIT),
        (Case(3, 3, 40, 64, "k", window=70, position=150), SPLIT),
        (Case(6, 2, 128, normed="q"), SPLIT),
        (Case(4, 1, 256), SPLIT),
    ],
    ids=["first", "end of a step", "start of a step", "last", "window", "three heads", "widest"],
)
def test_it_matches(device, case, routes):
    assert check(device, case, routes) == "kqv"


def test_without_subgroups(device):
    assert check(device, Case(normed="qkv"), subgroup=1) == "kqv"


@pytest.mark.parametrize(
    "case",
    [
        Case(written_at=-3),
        Case(written_at=1),
        Case(tokens=2),
        Case(q_is_returned=True, normed=""),
        Case(size=18),
        Case(size=48, value_size=16),
    ],
    ids=["earlier row", "later row", "two tokens", "q is read again", "ragged", "narrow values"],
)
def test_what_differs_keeps_its_dispatch(device, case):
    assert check(device, case) == ""


@pytest.mark.parametrize("routes", [SPLIT[:1], SPLIT], ids=["whole", "in the merge"])
def test_queries_that_an_epilogue_reads_are_stored(device, routes):
    assert check(device, Case(normed="", q_is_added=True), routes) == ""


def test_the_check_of_a_device_runs_it(device):
    graph = Graph()
    forced = with_caps(device, forced_routes=frozenset(SPLIT))
    with graph.program(one_token(graph).value, forced) as program:
        assert made_in_attention(program, graph) == "kqv"
