"""The built-in checks of a device: every route that it has, then the other ops."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from delegate.compiler.ir.plan import Dispatch, Plan
from delegate.compiler.pipeline import make_plan
from delegate.loading import run
from delegate.ops.ir.caps import Caps
from delegate.ops.kernels.matmul.block_types import BLOCK_TYPES
from delegate.ops.kernels.matmul.tiles import NARROW
from delegate.ops.kernels.tuning.costs import ANY_MATRIX, EVERY_CANDIDATE
from delegate.program import Program
from delegate.runtime.devices import Device
from delegate.schema.errors import DelegateError
from delegate.selftest import blocks, layers, ops, sequences
from delegate.selftest.distance import element_error
from delegate.selftest.graph import Graph
from delegate.selftest.layers import Result

TOLERANCE, _HALF_TOLERANCE = 1e-4, 3e-2
_INT16_TOLERANCE = 1e-3  # the looser one would pass a lost low digit


class Outcome(NamedTuple):
    group: str
    name: str
    error: float
    tolerance: float
    failure: str = ""  # the message, if it could not run

    @property
    def passed(self) -> bool:
        return not self.failure and self.error <= self.tolerance


class Check(NamedTuple):
    group: str
    name: str
    sample: ops.Sample
    half: bool = False
    routes: Sequence[str] = ()  # to force

    @property
    def tolerance(self) -> float:
        if any("int16" in route for route in self.routes):
            return _INT16_TOLERANCE
        return _HALF_TOLERANCE if self.half else TOLERANCE

    def outcome(self, device: Device) -> Outcome:
        graph, tolerance = Graph(self.half), self.tolerance
        with np.errstate(all="ignore"):
            value, expected = self.sample(graph)
            wanted = expected()
        # With one core, a route splits its loop only where that is forced.
        forced = with_caps(device, forced_routes=frozenset(self.routes), cores=1)
        try:
            with graph.program(value, forced if self.routes else device) as program:
                (found,) = run(program, graph.example)
        except DelegateError as error:
            return Outcome(self.group, self.name, 0, tolerance, str(error))
        return Outcome(self.group, self.name, element_error(found, wanted), tolerance)


class Layer(NamedTuple):
    """One of `layers`, at one size."""

    make: Callable[..., Result]
    half: bool
    sizes: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.make.__name__}{self.sizes}{' f16' * self.half}"

    def result(self, graph: Graph) -> Result:
        return self.make(graph, *self.sizes)

    def check(self, *routes: str) -> Check:
        name = " with ".join(routes) + " in fp16" * self.half
        return Check(self.make.__name__, name, self.result, self.half, routes)

    def every_candidate(self, device: Device, *forced: str) -> tuple[Program, list[Dispatch]]:
        """A program of zeros that has all of the layer's routes at once, and their dispatches."""
        device = with_caps(device, forced_routes=frozenset([EVERY_CANDIDATE, *forced]))
        graph = Graph(self.half, blank=True)
        program = graph.program(self.result(graph).value, device)
        return program, candidates(make_plan(program._traces["forward"], device.caps, {}))


# No tile divides these sizes.
_PRODUCT, _QUANTIZED, _ATTENTION = (133, 141, 302), (133, 140, 352), (2, 70, 203, 24)
_LAYERS = [
    *(Layer(layers.linear, half, _PRODUCT) for half in (False, True)),
    *(Layer(layers.quantized, half, _QUANTIZED) for half in (False, True)),
    Layer(layers.quantized, True, (2, *_QUANTIZED[1:])),
    *(Layer(layers.attention, half, _ATTENTION) for half in (False, True)),
    Layer(layers.attention, True, (8, 1, 203, 24, 4)),
    Layer(layers.convolution, False, (2, 11, 10, 3, 10)),
    Layer(layers.recurrence, False, (5, 24, 3)),
]
_FORCED_SPLITS = [
    Layer(layers.linear, False, _PRODUCT).check("matmul/32x32x32", "matmul/split"),
    Layer(layers.attention, False, _ATTENTION).check("attention/16x32-64", "attention/split"),
    Layer(layers.attention, False, (8, 1, 203, 24, 4)).check("attention/decode-split"),
]
_SPLITTERS = ("matmul/split", "attention/split", "attention/decode-split")
_SHARED_HEADS = [Layer(layers.attention, True, (2 * n, 1, 203, 24, n)) for n in (1, 2, 3)]
_CONVOLUTION = partial(layers.convolution, batch=2, side=11, channels=10, taps=3, groups=2)


