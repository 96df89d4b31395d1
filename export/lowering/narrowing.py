"""`narrow_float64`: a call that the GPU lacks in float64 becomes the same call in float32.

Only that call changes. What the GPU does exactly, such as moving and comparing, stays float64.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from delegate.export.lowering.decompose import trace_rule

_NARROW = {torch.float64: torch.float32, torch.complex128: torch.complex64}
HINT = "; narrow_float64=True runs float64 arithmetic in float32, on the GPU"


def has_float64(node: fx.Node) -> bool:
    values = pytree.tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
    return any(isinstance(x, Tensor) and x.dtype in _NARROW for x in values)


def narrowed(node: fx.Node) -> fx.Graph | None:
    """The call between casts, if it has float64 operands or results."""
    op = node.target
    if not isinstance(op, OpOverload) or not has_float64(node):
        return None

    def rule(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = pytree.tree_map(_narrow, (args, kwargs))
        results, spec = pytree.tree_flatten(op(*args, **kwargs))
        traced = pytree.tree_leaves(node.meta.get("val"))
        return pytree.tree_unflatten(list(map(_like, results, traced)), spec)

    return None if node.meta.get("unbacked_bindings") else trace_rule(node, rule)


def _narrow(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(_narrow(value.dtype))
    return _NARROW.get(value, value) if isinstance(value, torch.dtype) else value


def _like(result: Any, traced: Any) -> Any:
    return result.to(traced.dtype) if isinstance(result, Tensor) else result
