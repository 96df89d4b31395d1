"""The passes on the graph of primitives. Each gives the roots of an equivalent graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from delegate.compiler.ir.graph import in_order
from delegate.ops.ir import tracing
from delegate.ops.ir.primitives import Composite
from delegate.ops.ir.tensor import Tensor
from delegate.ops.rewrites.rules import Rule, Uses

# CSE's table: tensors by what they compute. A program's methods share the table of constants.
Canonical = dict[Any, Tensor]


def eliminate_common(roots: Sequence[Tensor], constants: Canonical) -> list[Tensor]:
    """Common subexpression elimination. Dead code needs no pass: no root leads to it."""
    return rebuild(roots, constants, lambda old, new: None)


def apply_rules(
    rules: Sequence[Rule], roots: Sequence[Tensor], constants: Canonical
) -> list[Tensor]:
    """One sweep from the inputs to the roots, in which each rule sees every tensor once."""
    return rebuild(roots, constants, partial(Uses(in_order(roots, ()), roots).apply, rules))


def expand_composites(roots: Sequence[Tensor], constants: Canonical) -> list[Tensor]:
    while any(isinstance(node.primitive, Composite) for node in in_order(roots, ())):
        roots = rebuild(roots, constants, _expand)
    return list(roots)


def _expand(old: Tensor, new: Tensor) -> Tensor | None:
    return new.primitive.expand(new, *new.args) if isinstance(new.primitive, Composite) else None


def rebuild(
    roots: Sequence[Tensor], constants: Canonical, change: Callable[[Tensor, Tensor], Tensor | None]
) -> list[Tensor]:
    """Rebuilds with CSE. `change` gets each old tensor and its copy, and may replace the copy."""
    context = tracing.current()
    variables: Canonical = {}
    rebuilt: dict[Tensor, Tensor] = {}

    def share(node: Tensor) -> Tensor:
        args = tuple([rebuilt[arg] for arg in node.args])
        key = (node.primitive, args, node.shape, node.dtype)
        found = variables.get(key) or constants.get(key)
        if found is None:
            context.source, context.wide = node.source, node.is_wide
            found = node if args == node.args else Tensor(node.primitive, args, *key[2:])
            (constants if found.is_constant else variables)[key] = found
        rebuilt[node] = rebuilt[found] = found
        return found

    for node in in_order(roots, ()):
        twin = share(node)
        context.source, context.wide = node.source, node.is_wide
        replacement = change(node, twin)
        if replacement is not None:
            for added in in_order([replacement], rebuilt):
                share(added)
            rebuilt[node] = rebuilt[replacement]
    return [rebuilt[root] for root in roots]
