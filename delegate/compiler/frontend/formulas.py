"""Reads the size formulas that a file stores."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from delegate.ops.aten.numbers import truth
from delegate.ops.ir import sizes
from delegate.ops.ir.sizes import Condition, Expr, Size
from delegate.schema.errors import FormatError
from delegate.schema.graph import Formula

_LARGEST_EXPONENT = 8


def _power(base: Size, exponent: Size) -> Size:
    if isinstance(exponent, Expr) or not 0 <= exponent <= _LARGEST_EXPONENT:
        raise FormatError(f"a size formula has the exponent {exponent}")
    return sizes.product([base] * exponent)


_OPERATORS: dict[Any, tuple[str, Callable[[Any, Any], Size]]] = {
    "add": ("+", operator.add),
    "mul": ("*", operator.mul),
    "floordiv": ("//", lambda a, b: a // b if b != 0 else 0),
    "mod": ("%", lambda a, b: a % b if b != 0 else 0),
    "min": ("min", sizes.minimum),
    "max": ("max", sizes.maximum),
    "pow": ("**", _power),
    "eq": ("==", sizes.equal),
    "ne": ("!=", lambda a, b: sizes.negate(sizes.equal(a, b))),
    "lt": ("<", operator.lt),
    "le": ("<=", operator.le),
    "and": ("and", lambda a, b: sizes.all_of(truth(a), truth(b))),
    "or": ("or", lambda a, b: sizes.any_of(truth(a), truth(b))),
}


def _bounded(size: Size) -> Size:
    if isinstance(size, int) and not sizes.INT64_MIN <= size <= sizes.INT64_MAX:
        raise FormatError("a size formula's value is past the limit of 64 bits")
    return size


def symbols_in(formula: Formula) -> set[str]:
    if isinstance(formula, tuple):
        return set().union(*map(symbols_in, formula[1:]))
    return {formula} if isinstance(formula, str) else set()


def solvable_symbol(formula: Formula | None) -> str | None:
    """The symbol that a size given by `formula` determines, as 4*h + 1 does."""
    names = set() if formula is None else symbols_in(formula)
    if formula is None or len(names) != 1:
        return None
    (name,) = names
    probe = to_size(formula, {name: sizes.symbol(0, 0, sizes.LARGEST_SIZE)})
    return name if sizes.as_linear(probe) else None


def to_size(formula: Formula, symbols: Mapping[str, Size]) -> Size:
    if not isinstance(formula, tuple):
        return symbols[formula] if isinstance(formula, str) else formula
    operands = [to_size(operand, symbols) for operand in formula[1:]]
    if formula[:1] == ("not",) and len(operands) == 1:
        return sizes.negate(truth(operands[0]))
    if not operands or formula[0] not in _OPERATORS:
        raise FormatError(f"the size formula {formula!r:.80} is malformed")
    apply = _OPERATORS[formula[0]][1]
    return functools.reduce(lambda a, b: _bounded(apply(a, b)), operands)


def to_condition(formula: Formula, symbols: Mapping[str, Size]) -> Condition:
    return truth(to_size(formula, symbols))


def describe(formula: Formula) -> str:
    if not isinstance(formula, tuple):
        return str(formula)
    operands = [describe(operand) for operand in formula[1:]]
    if formula[0] in ("not", "min", "max"):
        return f"{formula[0]}({', '.join(operands)})"
    return "(" + f" {_OPERATORS[formula[0]][0]} ".join(operands) + ")"
