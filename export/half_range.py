"""Finds what `precision="fp16"` must keep in float32, by running the example in torch.

The first runs find the values that lack float16's range. The next rounds the rest, to see whether
the outputs survive that. The last shrinks the inputs, to see how small they may become.
"""

from __future__ import annotations

import bisect
import math
import operator
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from delegate.export.checking.inputs import Inputs
from delegate.export.checking.runs import all_nodes
from delegate.export.names import aten
from delegate.export.other_examples import other_examples
from delegate.export.probing import arguments_by_name, probe
from delegate.export.weights import Weights, identity, stored_tensor
from delegate.schema.dtypes import FAINTEST_HALF
from delegate.selftest.distance import MASK_MAGNITUDE

_LARGEST = 2.0**13  # other inputs may give 8 times the example's magnitudes before they overflow
_SMALLEST_NORMAL = 2.0**-14
_MOST_ERROR = 1.5e-2  # half of what fp16 promises, as a share of an output's largest magnitude
_MANY_SUBNORMALS = 0.01  # as a share of a tensor; normally distributed weights have fewer
_SEARCH_STEPS = 31  # a bisection then takes five runs
_BATCH_NORM = aten._native_batch_norm_legit_no_training.default


@dataclass
class Ranges:
    wide: set[fx.Node] = field(default_factory=set)  # calls that store and round no float16
    exact: set[Hashable] = field(default_factory=set)  # the `identity` of unhalved parameters
    floors: dict[fx.Node, float] = field(default_factory=dict)  # see `Input.floor`


def find_ranges(program: ExportedProgram, weights: Weights) -> Ranges:
    if weights.precision != "fp16" or program.example_inputs is None:
        return Ranges()
    example = Inputs(program, {}).example
    survey = _Survey(program, weights)
    peaks = _Peaks()
    expected = probe(program, example, peaks)
    ranges = Ranges(survey.wide_calls(peaks))
    for inputs in other_examples(dict(zip(survey.inputs, example))):
        probe(program, inputs, others := _Peaks())
        ranges.wide |= survey.wide_calls(others)
    if expected is not None:
        survey.keep_accuracy(ranges, example, expected, peaks)
        ranges.floors = survey.floors(ranges, example, peaks)
    return ranges


def find_wide_calls(program: ExportedProgram, weights: Weights, inputs: Sequence[Any]) -> Ranges:
    """By range alone, in one run that copies no weight."""
    peaks = _Peaks()
    if weights.precision == "fp16":
        probe(program, inputs, peaks)
    return Ranges(_Survey(program, weights).wide_calls(peaks))


