"""Learns which input dims are fixed or equal, for files that store only upper bounds.

ExecuTorch marks a whole tensor as dynamic. Each of its dims starts as a symbol; whatever the ops
demand of them is then built into the next trace, so that such files fuse and vectorise as ours do.
"""

from typing import NamedTuple

from delegate.ops.ir.evaluation import in_dependency_order
from delegate.ops.ir.sizes import Expr, Size, as_linear, exact_quotient
from delegate.ops.ir.tracing import Tracing


class Dim(NamedTuple):
    value: int
    dim: int


class Unifier:
    def __init__(self) -> None:
        self._known: dict[Dim, int | Dim] = {}
        self._sizes: dict[Dim, Size] = {}
        self._dims: dict[Expr, Dim] = {}

    def start(self) -> None:
        self._sizes, self._dims = {}, {}

    def size(self, dim: Dim, bound: int, tracing: Tracing) -> Size:
        known = self._known.get(dim)
        if known is None:
            size = tracing.new_symbol(min(1, bound), bound, bound)
        else:
            size = self._sizes[known] if isinstance(known, Dim) else known
        self._sizes[dim] = size
        if isinstance(size, Expr):
            self._dims.setdefault(size, dim)
        return size

    def learn(self, tracing: Tracing) -> bool:
        """Whether the checks of a trace fix a dim, or tie two together."""
        before = len(self._known)
        for condition in tracing.checks if self._dims else ():
            if condition.op == "eq" and all(isinstance(x, int | Expr) for x in condition.operands):
                self._learn_zero(condition.operands[0] - condition.operands[1])
        return len(self._known) > before

    def pin(self, size: Size) -> bool:
        """Fixes the input dims that `size` depends on at their upper bounds. False if none is
        new."""
        before = len(self._known)
        for part in in_dependency_order([size]):
            if isinstance(part, Expr) and part in self._dims:
                self._known.setdefault(self._dims[part], part.high)
        return len(self._known) > before

    def _learn_zero(self, difference: Size) -> None:
        for symbol in self._dims:  # sizes are positive, so common factors say nothing
            quotient = exact_quotient(difference, symbol)
            difference = quotient if isinstance(quotient, Expr) else difference
        if linear := as_linear(difference):
            scale, symbol, shift = linear
            if symbol in self._dims and symbol.high * scale + shift == 0:
                self._known.setdefault(self._dims[symbol], symbol.high)
            return
        symbols = [s for s in in_dependency_order([difference]) if s in self._dims]
        if len(symbols) == 2:
            first, second = sorted(symbols, key=lambda symbol: symbol.last_symbol)
            assert isinstance(first, Expr) and isinstance(second, Expr)
            if first.high == second.high and isinstance(
                exact_quotient(difference, first - second), int
            ):
                self._known.setdefault(self._dims[second], self._dims[first])
