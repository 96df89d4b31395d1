"""Run-time numbers as rows that the player evaluates in order, and messages that quote them."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Sequence
from string import Formatter
from typing import Any

from delegate.compiler.codegen.parameters import Parameter, words_of
from delegate.ops.ir.evaluation import in_dependency_order
from delegate.ops.ir.sizes import Expr, Number, Real

Row = str | tuple[str | int, ...]  # a constant, or an operator and the rows of its operands


def spelled(number: int | float) -> str:
    """A number as text, since JSON has neither 64-bit integers nor infinities."""
    return json.dumps(float(number)) if isinstance(number, float) else str(int(number))


class Numbers:
    """The table of numbers that the player evaluates for each call.

    Besides `evaluation.OPERATORS`, it has `size(input, dim)`, `element(input, offset)` and
    `seed()`. A `Real` represents those here, whatever the type of their result.
    """

    def __init__(self) -> None:
        self._rows: dict[Row, int] = {}
        self._symbols: dict[int, int] = {}
        # By id; the number is kept alive so that its id is not reused.
        self._known: dict[int, tuple[Number, int]] = {}

    @property
    def rows(self) -> list[Row]:
        return list(self._rows)

    def define(self, symbol: int, number: Number) -> None:
        self._symbols[symbol] = self.row(number)

    def row(self, number: Number) -> int:
        if not isinstance(number, Expr | Real):
            return self._add(spelled(number))
        if id(number) not in self._known:
            for part in in_dependency_order([number]):
                if id(part) not in self._known:
                    self._known[id(part)] = part, self._computed(part)
        return self._known[id(number)][1]

    def word(self, parameter: Parameter) -> int | tuple[int, str, int]:
        """A row whose low bits are the word, or a row with its dtype and the word's position."""
        number, dtype, position = parameter
        if not isinstance(number, Expr | Real):
            return self.row(words_of(number, dtype)[position])
        return self.row(number) if parameter.is_plain else (self.row(number), str(dtype), position)

    def message(self, template: str, values: Sequence[Any]) -> list[str | int]:
        """Pieces of text, and rows for the values that only a call knows."""
        pieces: list[str | int] = []
        remaining = iter(values)
        for text, field, _, _ in Formatter().parse(template):
            pieces += [text, *(() if field is None else self._quoted(next(remaining)))]
        return pieces

    def _quoted(self, value: Any) -> Iterator[str | int]:
        if not isinstance(value, tuple | list):
            yield self.row(value) if isinstance(value, Expr | Real) else str(value)
            return
        yield "["
        for position, item in enumerate(value):
            yield from [", "] * (position > 0)
            yield from self._quoted(item)
        yield "]"

    def _computed(self, number: Expr | Real) -> int:
        if number.op == "symbol":
            return self._symbols[number.last_symbol]
        if number.op != "sum":
            return self._add((number.op, *map(self.row, number.operands)))
        terms = [f if scale == 1 and f else (scale, *f) for f, scale in number.operands]
        return self._joined("add", [self._joined("mul", [*map(self.row, term)]) for term in terms])

    def _joined(self, op: str, rows: list[int]) -> int:
        return functools.reduce(lambda a, b: self._add((op, a, b)), rows)

    def _add(self, row: Row) -> int:
        return self._rows.setdefault(row, len(self._rows))
