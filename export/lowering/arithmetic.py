"""Lowers a sympy expression to scalar ops, where no `Formula` or graph node expresses it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal

import sympy
import torch

from delegate.export.lowering.symbols import OPERATORS
from delegate.schema.errors import UnsupportedError
from delegate.schema.graph import Argument

Kind = Literal["int", "float", "bool"]

_NUMBER_OPS = OPERATORS | {
    "Min": "sym_min",
    "Max": "sym_max",
    "FloatPow": "pow",
    "IntTrueDiv": "truediv",
    "FloatTrueDiv": "truediv",
    "ToFloat": "sym_float",
    "TruncToInt": "trunc",
    "FloorToInt": "floor",
    "floor": "floor",
    "CeilToInt": "ceil",
    "ceiling": "ceil",
    "RoundToInt": "round",
    "StrictGreaterThan": "gt",
    "GreaterThan": "ge",
    "Not": "sym_not",
}


class Arithmetic:
    """Computes expressions from the tensors and numbers that are in scope."""

    def __init__(
        self, scope: Iterable[tuple[Any, Argument]], emit: Callable[..., Argument]
    ) -> None:
        """`scope` pairs traced values with ours; `emit(name, kind, *args)` adds a number op."""
        self._scope = scope
        self._emit = emit

    def compute(self, expr: sympy.Basic) -> Argument:
        if expr.is_Symbol:
            return self._symbol(expr)
        if expr in (sympy.true, sympy.false):
            return bool(expr)
        if expr.is_Number:
            return int(expr) if expr.is_Integer else float(expr)
        kind = _kind(expr)
        function = type(expr).__name__
        operands = [self.compute(operand) for operand in expr.args]
        if function == "OpaqueUnaryFn_sqrt":
            return self._emit("pow", kind, operands[0], 0.5)
        if function == "Abs":
            return self._emit("sym_max", kind, operands[0], self._emit("neg", kind, operands[0]))
        if function not in _NUMBER_OPS:
            raise UnsupportedError(f"cannot compute {expr} from sizes at run time")
        emit = functools.partial(self._emit, _NUMBER_OPS[function], kind)
        return emit(operands[0]) if len(operands) == 1 else functools.reduce(emit, operands)

    def _symbol(self, symbol: sympy.Symbol) -> Argument:
        for traced, value in self._scope:
            is_tensor = isinstance(traced, torch.Tensor)
            for dim, size in enumerate(traced.shape if is_tensor else [traced]):
                if not isinstance(size, torch.SymInt | torch.SymFloat):
                    continue
                offset, rest = size.node.expr.as_coeff_Add()
                scale, rest = rest.as_coeff_Mul()
                if rest != symbol:
                    continue
                found = self._emit("sym_size.int", "int", value, dim) if is_tensor else value
                if offset != 0:
                    found = self._emit("sub", "int", found, int(offset))
                return found if scale == 1 else self._emit("floordiv", "int", found, int(scale))
        raise UnsupportedError(f"no input determines the size {symbol}")


def _kind(expr: sympy.Basic) -> Kind:
    if expr.is_Relational or expr.is_Boolean:
        return "bool"
    return "int" if expr.is_integer else "float"
