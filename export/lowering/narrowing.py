"""`narrow_float64`: a call that the GPU lacks in float64 becomes the same call in float32.

Only that call changes. What the GPU does exactly, such as moving and comparing, stays float64.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree

from delegate.export.names import aten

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
    graph = fx.Graph()

    def typed(new: fx.Node, traced: Any) -> fx.Node:
        new.meta["val"] = traced
        return new

    def cast(x: fx.Node, like: Any) -> fx.Node:
        if not isinstance(like, Tensor) or like.dtype == x.meta["val"].dtype:
            return x
        return typed(graph.call_function(aten._to_copy.default, (x,), {"dtype": like.dtype}), like)

    given = {x: typed(graph.placeholder(x.name), x.meta["val"]) for x in node.all_input_nodes}
    operands = {x: cast(inner, _narrow(x.meta["val"])) for x, inner in given.items()}
    args, kwargs = fx.map_arg(
        pytree.tree_map(_narrow, (node.args, node.kwargs)), operands.__getitem__
    )
    traced = node.meta.get("val")
    call = typed(graph.call_function(op, args, kwargs), pytree.tree_map(_narrow, traced))
    if isinstance(traced, tuple | list):
        items = [graph.call_function(operator.getitem, (call, i)) for i in range(len(traced))]
        for i, like in enumerate(traced):
            if _is_read(node, i):  # the GPU may not compute the others
                items[i] = cast(typed(items[i], _narrow(like)), like)
        graph.output(items)
    else:
        graph.output(cast(call, traced))
    return graph


def _is_read(call: fx.Node, result: int) -> bool:
    return any(
        user.target is not operator.getitem or (user.args[1] == result and user.users)
        for user in call.users
    )


def _narrow(value: Any) -> Any:
    """A dtype, or a traced tensor, in 32 bits."""
    if isinstance(value, FakeTensor):
        with value.fake_mode:
            return value.new_empty(value.shape, dtype=_narrow(value.dtype))
    return _NARROW.get(value, value) if isinstance(value, torch.dtype) else value
