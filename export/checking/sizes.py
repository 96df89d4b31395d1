"""Chooses the sizes at which a graph is compared with its model.

Tracing records a guard for every branch on a size, with one exception: it takes each dynamic dim to
be 2 or more. So the sizes to try are 0 and 1, alone and together. A computed size such as n // 4
needs that too: the program drops the guards that torch makes on it to choose strides, yet strides
decide whether a call such as `contiguous` copies.
"""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from delegate.export.checking.interpreter import squeezed_sizes
from delegate.export.lowering.symbols import Region, Symbols

Point = Mapping[sympy.Symbol, int]

_FAR = 1030  # beyond the usual thresholds, for a dim with no maximum


class Sizes:
    def __init__(
        self, program: ExportedProgram, inputs: Mapping[str, Any], captured: ExportedProgram
    ) -> None:
        """`inputs` are the traced values, by name. `captured` still has the dead squeezes, of
        whose results the model has read only the rank."""
        self._squeezed = [*squeezed_sizes(program.graph), *squeezed_sizes(captured.graph)]
        self._labels: dict[sympy.Expr, str] = {}
        values = pytree.tree_leaves([node.meta.get("val") for node in program.graph.nodes])
        self._shapes = Counter(_formulas(x) for x in values if isinstance(x, torch.Tensor))
        symbols = Symbols(program)
        for label, size in varying_sizes(inputs):
            symbols.size(size)
            self._labels.setdefault(size.node.expr, label)
        self._ranges = symbols.declared()
        self._guards = list(symbols.assumptions())
        self.example: Point = {symbol: known.example for symbol, known in self._ranges.items()}

    def edges(self, most_combined: int) -> Iterator[tuple[Region, Point]]:
        """Each region that tracing says nothing about, with the symbols' values that lead there.

        A region of the inputs' dims comes before those inside it.
        """
        ones = [(symbol, 1) for symbol, known in self._ranges.items() if known.low <= 1]
        zeros = [(symbol, 0) for symbol, known in self._ranges.items() if known.low <= 0]
        squeezed = [(size.node.expr,) for size in self._squeezed]
        # Late tensors first: when an early one has shrunk to 1, they mostly have too.
        parts = [part for shape in reversed(self._shapes) for part in (shape, *zip(shape))]
        computed = dict(self._computed_edges(squeezed, 1))
        others = itertools.chain(
            self._computed_edges(parts, 1),
            self._computed_edges([part for part in parts if len(part) == 1], 0),
        )
        computed |= itertools.islice(others, most_combined)
        yield from computed.items()
        yield from (((edge,), dict([edge])) for edge in ones + zeros)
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

    def far_point(self, fixed: Point, most_elements: int) -> Point | None:
        """The other dims at their maxima, or as near as the graph's tensors stay this small."""
        for limit in (_FAR, _FAR // 4, _FAR // 16):
            point = {
                symbol: max(min(known.high or limit, limit), known.low)
                for symbol, known in self._ranges.items()
            } | dict(fixed)
            if not all(_holds(guard, point) for guard in self._guards):
                continue
            counts = (count * _elements(shape, point) for shape, count in self._shapes.items())
            if sum(counts) <= most_elements:
                return point
        return None

    def describe(self, region: Region) -> str:
        return " and ".join(f"{self._label(size)} is {value}" for size, value in region)

    def _label(self, size: sympy.Expr) -> str:
        names = {known: sympy.Symbol(f"({label})") for known, label in self._labels.items()}
        return self._labels.get(size) or str(size.xreplace(names))

    def _computed_edges(
        self, shapes: list[tuple[sympy.Expr, ...]], edge: int
    ) -> Iterator[tuple[Region, Point]]:
        """For each shape, the region where its computed sizes all equal `edge`, if any."""
        computed = (
            tuple(
                size
                for size in dict.fromkeys(shape)
                if not size.is_Atom and size.free_symbols <= self._ranges.keys()
            )
            for shape in shapes
        )
        for sizes in filter(None, dict.fromkeys(computed)):
            fixed: dict[sympy.Symbol, int] = {}
            for size in sizes:
                fixed |= self._last_at(size, edge)
            region = tuple((size, edge) for size in sizes)
            if is_inside({**self.example, **fixed}, region):
                yield region, fixed

    def _last_at(self, size: sympy.Expr, edge: int) -> Point:
        """The largest value of one symbol at which `size` is `edge`, so that few others are."""
        for symbol in sorted(size.free_symbols, key=str):
            known = self._ranges[symbol]
            values = range(max(known.low, 2), known.example)

            def exceeds(value: int, symbol: sympy.Symbol = symbol) -> bool:
                point = {**self.example, symbol: value}
                return _holds(sympy.Gt(size, edge, evaluate=False), point)

            for value in values[: bisect.bisect_left(values, True, key=exceeds)][-1:]:
                if is_inside({**self.example, symbol: value}, ((size, edge),)):
                    return {symbol: value}
        return {}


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


def is_inside(point: Point, region: Region) -> bool:
    return all(_holds(sympy.Eq(*edge, evaluate=False), point) for edge in region)


def _formulas(traced: torch.Tensor) -> tuple[sympy.Expr, ...]:
    return tuple(sympy.Integer(n) if isinstance(n, int) else n.node.expr for n in traced.shape)


def _elements(shape: tuple[sympy.Expr, ...], point: Point) -> int:
    """Sizes that depend on values count as 1."""
    return math.prod(int(n) for size in shape if (n := evaluate(size, point)).is_Integer)


def _subsets(items: list[Any]) -> Iterator[tuple[Any, ...]]:
    """Smaller ones first."""
    for count in range(1, len(items) + 1):
        yield from itertools.combinations(items, count)


def _holds(guard: sympy.Basic, point: Point) -> bool:
    try:
        return bool(evaluate(guard, point))
    except (ZeroDivisionError, AssertionError):  # torch's Mod asserts that it is not negative
        return False
