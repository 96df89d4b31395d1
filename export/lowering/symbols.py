"""Translates torch's symbolic sizes: symbols with their bounds, formulas, and guards."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from delegate.export.torch_compat.guards import example_sizes, is_about_layout
from delegate.ops.ir.sizes import INT64_MAX, INT64_MIN, LARGEST_SIZE
from delegate.schema.graph import Formula, Symbol
from delegate.schema.limits import MAX_ELEMENTS, MAX_NESTING

# The sizes at which each of these expressions has its value, as in ((batch, 1), (length, 1)).
Region = tuple[tuple[sympy.Expr, int], ...]
# Each region in which a graph is wrong, with the regions inside it in which it is right again.
Refused = Mapping[Region, list[Region]]

# By class name, since torch's own functions move between modules from release to release.
OPERATORS = {
    "Add": "add",
    "Mul": "mul",
    "FloorDiv": "floordiv",
    "CleanDiv": "floordiv",
    "Mod": "mod",
    "PythonMod": "mod",
    "Min": "min",
    "Max": "max",
    "Pow": "pow",
    "PowByNatural": "pow",
    "Equality": "eq",
    "Unequality": "ne",
    "StrictLessThan": "lt",
    "LessThan": "le",
    "And": "and",
    "Or": "or",
    "Not": "not",
}


class Symbols:
    """The symbols of one method, named in order of appearance so that files are reproducible."""

    def __init__(self, program: ExportedProgram, refused: Refused | None = None) -> None:
        self.table: dict[str, Symbol] = {}
        self._declared = program.range_constraints
        self._refused = refused or {}
        self._env: Any = None
        self._names: dict[sympy.Symbol, str] = {}
        self._sizes: dict[sympy.Expr, tuple[int, Formula | None]] = {}

    def declared(self) -> dict[sympy.Symbol, Symbol]:
        """The symbols of the sizes that were seen so far."""
        return {symbol: self.table[name] for symbol, name in self._names.items()}

    def size(self, size: int | torch.SymInt) -> tuple[int, Formula | None]:
        """A size's upper bound (its example, if it has none), and its formula if there is one."""
        if isinstance(size, int):
            return size, size
        self._env, expr = size.node.shape_env, size.node.expr
        if expr not in self._sizes:
            for symbol in sorted(expr.free_symbols - self._names.keys(), key=str):
                if symbol.is_integer:
                    self._declare(symbol)
            self._sizes[expr] = self._bound(expr), self.formula(expr)
        return self._sizes[expr]

    def shape(self, shape: torch.Size) -> tuple[tuple[int, ...], tuple[Formula | None, ...] | None]:
        """A tensor's bounds, and its formulas if it varies.

        If the product of the bounds is more than a file may declare, they are lowered. That refuses
        no input, since inputs are checked against the symbols' own ranges.
        """
        dims = [self.size(size) for size in shape]
        bounds, sizes = [dim[0] for dim in dims], tuple(dim[1] for dim in dims)
        varying = [dim for dim, size in enumerate(sizes) if not isinstance(size, int)]
        while varying and math.prod(filter(None, bounds)) > MAX_ELEMENTS:
            largest = max(varying, key=bounds.__getitem__)
            if bounds[largest] < 4:
                break
            bounds[largest] //= 2
        return tuple(bounds), sizes if varying else None

    def formula(self, expr: sympy.Basic, depth: int = 0) -> Formula | None:
        """The formula; None if it needs more than integer arithmetic, or nests too deep."""
        if depth > MAX_NESTING:
            return None
        if expr.is_Integer:
            return int(expr)
        if expr.is_Symbol:
            return self._names.get(expr)
        if isinstance(expr, sympy.GreaterThan | sympy.StrictGreaterThan):
            expr = expr.reversed
        operator = OPERATORS.get(type(expr).__name__)
        operands: list[Any] = [self.formula(operand, depth + 1) for operand in expr.args]
        if operator is None or None in operands or (expr.is_Pow and not expr.exp.is_positive):
            return None
        if operator in ("add", "mul", "min", "max", "and", "or"):
            operands.sort(key=repr)
        return operator, *operands  # flat, since a file's formulas nest only so deep

    def assumptions(self) -> Iterator[sympy.Basic]:
        """The guards that the symbols' bounds do not imply: tracing's, and the refused sizes."""
        if self._env is None:
            return
        seen = set()
        for guard in self._env.guards:
            expr = guard.expr.xreplace(self._replacements(guard.expr))
            symbols = expr.free_symbols
            if expr in seen or not symbols or not symbols <= self._names.keys():
                continue
            origin = (getattr(guard.sloc.framework_loc, part, "") for part in ("filename", "name"))
            if not is_about_layout(expr, *origin) and self._may_fail(expr):
                seen.add(expr)
                yield expr
        for region, exceptions in self._refused.items():
            outside = [sympy.Ne(*edge, evaluate=False) for edge in region]
            excepted = [
                sympy.And(
                    *(sympy.Eq(*edge, evaluate=False) for edge in inner if edge not in region)
                )
                for inner in exceptions
            ]
            expr = sympy.Or(*outside, *excepted)
            if self._may_fail(expr):
                yield expr

    def _replacements(self, expr: sympy.Basic) -> dict[sympy.Symbol, sympy.Expr]:
        return {symbol: self._env._find(symbol) for symbol in expr.free_symbols}

    def _declare(self, symbol: sympy.Symbol) -> None:
        bounds = self._env.var_to_range[symbol]
        low, high = _finite(bounds.lower), _finite(bounds.upper)
        if self._env.is_unbacked_symint(symbol):
            low = INT64_MIN if low is None else low
            example = max(low, 1) if high is None else high
        else:
            # Tracing treats every size as 2 or more, yet its graphs mostly hold for smaller ones.
            declared = self._declared.get(symbol, bounds)
            if low is None or low <= 2:
                low = 0 if declared.lower <= 0 else 1
            while self._refused.get(((symbol, low),)) == []:
                low += 1
            example = int(example_sizes(self._env).get(symbol, max(low, 2)))
        name = self._names[symbol] = f"s{len(self._names)}"
        self.table[name] = Symbol(low, high, example)

    def _bound(self, expr: sympy.Expr) -> int:
        ranges = {}
        for symbol in expr.free_symbols & self._names.keys():
            known = self.table[self._names[symbol]]
            if known.high is None:
                ranges[symbol] = ValueRanges(known.example, known.example)
            else:
                ranges[symbol] = ValueRanges(min(max(known.low, 1), known.high), known.high)
        return int(max(min(bound_sympy(expr, ranges).upper, LARGEST_SIZE), 0))

    def _may_fail(self, expr: sympy.Basic) -> bool:
        ranges = {}
        for symbol in expr.free_symbols:
            known = self.table[self._names[symbol]]
            ranges[symbol] = ValueRanges(known.low, 2**48 if known.high is None else known.high)
        return bound_sympy(expr, ranges).lower is not sympy.true


def _finite(bound: Any) -> int | None:
    """Torch marks a missing bound with an infinity or with a number near the end of int64."""
    return int(bound) if abs(bound) < INT64_MAX // 2 else None
