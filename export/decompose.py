"""Rewrites the ops that we lack in terms of those that we have."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._export.utils import _get_decomp_for_cia, _is_cia_op
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import make_fx

from delegate.export.names import is_native
from delegate.schema.errors import UnsupportedError

Table = dict[Any, Callable[..., Any]]


def decompose(program: ExportedProgram) -> ExportedProgram:
    """A functional program of our own ops, and Core ATen for the rest."""
    if all(is_native(node.target) for node in program.graph.nodes if node.op == "call_function"):
        return program
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch's, about its own internals
            return program.run_decompositions(_table())
    except Exception as error:
        raise UnsupportedError(f"torch cannot decompose the model: {error}") from error


def expand(node: fx.Node) -> fx.Graph | None:
    """One call as a graph of other ops over `node.all_input_nodes`, if torch knows a way."""
    op = node.target
    if not isinstance(op, OpOverload):
        return None
    rule = decomposition_table.get(op) or (_get_decomp_for_cia(op) if _is_cia_op(op) else None)
    if rule is None:
        return None

    def call(*values: Any) -> Any:
        given = dict(zip(node.all_input_nodes, values))
        args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
        return rule(*args, **kwargs)

    examples = [source.meta["val"] for source in node.all_input_nodes]
    table = _table()
    table.pop(op, None)
    try:
        with detect_fake_mode([*examples, node.meta["val"]]):  # type: ignore[union-attr]
            functional = dispatch_functionalize(call, FunctionalTensorMode())
            graph = make_fx(functional, table)(*examples).graph
    except Exception:  # torch's rules refuse many forms, each in its own way
        return None
    graph.eliminate_dead_code()
    return None if any(inner.target is op for inner in graph.nodes) else graph


def _table() -> Table:
    table = torch.export.default_decompositions().materialize()
    return {op: rule for op, rule in table.items() if not is_native(op)}
