"""Decides which nodes run on the GPU, by the runtime's own check."""

import dataclasses
from collections.abc import Iterable, Iterator

from torch import fx
from torch.export import ExportedProgram

from delegate.compiler.trace import trace
from delegate.export.convert import Converter, where
from delegate.export.decompose import expand
from delegate.export.weights import Weights
from delegate.schema.graph import Block, Method, Node, Ref

_DEEPEST_EXPANSION = 4


def partition(name: str, program: ExportedProgram, weights: Weights) -> tuple[Method, list[str]]:
    """The method, and one line for each node of it that is left to the host."""
    expansions: dict[fx.Node, fx.Graph] = {}

    def attempt() -> tuple[Converter, dict[tuple[Ref, ...], str], list[str]]:
        converter = Converter(name, program, weights, expansions)
        fallbacks = trace(converter.method).fallbacks
        reports = [
            f"{item.node.name}: {item.reason}{where(converter.origins[item.node.outputs][0])}"
            for item in fallbacks
        ]
        return converter, {item.node.outputs: item.node.name for item in fallbacks}, reports

    converter, on_host, reports = attempt()
    for _ in range(_DEEPEST_EXPANSION):
        refused = [converter.origins[outputs][-1] for outputs in on_host]
        found = {node: graph for node in refused if (graph := expand(node))}
        if not found:
            break
        expansions |= found
        converter, on_host, reports = attempt()

    # Where an expansion still needs the host, one call of the original op is better.
    futile = {converter.origins[outputs][0] for outputs in on_host} & expansions.keys()
    if futile:
        for node in futile:
            del expansions[node]
        converter, on_host, reports = attempt()

    method = converter.method
    method.nodes = list(_mark(method.nodes, on_host))
    return method, reports


def _mark(nodes: Iterable[Node], on_host: dict[tuple[Ref, ...], str]) -> Iterator[Node]:
    for node in nodes:
        args = tuple(
            dataclasses.replace(arg, nodes=tuple(_mark(arg.nodes, on_host)))
            if isinstance(arg, Block)
            else arg
            for arg in node.args
        )
        yield Node(node.name, args, node.outputs, on_host.get(node.outputs) == node.name)
