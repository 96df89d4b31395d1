"""Rewrites the graph of primitives: drops what is dead, shares what is equal, applies the rules."""

from collections.abc import Callable, Container, Sequence
from typing import Any

from delegate.ops.ir import tracing
from delegate.ops.ir.primitives import Composite
from delegate.ops.ir.tensor import Tensor
from delegate.ops.rewrites.rules import RULES, Graph

# Tensors by what they compute. Methods share the one for constants, and so their memory.
Canonical = dict[Any, Tensor]


def in_order(roots: Sequence[Tensor], done: Container[Tensor]) -> list[Tensor]:
    """The tensors under `roots` that are not done, each after its arguments."""
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen and node not in done:
            seen.add(node)
            stack.append((node, True))
            stack += [(arg, False) for arg in reversed(node.args)]
    return order


def rewrite(roots: Sequence[Tensor], constants: Canonical, fuse: bool) -> list[Tensor]:
    """The roots of an equivalent graph with no composites."""
    roots = _rebuild(roots, constants, lambda old, new: None)
    for stage in sorted(RULES) if fuse else ():
        graph = Graph(in_order(roots, ()), roots)
        roots = _rebuild(roots, constants, graph.applier(RULES[stage]))
    while any(isinstance(node.primitive, Composite) for node in in_order(roots, ())):
        roots = _rebuild(roots, constants, _expand)
    return list(roots)


def _expand(old: Tensor, new: Tensor) -> Tensor | None:
    return new.primitive.expand(new, *new.args) if isinstance(new.primitive, Composite) else None


def _rebuild(
    roots: Sequence[Tensor], constants: Canonical, change: Callable[[Tensor, Tensor], Tensor | None]
) -> list[Tensor]:
    """`change` sees each tensor, and its twin on the rebuilt arguments."""
    context = tracing.current()
    variables: Canonical = {}
    rebuilt: dict[Tensor, Tensor] = {}

    def share(node: Tensor) -> Tensor:
        args = tuple([rebuilt[arg] for arg in node.args])
        key = (node.primitive, args, node.shape, node.dtype)
        found = variables.get(key) or constants.get(key)
        if found is None:
            context.source = node.source
            found = node if args == node.args else Tensor(node.primitive, args, *key[2:])
            (constants if found.is_constant else variables)[key] = found
        rebuilt[node] = rebuilt[found] = found
        return found

    for node in in_order(roots, ()):
        twin = share(node)
        context.source = node.source
        replacement = change(node, twin)
        if replacement is not None:
            for added in in_order([replacement], rebuilt):
                share(added)
            rebuilt[node] = rebuilt[replacement]
    return [rebuilt[root] for root in roots]
