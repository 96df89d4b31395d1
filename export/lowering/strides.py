"""`as_strided` addresses eager's memory, while our tensors are all row-major values."""

from __future__ import annotations

import operator

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from delegate.export.names import aten

READERS = (aten.as_strided.default, aten.as_strided_copy.default)
WRITER = aten.as_strided_scatter.default


def owner(node: fx.Node) -> fx.Node:
    """The base tensor of a chain of views."""
    source = node.args[0] if node.args else None
    if isinstance(source, fx.Node) and node.target is operator.getitem:
        node, source = (source, source.args[0]) if _is_view(source) else (node, None)
    elif not _is_view(node):
        return node
    return owner(source) if isinstance(source, fx.Node) else node


def memory_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """The tensor's dims from outermost to innermost in memory; None if it has gaps or overlaps."""
    remaining = list(range(tensor.dim()))
    order: list[int] = []
    stride = 1
    if statically_known_true(tensor.numel() == 0):
        return tuple(remaining)
    while remaining:
        for dim in reversed(remaining):
            size = tensor.shape[dim]
            if statically_known_true(size == 1) or statically_known_true(
                tensor.stride(dim) == stride
            ):
                break
        else:
            return None
        remaining.remove(dim)
        order.insert(0, dim)
        stride *= size
    return tuple(order)


def _is_view(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view
