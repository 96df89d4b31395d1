"""Shows torch's functionalization the aliasing that a captured program really has."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram

from delegate.export.memory import storage_key
from delegate.export.names import aten

_DROPOUTS = (
    aten.dropout.default,
    aten.alpha_dropout.default,
    aten.feature_dropout.default,
    aten.feature_alpha_dropout.default,
)
UNDECLARED_VIEWS = {
    aten._unsafe_view.default: aten.view.default,
    aten.unsafe_chunk.default: aten.chunk.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}


@contextlib.contextmanager
def unused_ties_cut(program: ExportedProgram) -> Iterator[None]:
    """Torch refuses a write to a tensor with two names, as in a module that is registered twice.

    Tracing uses only one of the names, so the others get uninitialized tensors of their own.
    """
    placeholders = program.graph.find_nodes(op="placeholder")
    stored = [
        (node, table, spec.target, table[spec.target])
        for node, spec in zip(placeholders, program.graph_signature.input_specs)
        for table in (program.state_dict, program.constants)
        if spec.target in table and _layout(table[spec.target]) is not None
    ]
    names = Counter(storage_key(tensor) for *_, tensor in stored)
    with contextlib.ExitStack() as undo:
        for node, table, name, tensor in stored:
            if not node.users and names[storage_key(tensor)] > 1:
                undo.callback(table.__setitem__, name, tensor)
                spare = torch.empty_like(tensor)
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                table[name] = torch.nn.Parameter(spare, False) if is_parameter else spare
        yield


@contextlib.contextmanager
def aliases_as_views(graph: fx.Graph) -> Iterator[None]:
    """Functionalization loses a write through an alias that the op's schema does not declare."""
    original = {}
    for node in graph.nodes:
        if node.target in UNDECLARED_VIEWS:
            original[node] = node.target, node.args, node.kwargs
            node.target = UNDECLARED_VIEWS[node.target]
        elif _returns_its_argument(node):
            original[node] = node.target, node.args, node.kwargs
            node.target, node.args, node.kwargs = aten.alias.default, node.args[:1], {}
    try:
        yield
    finally:
        for node, call in original.items():
            node.target, node.args, node.kwargs = call


def _returns_its_argument(node: Any) -> bool:
    op = node.target
    if op is aten.detach_.default:  # `torch.tensor` ends with it, and torch fails on it in no_grad
        return True
    if op in _DROPOUTS:
        return not all(node.args[1:])
    if not isinstance(op, OpOverload) or op.is_view or op._schema.is_mutable or not node.args:
        return False
    result, argument = (_layout(getattr(x, "meta", {}).get("val")) for x in (node, node.args[0]))
    return result is not None and result == argument


def _layout(x: Any) -> tuple[Any, ...] | None:
    if not isinstance(x, torch.Tensor) or not torch._C._has_storage(x):
        return None
    sizes = str((x.shape, x.stride(), x.storage_offset()))  # comparing `SymInt`s would add guards
    return storage_key(x), x.dtype, x.is_conj(), x.is_neg(), sizes