def _is_float32(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32


def _peak(x: Tensor) -> float:
    """The largest finite magnitude."""
    if not x.numel():
        return 0.0
    low, high = map(float, torch.aminmax(x.detach()))
    return max(-low, high) if math.isfinite(high - low) else _peak(x.nan_to_num(0, 0, 0))


def _lacks_range(peak: float) -> bool:
    return peak > _LARGEST or 0 < peak < FAINTEST_HALF


class _Peaks(dict[fx.Node, float]):
    """Observes each float32 tensor's largest finite magnitude."""

    def __call__(self, node: fx.Node, value: Any) -> Any:
        if _is_float32(value):
            self[node] = max(self.get(node, 0.0), _peak(value))
        return value


class _Survey:
    def __init__(self, program: ExportedProgram, weights: Weights) -> None:
        self._program = program
        self.inputs: list[fx.Node] = []
        self._stored: dict[fx.Node, Tensor] = {}
        self._halved: set[fx.Node] = set()
        placeholders = program.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, program.graph_signature.input_specs):
            if spec.kind == InputKind.USER_INPUT:
                self.inputs.append(node)
            elif node.users and spec.target is not None:
                tensor = self._stored[node] = stored_tensor(program, spec.target)
                if spec.kind == InputKind.PARAMETER and weights.may_halve(tensor):
                    self._halved.add(node)
        self._nodes = list(all_nodes(program))
        self._calls = [node for node in self._nodes if node.op == "call_function"]

    def wide_calls(self, peaks: _Peaks) -> set[fx.Node]:
        """Those that read or make a value that lacks the range."""
        values = {node for node, peak in peaks.items() if _lacks_range(peak)}
        # Biases and gains stay float32 anyway, and their effect shows in the result.
        values -= {node for node, tensor in self._stored.items() if tensor.dim() < 2}
        values |= {node for node in self._calls if _lacks_range(self._folded_peak(node))}
        wide = {call for call in self._calls if call in values or values & _operands(call)}
        return wide | {_maker(call) for call in wide & values}

    def keep_accuracy(
        self, ranges: Ranges, example: Sequence[Any], expected: list[Any], peaks: _Peaks
    ) -> None:
        """Widens more if rounding spoils an output, as when a later layer scales tiny channels up.

        The values that matter are mostly the tiniest and the largest, or else the earliest, whose
        errors grow on the way. Bisection finds how many it takes of either order.
        """
        rounded = self._rounded(ranges, peaks)
        if not rounded or self._error(example, expected, set(rounded)) <= _MOST_ERROR:
            return
        risks: dict[fx.Node, tuple[float, float]] = {}
        lossless: set[fx.Node] = set()  # the weights of a float16 checkpoint

        def assess(node: fx.Node, value: Any) -> Any:
            if _is_float32(value):
                share = float(((value != 0) & (value.abs() < _SMALLEST_NORMAL)).float().mean())
                risks[node] = share * (share > _MANY_SUBNORMALS), peaks[node]
                if node in self._halved and torch.equal(value.half().float(), value):
                    lossless.add(node)
            return value

        probe(self._program, example, assess)
        lossy = [node for node in rounded if node not in lossless]

        def fewest(order: list[fx.Node]) -> set[fx.Node]:
            def kept(step: int) -> set[fx.Node]:
                first = order[: -(-len(order) * step // _SEARCH_STEPS)]
                return {*first, *(w for x in first for w in self._weights_of(x))} - lossless

            def suffices(step: int) -> bool:
                return self._error(example, expected, {*order} - kept(step)) <= _MOST_ERROR / 2

            return kept(bisect.bisect_left(range(_SEARCH_STEPS), True, key=suffices))

        by_risk = sorted(lossy, key=risks.__getitem__, reverse=True)
        by_place = sorted(lossy, key=self._halved.__contains__)  # a weight comes with its call
        values = min(fewest(by_risk), fewest(by_place), key=len)
        ranges.exact = {identity(self._stored[node]) for node in values & self._halved}
        ranges.wide |= {call for call in self._calls if values & _operands(call)}
        ranges.wide |= (values | set(map(_maker, values))) - self._halved

    def floors(self, ranges: Ranges, example: Sequence[Any], peaks: _Peaks) -> dict[fx.Node, float]:
        """For each input, the magnitude at which a value that stems from it turns subnormal."""
        scales = {
            node: FAINTEST_HALF / max(peaks[node], 1)
            for node, x in zip(self.inputs, example)
            if peaks.get(node) and x.max() != 0  # an additive mask says nothing of the scale
        }
        if not scales:
            return {}
        shrunk, rounded = _Peaks(), self._rounded(ranges, peaks)
        inputs = [x * scales[n] if n in scales else x for n, x in zip(self.inputs, example)]
        probe(self._program, inputs, shrunk)
        # How far each value may go towards the shrunk inputs, on a logarithmic scale.
        reach = {
            node: math.log(_SMALLEST_NORMAL / peaks[node]) / math.log(shrunk[node] / peaks[node])
            for node in rounded
            if 0 < shrunk.get(node, 0) < _SMALLEST_NORMAL < peaks[node]
        }
        floors = {}
        for node, scale in scales.items():
            share = min((reach.get(x, 1.0) for x in self._stemming_from({node})), default=1.0)
            # Rounded, so that the machine's last digits do not reach the file.
            floors[node] = 2.0 ** math.floor(math.log2(peaks[node] * scale**share))
        return floors

    def _rounded(self, ranges: Ranges, peaks: _Peaks) -> list[fx.Node]:
        """The values that may be stored as float16; fusion spares many of them."""
        halved = {node for node in self._halved if not _lacks_range(peaks.get(node, 0))}
        stems = self._stemming_from(self._halved) - ranges.wide
        halved -= {node for node in halved if identity(self._stored[node]) in ranges.exact}
        found = halved | {node for node in stems if node.op == "call_function"}
        return [node for node in self._nodes if node in found and peaks.get(node)]

    def _stemming_from(self, sources: Collection[fx.Node]) -> set[fx.Node]:
        """The sources and all that depends on them, where a block depends on any operand."""
        found = set(sources)
        for node in self._program.graph.nodes:
            if found.intersection(node.all_input_nodes):
                found.update([node], *(block.nodes for block in _blocks(node)))
        return found

    def _weights_of(self, value: fx.Node) -> Iterator[fx.Node]:
        """The halved parameters that the value's call reads, directly or through views."""
        for operand in _maker(value).all_input_nodes:
            while getattr(operand.target, "is_view", False):
                operand = operand.all_input_nodes[0]
            yield from self._halved & {operand}

    def _error(self, example: Sequence[Any], expected: list[Any], rounded: set[fx.Node]) -> float:
        def round_result(node: fx.Node, value: Any) -> Any:
            is_new = node.op == "call_function" and not getattr(node.target, "is_view", False)
            return value.half().float() if is_new and node in rounded else value

        def round_weight(node: fx.Node, value: Any) -> Any:  # at each use, to hold only one copy
            return value.half().float() if node in self._halved and node in rounded else value

        found = probe(self._program, example, round_result, round_weight)
        return math.inf if found is None else max(map(_distance, found, expected), default=0.0)

    def _folded_peak(self, node: fx.Node) -> float:
        """Of a convolution's weight, if `node` is a batch norm that loading folds into it."""
        if node.target not in (aten.batch_norm.default, _BATCH_NORM):
            return 0.0
        norm = arguments_by_name(node)
        layer = norm["input"]
        if "conv" not in str(layer.target) or not isinstance(layer.target, OpOverload):
            return 0.0
        weight, variance = map(self._stored.get, (layer.args[1], norm["running_var"]))
        if weight is None or variance is None or len(weight) != len(variance):
            return 0.0
        scale = self._stored.get(norm["weight"], 1) * (variance + norm["eps"]).rsqrt()
        return _peak(weight.detach().flatten(1).abs().amax(1) * scale)


def _operands(call: fx.Node) -> set[fx.Node]:
    """Attention adds its mask in float32, so the mask's huge fill does not count."""
    if not isinstance(call.target, OpOverload):
        return set()
    return set(call.all_input_nodes) - {arguments_by_name(call).get("attn_mask")}


def _maker(value: fx.Node) -> fx.Node:
    return value.all_input_nodes[0] if value.target is operator.getitem else value


def _blocks(node: fx.Node) -> Iterator[fx.Graph]:
    """The graphs of a branch or a loop, and those within them."""
    for operand in node.all_input_nodes:
        if operand.op == "get_attr":
            held = operator.attrgetter(str(operand.target))(node.graph.owning_module)
            modules = held.modules() if isinstance(held, fx.GraphModule) else ()
            yield from (module.graph for module in modules if isinstance(module, fx.GraphModule))


def _distance(found: Any, expected: Any) -> float:
    """As a share of the largest magnitude. Indices and counts may change with any rounding."""
    if not _is_float32(expected) or found.shape != expected.shape or not expected.numel():
        return 0.0
    is_plain = expected.abs() < MASK_MAGNITUDE
    is_plain = is_plain if is_plain.any() else expected.isfinite()
    gap = (found - expected).where(is_plain, 0).abs_().nan_to_num_(math.inf).max()
    return float(gap) / (_peak(expected.where(is_plain, 0)) or 1.0)
