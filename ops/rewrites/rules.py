"""What a rewrite rule is, and the helpers with which rules match patterns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from delegate.ops.ir.build import filled_with
from delegate.ops.ir.primitives import Expand, Pointwise
from delegate.ops.ir.tensor import Primitive, Tensor

Replace: TypeAlias = "Callable[[Tensor, Uses], Tensor | None]"


class Rule(NamedTuple):
    """A rewrite rule. `replace` is called on each tensor whose primitive's type is among `roots`,
    and returns an equivalent tensor, or None for no match."""

    roots: tuple[type[Primitive], ...]
    replace: Replace


def rule(*roots: type[Primitive]) -> Callable[[Replace], Rule]:
    return lambda replace: Rule(roots, replace)


class Uses:
    """The readers of each tensor. A rule must not fuse what another reader would compute again."""

    def __init__(self, nodes: Sequence[Tensor], roots: Sequence[Tensor]) -> None:
        self._readers: dict[Tensor, list[Tensor | None]] = {root: [None] for root in roots}
        for node in nodes:
            for arg in dict.fromkeys(node.args):
                self._readers.setdefault(arg, []).append(node)

    def readers(self, x: Tensor) -> list[Tensor]:
        return [reader for reader in self._readers.get(x, ()) if reader is not None]

    def count(self, x: Tensor) -> int:
        """The number of readers. Being a result of the graph counts as one."""
        return len(self._readers.get(x, ()))

    def is_single(self, x: Tensor) -> bool:
        return self.count(x) == 1

    def apply(self, rules: Sequence[Rule], old: Tensor, new: Tensor) -> Tensor | None:
        """The result of the first rule that matches `new`: `old` with its arguments rewritten."""
        self._readers[new] = self._readers[old]
        for roots, replace in rules:
            if type(new.primitive) in roots and (replacement := replace(new, self)) is not None:
                self._readers.setdefault(replacement, self._readers[old])
                return replacement
        return None


def operands_of(x: Tensor, name: str) -> tuple[Tensor, ...]:
    """The arguments of `x` if it is the pointwise op of that name, or else none."""
    return x.args if isinstance(x.primitive, Pointwise) and x.primitive.name == name else ()


def operand_of(x: Tensor, name: str) -> Tensor | None:
    """The argument of `x`, if it is the unary op of that name."""
    return next(iter(operands_of(x, name)), None)


def unexpanded(x: Tensor) -> Tensor:
    return x.args[0] if isinstance(x.primitive, Expand) else x


def number_in(x: Tensor) -> float | None:
    """The real number that fills `x`, if there is one."""
    value = filled_with(x)
    return float(value) if isinstance(value, int | float) else None


def beside_number(x: Tensor, name: str) -> tuple[Tensor, float] | None:
    """(t, c), if `x` is the commutative op of that name on a tensor t and a number c."""
    operands = operands_of(x, name)
    for tensor, other in (operands, operands[::-1]) if len(operands) == 2 else ():
        if (value := number_in(other)) is not None:
            return tensor, value
    return None
