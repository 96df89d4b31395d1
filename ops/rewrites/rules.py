"""Fusion rules: each recognises a pattern of primitives and gives an equal, faster tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from delegate.ops.ir.primitives import Pointwise, Stored
from delegate.ops.ir.sizes import Size
from delegate.ops.ir.tensor import Primitive, Tensor

Rule: TypeAlias = "Callable[[Tensor, Graph], Tensor | None]"

# By stage, then by the primitive at the pattern's root. A stage sees the work of those before it.
RULES: dict[int, dict[type[Primitive], list[Rule]]] = {}


def rule(root: type[Primitive], stage: int = 0) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.setdefault(stage, {}).setdefault(root, []).append(function)
        return function

    return register


class Graph:
    """Who reads what, for rules that must not leave work to be done twice."""

    def __init__(self, nodes: Sequence[Tensor], roots: Sequence[Tensor]) -> None:
        self._readers: dict[Tensor, list[Tensor | None]] = {root: [None] for root in roots}
        for node in nodes:
            for arg in dict.fromkeys(node.args):
                self._readers.setdefault(arg, []).append(node)

    def readers(self, x: Tensor) -> list[Tensor]:
        return [reader for reader in self._readers.get(x, ()) if reader is not None]

    def is_private(self, x: Tensor, readers: int = 1) -> bool:
        """Whether `x` has only the pattern's readers, so that it dies with the pattern."""
        return len(self._readers.get(x, ())) == readers

    def applier(
        self, rules: dict[type[Primitive], list[Rule]]
    ) -> Callable[[Tensor, Tensor], Tensor | None]:
        def apply(old: Tensor, new: Tensor) -> Tensor | None:
            self._readers[new] = self._readers[old]
            for candidate in rules.get(type(new.primitive), ()):
                replacement = candidate(new, self)
                if replacement is not None:
                    self._readers.setdefault(replacement, self._readers[old])
                    return replacement
            return None

        return apply


def fellow_layers(y: Tensor, layers: Iterable[Tensor]) -> tuple[list[Tensor], Size] | None:
    """Layers on `y`'s input to join, with the column at which `y` starts; None if it stays alone.

    They come in the file's order, so that every plan of a program shares the joined weights.
    """
    ordered = sorted(layers, key=lambda layer: _weight_serial(layer.args[1]))
    mine = [layer.args[1:] == y.args[1:] for layer in ordered]
    if len(ordered) < 2 or not any(mine):
        return None
    return ordered, sum(layer.shape[-1] for layer in ordered[: mine.index(True)])


def _weight_serial(x: Tensor) -> int:
    while x.args:
        x = x.args[0]
    return x.primitive.serial if isinstance(x.primitive, Stored) else -1


def operands_of(x: Tensor, name: str) -> tuple[Tensor, ...]:
    """The arguments of `x` if it is the pointwise op of that name, or else none."""
    return x.args if isinstance(x.primitive, Pointwise) and x.primitive.name == name else ()