def route_checks(device: Device) -> Iterator[Check]:
    seen: set[str] = set()
    for layer in _LAYERS:
        for route in dict.fromkeys(map(route_of, layer.every_candidate(device)[1])):
            if route not in seen:
                seen.add(route)
                yield layer.check(route)


def split_checks(device: Device) -> dict[str, Check]:
    """For each route that can split its loop, a check that makes it do so."""
    found: dict[str, Check] = {}
    for layer in _LAYERS + _SHARED_HEADS:
        for dispatch in filter(is_split, layer.every_candidate(device, *_SPLITTERS)[1]):
            found.setdefault(route_of(dispatch), layer.check(route_of(dispatch), *_SPLITTERS))
    return found


def checks(device: Device) -> Iterator[Check]:
    yield from route_checks(device)
    yield from _FORCED_SPLITS
    yield from (
        Check("convolution", "grouped" + " in fp16" * h, _CONVOLUTION, h) for h in (False, True)
    )
    yield from language_model_checks(device.caps)
    yield from (Check("other kernels", *item) for item in ops.KERNELS.items())
    yield from indexing_checks()
    yield from (Check("hard values", *item) for item in ops.HARD_VALUES.items())


def language_model_checks(caps: Caps) -> Iterator[Check]:
    """What language models add to the routes above, each on one route of a kind."""
    vector, tile = "quantized/vector", "quantized/32x32-128"
    cases: list[tuple[str, str, ops.Sample, str]] = [
        *(("GGUF", name, partial(blocks.linear, name, 2), vector) for name in BLOCK_TYPES),
        ("GGUF", "after a norm", blocks.after_norm, vector),
        ("experts", "two tokens", partial(blocks.experts, 2), vector),
        ("experts", "a prompt", partial(blocks.experts, 37), tile),
        ("caches", "batched", sequences.batched, "attention/decode-split"),
        ("caches", "one token", sequences.one_token, "attention/decode-split"),
        ("caches", "a window", sequences.windowed, "attention/16x32-64"),
    ]
    if caps.int8_dots and caps.subgroup > 1:
        kinds = ("Q5_K", "Q6_K", "Q8_0")
        cases += [("GGUF", k, partial(blocks.linear, k, 2), f"{vector}-int16-8") for k in kinds]
    if caps.matrix:
        cases += [
            ("GGUF", "Q5_K", partial(blocks.linear, "Q5_K", 37), ANY_MATRIX),
            ("experts", "a prompt", partial(blocks.experts, 37), ANY_MATRIX),
            ("caches", "a window", sequences.windowed, ANY_MATRIX),
        ]
    elif caps.int8_dots:
        cases.append(("GGUF", "Q5_K", partial(blocks.linear, "Q5_K", 37), f"{tile}-int8"))
    yield Check("GGUF", "an embedding", partial(blocks.lookup, "Q5_K"))
    yield Check("experts", "the router", blocks.router)
    yield Check("experts", "the router's scores", blocks.scores_after_norm, False, [NARROW.name])
    for group, name, sample, route in cases:
        half = route == ANY_MATRIX or "-int" in route
        yield Check(group, f"{name} on {route}", sample, half, [route])
    yield Check("scans", "causal convolution", sequences.causal_conv)
    yield Check("scans", "delta rule", partial(sequences.scan, True))
    yield Check("scans", "selective", partial(sequences.scan, False))


def indexing_checks() -> list[Check]:
    return [Check("indexing", *item) for item in ops.INDEXING.items()]


def candidates(plan: Plan) -> list[Dispatch]:
    return [dispatch for dispatch in plan.segments[0].dispatches if dispatch.launch.work]


def route_of(candidate: Dispatch) -> str:
    """As the cost model knows it, which is finer than the profile's name."""
    assert candidate.launch.work is not None
    return candidate.launch.work.cost


def is_split(candidate: Dispatch) -> bool:
    return "split" in candidate.launch.route


def with_caps(device: Device, **changes: Any) -> Device:
    return replace(device, caps=replace(device.caps, **changes))
