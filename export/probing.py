"""Runs a functional graph in torch, and shows each result to an observer that may replace it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from delegate.export.checking.interpreter import GraphInterpreter, GraphRun
from delegate.export.checking.runs import all_nodes, is_random_op

Observer = Callable[[fx.Node, Any], Any]


def _unchanged(node: fx.Node, value: Any) -> Any:
    return value


def arguments_by_name(node: Any) -> dict[str, Any]:
    """A call's arguments as its op's schema names them, defaults included."""
    declared = node.target._schema.arguments
    given = dict(zip((arg.name for arg in declared), node.args)) | node.kwargs
    return {arg.name: given.get(arg.name, arg.default_value) for arg in declared}


def probe(
    program: ExportedProgram,
    inputs: Sequence[Any],
    on_result: Observer = _unchanged,
    on_read: Observer = _unchanged,
) -> list[Any] | None:
    """The flat results, or None if torch cannot finish. No result outlives its last reader.

    `on_result` gets each node's value once, and `on_read` gets it whenever a call reads it.
    Neither the inputs nor the state change, and equal inputs give equal results.
    """
    given, graph = iter(inputs), GraphRun(program, [], lowered=True)
    placeholders = program.graph.find_nodes(op="placeholder")
    is_random = any(map(is_random_op, all_nodes(program)))
    try:
        operands = [
            next(given)
            if spec.kind == InputKind.USER_INPUT
            else (graph.stored(str(spec.target)) if node.users else None)
            for node, spec in zip(placeholders, program.graph_signature.input_specs)
        ]
        with torch.no_grad(), torch.random.fork_rng([], enabled=is_random):
            if is_random:
                torch.default_generator.manual_seed(0)
            results = _Observed(program.graph_module, graph, on_result, on_read).run(*operands)
    except Exception:  # a custom op may lack a kernel for the CPU, or an op refuse these values
        return None
    return pytree.tree_leaves(results)


class _Observed(GraphInterpreter):
    def __init__(
        self, module: fx.GraphModule, owner: GraphRun, on_result: Observer, on_read: Observer
    ) -> None:
        super().__init__(module, owner)
        self._on_result, self._on_read = on_result, on_read

    def run_node(self, n: fx.Node) -> Any:
        if n.target is torch.ops.higher_order.cond:  # other inputs may take the other branch
            predicate, if_true, if_false, operands = self.map_nodes_to_values(n.args, n)
            with contextlib.suppress(Exception):  # the predicate may guard against these values
                self._block(if_false if predicate else if_true, operands)
        return self._on_result(n, super().run_node(n))

    def map_nodes_to_values(self, args: Any, n: fx.Node) -> Any:
        return fx.map_arg(args, lambda x: self._on_read(x, self.env[x]))

    def _block(self, module: fx.GraphModule, operands: Sequence[Any]) -> Any:
        return _Observed(module, self._owner, self._on_result, self._on_read).run(*operands)
