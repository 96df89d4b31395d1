"""Rotary embeddings: tables for every position, and one op in place of transformers' seven."""

import inspect
import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from delegate.export.llm.attention import STEP, Step
from delegate.export.names import aten
from delegate.schema.errors import UnsupportedError


def is_rotary(module: nn.Module) -> bool:
    has_frequencies = any(name.endswith("inv_freq") for name in module._buffers)
    return has_frequencies and "position_ids" in inspect.signature(module.forward).parameters


class RotaryTables(nn.Module):
    """A rotary embedding as precomputed tables, which covers every kind of scaling."""

    def __init__(self, rotary: nn.Module) -> None:
        super().__init__()
        self.rotary = rotary
        # Each kind's tables, by name. Layers of different kinds may rotate differently.
        self._kinds: dict[str, tuple[list[str], pytree.TreeSpec]] = {}
        self._complex: set[str] = set()  # the tables that are stored as pairs of floats

    def __getattr__(self, name: str) -> Any:
        """Models read the settings of the module that this replaces."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("rotary"), name)

    def forward(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        step, kind = STEP.get(), repr((args, kwargs))
        if kind not in self._kinds:  # in the eager check, before any tracing
            # Multimodal models number the tokens along several axes, all alike for text.
            positions = torch.arange(step.capacity).expand(*position_ids.shape[:-2], 1, -1)
            result = self.rotary(x, positions, *args, **kwargs)
            tables, nesting = pytree.tree_flatten(result)
            self._kinds[kind] = [self._store(table, step.capacity) for table in tables], nesting
        names, nesting = self._kinds[kind]
        return pytree.tree_unflatten([self._rows(name, step) for name in names], nesting)

    def _store(self, table: Any, capacity: int) -> str:
        if not isinstance(table, Tensor) or table.shape[:2] != (1, capacity):
            raise UnsupportedError("its rotary embedding does not give a row for each position")
        name = f"table{len(self._buffers)}"
        if table.is_complex():
            self._complex.add(name)
            table = torch.view_as_real(table)
        self.register_buffer(name, table.contiguous())
        return name

    def _rows(self, name: str, step: Step) -> Tensor:
        rows = self.get_buffer(name).narrow(1, step.start, step.length)
        return torch.view_as_complex(rows) if name in self._complex else rows


def join_rotations(graph: fx.Graph) -> None:
    """Rewrites `x * cos + cat(-x[half:], x[:half]) * sin`. Other forms stay as they are."""
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        found = _rotation(node)
        if found is None:
            continue
        x, cos, sin, start = found
        swapped = x.meta["val"].transpose(1, 2)

        def call(op: Any, *args: Any, like: Any, node: fx.Node = node) -> fx.Node:
            with graph.inserting_before(node):
                made = graph.call_function(op, args)
            made.meta = {**node.meta, "val": like}
            return made

        rows = call(aten.transpose.int, x, 1, 2, like=swapped)
        rotate = torch.ops.delegate_llm.rotate.default  # takes two tensors; the second goes unused
        pair = call(rotate, rows, rows, cos, sin, start, like=(swapped, swapped))
        turned = call(operator.getitem, pair, 0, like=swapped)
        node.replace_all_uses_with(call(aten.transpose.int, turned, 1, 2, like=node.meta["val"]))
    graph.eliminate_dead_code()


def _rotation(node: fx.Node) -> tuple[Any, ...] | None:
    """If `node` is a rotation: its operand [1, H, S, D], both tables and the start position."""
    match _as_tuple(node, 4):
        case (
            aten.add.Tensor,
            (aten.mul.Tensor, _, (aten.unsqueeze.default, (aten.narrow.default, *cos), 1)),
            (aten.mul.Tensor, _, (aten.unsqueeze.default, (aten.narrow.default, *sin), 1)),
        ) if cos[1] == 1 and cos[1:3] == sin[1:3]:
            straight, crossed = node.all_input_nodes
        case _:
            return None
    x: Any = straight.args[0]
    shape, table = x.meta["val"].shape, cos[0]
    if len(shape) != 4 or not isinstance(table, fx.Node) or table.op != "placeholder":
        return None
    width = table.meta["val"].shape[-1]
    match _as_tuple(crossed.args[0], 1):
        case (aten.cat.default, [negated, low], -1 | 3) if shape[3] == width and width % 2 == 0:
            half = width // 2
            match _as_tuple(negated, 1):
                case (aten.neg.default, high) if _is_slice(high, x, half, width):
                    return (x, table, sin[0], cos[2]) if _is_slice(low, x, 0, half) else None
    return None


def _is_slice(node: fx.Node, x: fx.Node, first: int, end: int) -> bool:
    match _as_tuple(node, 1):
        case (aten.slice.Tensor, source, 3 | -1, int(start), int(stop)):
            return source is x and (start, min(stop, x.meta["val"].shape[3])) == (first, end)
    return False


def _as_tuple(node: Any, depth: int) -> Any:
    """A call as (op, *arguments), and its arguments likewise, down to a depth."""
    if depth == 0 or not isinstance(node, fx.Node) or node.op != "call_function" or node.kwargs:
        return node
    return node.target, *(_as_tuple(arg, depth - 1) for arg in node.args)
