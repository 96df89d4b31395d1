"""Keeps the formulas of sizes short while tracing.

A layer with "same" padding names its input's size three times in its output's, so torch's formulas
triple at each layer. Yet the size is only `ceil(n / stride)`. Such quasi-affine expressions repeat
with a period, so evaluating one period proves them equal to a single floor division.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import sympy
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy.functions import FloorDiv

from delegate.export.torch_compat.patches import Patch

_LONGEST_PERIOD = 2**14
_LARGEST_CONSTANT = 2**20  # keeps the arithmetic within int64


class _QuasiAffine(NamedTuple):
    """A function of an integer n for which f(n + period) = f(n) + rise."""

    values: np.ndarray[Any, Any]  # f(0) to f(period - 1)
    rise: int

    @property
    def slope(self) -> Fraction:
        return Fraction(self.rise, len(self.values))

    def repeated(self, period: int) -> "_QuasiAffine":
        if period > _LONGEST_PERIOD or abs(self.rise) > _LARGEST_CONSTANT:
            raise NotImplementedError
        count = period // len(self.values)
        values = self.values + self.rise * np.arange(count)[:, None]
        return _QuasiAffine(values.ravel(), self.rise * count)

    def floor_divided(self, divisor: int) -> "_QuasiAffine":
        values, rise = self.repeated(len(self.values) * divisor // math.gcd(self.rise, divisor))
        return _QuasiAffine(values // divisor, rise // divisor)

    def scaled(self, factor: int) -> "_QuasiAffine":
        if int(np.abs(self.values).max()) * abs(factor) > _LARGEST_CONSTANT**2:
            raise NotImplementedError
        return _QuasiAffine(self.values * factor, self.rise * factor)


def simplified(expr: sympy.Expr) -> sympy.Expr:
    """`(a * n + b) // c`, if `expr` repeats its only symbol n, and always equals that."""
    if len(expr.free_symbols) != 1:
        return expr
    (symbol,) = expr.free_symbols
    if not symbol.is_integer or expr.count(symbol) == 1:
        return expr
    try:
        function = _evaluate(expr)
    except NotImplementedError:
        return expr
    factor, divisor = function.slope.as_integer_ratio()
    offsets = function.values * divisor - factor * np.arange(len(function.values))
    if np.ptp(offsets) >= divisor:
        return expr
    return FloorDiv(factor * symbol + int(offsets.max()), divisor)


def _evaluate(expr: sympy.Expr) -> _QuasiAffine:
    """Raises `NotImplementedError` for an expression that is not quasi-affine."""
    if expr.is_Symbol:
        return _QuasiAffine(np.zeros(1, np.int64), 1)
    if expr.is_Integer:
        return _QuasiAffine(np.array([_constant(expr)]), 0)
    match type(expr).__name__, expr.args:
        case "Add", terms:
            return _combined(np.add, [*map(_evaluate, terms)])
        case "Mul", (factor, operand):
            return _evaluate(operand).scaled(_constant(factor))
        case ("Max" | "Min") as name, operands:
            return _combined(
                np.maximum if name == "Max" else np.minimum, [*map(_evaluate, operands)]
            )
        case "FloorDiv" | "CleanDiv", (operand, divisor) if _constant(divisor) > 0:
            return _evaluate(operand).floor_divided(int(divisor))
        case "Mod" | "PythonMod", (operand, divisor) if _constant(divisor) > 0:
            return _evaluate_remainder(_evaluate(operand), int(divisor))
        case "FloorToInt", (quotient,):
            dividend, divisor = _evaluate_quotient(quotient)
            return dividend.floor_divided(divisor)
        case "CeilToInt", (quotient,):
            dividend, divisor = _evaluate_quotient(quotient)
            return dividend.scaled(-1).floor_divided(divisor).scaled(-1)
    raise NotImplementedError


def _evaluate_remainder(dividend: _QuasiAffine, divisor: int) -> _QuasiAffine:
    return _combined(np.add, [dividend, dividend.floor_divided(divisor).scaled(-divisor)])


def _evaluate_quotient(expr: sympy.Expr) -> tuple[_QuasiAffine, int]:
    if type(expr).__name__ not in ("IntTrueDiv", "FloatTrueDiv") or _constant(expr.args[1]) <= 0:
        raise NotImplementedError
    dividend, divisor = expr.args
    is_cast = type(dividend).__name__ == "ToFloat"
    return _evaluate(dividend.args[0] if is_cast else dividend), int(divisor)


def _combined(operation: np.ufunc, parts: list[_QuasiAffine]) -> _QuasiAffine:
    period = math.lcm(*(len(part.values) for part in parts))
    values, rises = zip(*(part.repeated(period) for part in parts))
    if operation is not np.add and len(set(rises)) > 1:  # one operand overtakes the others
        raise NotImplementedError
    return _QuasiAffine(operation.reduce(values), int(operation.reduce(rises)))


def _constant(expr: sympy.Expr) -> int:
    if not expr.is_Number or abs(expr) > _LARGEST_CONSTANT or float(expr) % 1:
        raise NotImplementedError
    return int(expr)


def _simplifying(divide: Callable[[SymNode, SymNode], SymNode]) -> Callable[..., SymNode]:
    def floor_divide(dividend: SymNode, divisor: SymNode) -> SymNode:
        result = divide(dividend, divisor)
        expr = simplified(result.expr)
        if expr == result.expr:
            return result
        return SymNode(expr, result.shape_env, int, result.hint, fx_node=result.fx_node)

    return floor_divide


# Convolutions and pooling end their output sizes with a floor division.
SHORT_DIVISIONS = Patch("torch.fx.experimental.sym_node:SymNode", "int_floordiv", _simplifying)
