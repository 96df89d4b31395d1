"""Constant folding of the ops that the GPU lacks, such as those of a float64 position table."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from delegate.export.weights import Weights, read_tensors

_WIDE = (torch.float64, torch.complex128)


def fold(
    program: ExportedProgram, weights: Weights, on_host: Collection[fx.Node]
) -> dict[fx.Node, Any]:
    """The values of the constant calls among `on_host`, and of their casts to 32 bits."""
    values: dict[fx.Node, Any] = {
        node: tensor.detach()
        for node, _, tensor in read_tensors(program)
        if not weights.state_name(tensor)
    }
    constant = set(values)
    chosen: set[fx.Node] = set()
    for node in program.graph.nodes:
        if _is_foldable(node) and constant.issuperset(node.all_input_nodes):
            constant.add(node)
            if node in on_host or any(map(_is_wide, chosen.intersection(node.all_input_nodes))):
                chosen.add(node)
    needed = set(chosen)
    for node in reversed(program.graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    try:
        for node in program.graph.nodes:
            if node in needed and node not in values:
                values[node] = _evaluate(node, values)
    except Exception:  # left unfolded, the op raises at run time, as it does in eager mode
        return {}
    return {node: values[node] for node in chosen}


def _is_foldable(node: fx.Node) -> bool:
    """Whether the call is deterministic, and its results are tensors of static shapes."""
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return op is operator.getitem
    return torch.Tag.nondeterministic_seeded not in op.tags and all(
        isinstance(result, torch.Tensor) and all(isinstance(n, int) for n in result.shape)
        for result in _results(node)
    )


def _is_wide(node: fx.Node) -> bool:
    return any(result.dtype in _WIDE for result in _results(node))


def _results(node: fx.Node) -> list[Any]:
    return [result for result in pytree.tree_leaves(node.meta.get("val")) if result is not None]


def _evaluate(node: Any, values: dict[fx.Node, Any]) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.target is not operator.getitem and node.target._schema.is_mutable:
        args = (args[0].clone(), *args[1:])
    return node.target(*args, **kwargs)
