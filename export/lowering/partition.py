"""Decides which nodes run on the GPU, by the support test that the runtime uses."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from torch import fx
from torch.export import ExportedProgram

from delegate.compiler.frontend.tracer import trace
from delegate.export.half_range import Ranges
from delegate.export.lowering.convert import Converter, where
from delegate.export.lowering.decompose import Expansions, expand_further
from delegate.export.lowering.folding import fold
from delegate.export.lowering.narrowing import HINT, has_float64, narrowed
from delegate.export.lowering.symbols import Refused
from delegate.export.torch_compat.patches import patched
from delegate.export.weights import Weights
from delegate.schema.graph import Block, Method, Node

_DEEPEST_EXPANSION = 4


class Report(NamedTuple):
    op: str
    reason: str


@patched()  # torch's symbolic sizes and fake tensors share caches between threads
def partition(
    name: str,
    program: ExportedProgram,
    expansions: Expansions,
    weights: Weights,
    ranges: Ranges,
    refused: Refused | None = None,
    narrow_float64: bool = False,
) -> tuple[Method, list[Report]]:
    """The method, and the nodes of it that are left to the host. It rejects `refused` sizes."""

    def attempt(further: Expansions) -> tuple[Converter, dict[Node, str]]:
        expanded = expansions | further
        converter = Converter(name, program, weights, expanded, folded, ranges, refused)
        return converter, {item.node: item.reason for item in trace(converter.method).fallbacks}

    def expand(call: fx.Node) -> fx.Graph | None:
        return (narrowed(call) if narrow_float64 else None) or expand_further(call)

    def report(node: Node, reason: str) -> Report:
        calls = converter.origins[node]
        hint = HINT if not narrow_float64 and has_float64(calls[-1]) else ""
        return Report(node.name, reason + hint + where(calls[0]))

    further: Expansions = {}
    folded: dict[fx.Node, Any] = {}
    converter, on_host = attempt(further)
    if narrow_float64 and on_host:  # first, so that constants keep all of float64's digits
        folded = fold(program, weights, {converter.origins[node][0] for node in on_host})
        converter, on_host = attempt(further) if folded else (converter, on_host)
    for _ in range(_DEEPEST_EXPANSION + narrow_float64):
        calls = dict.fromkeys(converter.origins[node][-1] for node in on_host)
        found = {call: graph for call in calls if (graph := expand(call))}
        if not found:
            break
        further |= found
        converter, on_host = attempt(further)

    # Where an expansion still needs the host, one call of the original op is better.
    futile: set[fx.Node] = {call for node in on_host for call in converter.origins[node]}
    if on_host:
        folded |= fold(program, weights, {converter.origins[node][0] for node in on_host})
    if folded or futile & further.keys():
        converter, on_host = attempt({call: further[call] for call in further.keys() - futile})

    method = converter.method
    method.nodes = list(_mark(method.nodes, on_host))
    return method, [report(node, reason) for node, reason in on_host.items()]


def _mark(nodes: Iterable[Node], on_host: Collection[Node]) -> Iterator[Node]:
    for node in nodes:
        args = tuple(
            dataclasses.replace(arg, nodes=tuple(_mark(arg.nodes, on_host)))
            if isinstance(arg, Block)
            else arg
            for arg in node.args
        )
        yield Node(node.name, args, node.outputs, node.kernel_call and node in on_host)
