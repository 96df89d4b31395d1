"""Chooses the sizes at which a graph is compared with its model.

Tracing records a guard for every branch on a size, with one exception: it takes each dynamic dim to
be 2 or more. So the sizes to try are 0 and 1, alone and together.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from delegate.export.checking.interpreter import squeezed_sizes
from delegate.export.lowering.symbols import Region, Symbols

Point = Mapping[sympy.Symbol, int]

_LONGEST_SEARCH = 1024  # sizes tried, to find where a size computed from them is 1


class Sizes:
    def __init__(self, program: ExportedProgram, inputs: Mapping[str, Any]) -> None:
        """`inputs` are the traced values, by name."""
        self._graph = program.graph
        self._labels: dict[sympy.Expr, str] = {}
        symbols = Symbols(program)
        for label, size in varying_sizes(inputs):
            symbols.size(size)
            self._labels.setdefault(size.node.expr, label)
        self._ranges = symbols.declared()
        self._guards = list(symbols.assumptions())
        self.example: Point = {symbol: known.example for symbol, known in self._ranges.items()}

    def edges(self, most_combined: int) -> Iterator[tuple[Region, Point]]:
        """Each region that tracing says nothing about, with the symbols' values that lead there.

        A region comes before those inside it.
        """
        ones = [(symbol, 1) for symbol, known in self._ranges.items() if known.low <= 1]
        zeros = [(symbol, 0) for symbol, known in self._ranges.items() if known.low <= 0]
        yield from (((edge,), dict([edge])) for edge in ones + zeros)
        yield from self._squeezes()
        # Dims that are equal in the example, such as two batches, mostly vary together.
        groups = [
            [edge for edge in ones if self.example[edge[0]] == size]
            for size in dict.fromkeys(self.example[symbol] for symbol, _ in ones)
        ]
        subsets = itertools.chain(
            [ones],
            (list(itertools.chain(*chosen)) for chosen in _subsets(groups)),
            _subsets(ones),
            _subsets(ones + zeros),
        )
        combined: dict[frozenset[Any], Region] = {}
        for subset in subsets:
            if len(combined) == most_combined:
                break
            if 1 < len(subset) == len(dict(subset)):
                combined.setdefault(frozenset(subset), tuple(subset))
        yield from ((region, dict(region)) for region in sorted(combined.values(), key=len))

    def points(self, fixed: Point, may_grow: bool) -> Iterator[Point]:
        """Sizes that the program takes, with these symbols fixed. The example's come first."""
        moves = [lambda n: n, lambda n: 2, lambda n: n + 1, lambda n: n - 1, lambda n: 2 * n]
        if may_grow:
            moves.insert(1, lambda n: 2 * n + 1)
        seen = []
        for move in moves:
            point = {
                symbol: max(min(move(known.example), known.high or 2**31), known.low, 2)
                for symbol, known in self._ranges.items()
            } | dict(fixed)
            if point not in seen and all(_holds(guard, point) for guard in self._guards):
                seen.append(point)
                yield point

    def describe(self, region: Region) -> str:
        return " and ".join(f"{self._label(size)} is {value}" for size, value in region)

    def _label(self, size: sympy.Expr) -> str:
        names = {known: sympy.Symbol(f"({label})") for known, label in self._labels.items()}
        return self._labels.get(size) or str(size.xreplace(names))

    def _squeezes(self) -> Iterator[tuple[Region, Point]]:
        """Where a squeezed size such as n // 4 is 1: the guard about that is dropped."""
        for size in dict.fromkeys(size.node.expr for size in squeezed_sizes(self._graph)):
            if size.is_Symbol or not size.free_symbols <= self._ranges.keys():
                continue
            for symbol in sorted(size.free_symbols, key=str):
                known = self._ranges[symbol]
                for value in range(max(known.low, 2), min(known.example, _LONGEST_SEARCH)):
                    if evaluate(size, {**self.example, symbol: value}) == 1:
                        yield ((size, 1),), {symbol: value}
                        break


def varying_sizes(inputs: Mapping[str, Any]) -> Iterator[tuple[str, torch.SymInt]]:
    """Each symbolic size among the traced inputs, with its name in messages."""
    for name, traced in inputs.items():
        if isinstance(traced, torch.SymInt):
            yield name, traced
        for dim, size in enumerate(getattr(traced, "shape", ())):
            if isinstance(size, torch.SymInt):
                yield f"dim {dim} of {name}", size


def evaluate(expr: sympy.Basic, point: Point) -> Any:
    return expr.xreplace({symbol: sympy.Integer(value) for symbol, value in point.items()})


def _subsets(items: list[Any]) -> Iterator[tuple[Any, ...]]:
    """Smaller ones first."""
    for count in range(1, len(items) + 1):
        yield from itertools.combinations(items, count)


def _holds(guard: sympy.Basic, point: Point) -> bool:
    try:
        return bool(evaluate(guard, point))
    except (ZeroDivisionError, AssertionError):  # torch's Mod asserts that it is not negative
        return False
