"""Lays a compiled graph's results out in memory as eager PyTorch would.

A program returns new row-major arrays. But the code after a graph break may write through a view,
or call `view` on a result, so it needs eager's sharing and eager's strides.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from delegate.export.memory import storage_key
from delegate.schema.errors import UnsupportedError


class EagerLayout:
    """Reads what it needs from the fake tensors with which Dynamo or AOTAutograd traced `graph`."""

    def __init__(self, graph: fx.Graph) -> None:
        self._inputs = [_traced(node) for node in graph.find_nodes(op="placeholder")]
        results: Any = graph.output_node().args[0]
        self._results = [_traced(node) for node in results]
        self._owners = {storage_key(x): i for i, x in enumerate(self._inputs) if _is_plain(x)}
        sharing = Counter(storage_key(x) for x in self._results if _is_plain(x))
        self._shared = {memory for memory, count in sharing.items() if count > 1}
        self._shared |= self._owners.keys()
        self._moved = [
            position
            for position, x in enumerate(self._results)
            if _is_plain(x) and (storage_key(x) in self._shared or not _is_row_major(x))
        ]

    def applied(self, args: Sequence[Any], results: list[Any]) -> list[Any]:
        """The results with eager's strides and aliasing. `args` must hold the graph's writes."""
        if not self._moved:
            return results
        known = dict(_bindings([*self._inputs, *self._results], [*args, *results]))
        placed, made = list(results), dict[StorageWeakRef, torch.UntypedStorage]()
        for position in self._moved:
            traced, result = self._results[position], results[position]
            memory = storage_key(traced)
            place = _evaluated([traced.storage_offset(), *traced.stride()], known)
            if place is None:
                if memory in self._shared:
                    raise UnsupportedError("a result is a view whose place depends on the data")
                continue
            offset, *strides = place
            if memory in self._owners:
                owner, traced_owner = (x[self._owners[memory]] for x in (args, self._inputs))
                (start,) = _evaluated([traced_owner.storage_offset()], known) or [0]
                offset += (owner.storage_offset() - start) * owner.itemsize // result.itemsize
                storage = owner.untyped_storage()
            else:  # `set_` grows it as needed
                storage = made.setdefault(memory, result.new_empty(0).untyped_storage())
            placed[position] = result.new_empty(0).set_(storage, offset, result.shape, strides)
            if memory not in self._owners:
                once = tuple(slice(None if stride else 1) for stride in strides)
                placed[position][once].copy_(result[once])
        return placed


def _traced(node: Any) -> Any:
    if not isinstance(node, fx.Node):
        return node
    return node.meta.get("example_value", node.meta.get("val"))


def _is_plain(x: Any) -> bool:
    is_strided = isinstance(x, torch.Tensor) and x.layout == torch.strided
    return is_strided and not x.is_conj() and not x.is_neg()


def _formula(size: Any) -> Any:
    """A size as sympy, since comparing `SymInt`s would add guards to the compiled code."""
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _is_row_major(x: torch.Tensor) -> bool:
    step = sympy.Integer(1)
    for size, stride in reversed([*zip(map(_formula, x.shape), map(_formula, x.stride()))]):
        if size != 1 and stride != step:
            return False
        step *= size
    return True


def _bindings(traced: Sequence[Any], actual: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    for fake, real in zip(traced, actual):
        pairs = zip(fake.shape, real.shape) if isinstance(fake, torch.Tensor) else [(fake, real)]
        for size, value in pairs:
            if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
                yield size.node.expr, sympy.Integer(value)


def _evaluated(sizes: Sequence[Any], known: dict[Any, Any]) -> list[int] | None:
    values = [_formula(size).xreplace(known) for size in sizes]
    return [int(value) for value in values] if all(value.is_number for value in values) else None
