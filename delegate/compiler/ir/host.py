"""The host calls that the runtime completes: ops that fall back to torch, branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from delegate.compiler.ir.trace import Trace
from delegate.ops.ir.sizes import Expr, Number, Real, Size, lowest
from delegate.ops.ir.tensor import Tensor
from delegate.schema.errors import InputError

Runner: TypeAlias = Callable[[Sequence[Any]], list[Any]]

MOST_LOOP_ITERATIONS = 1_000_000  # of a loop and all those inside it
_STANDSTILL_CHECK = 64
_iterations: ContextVar[list[int] | None] = ContextVar("iterations", default=None)


@dataclass(frozen=True)
class HostOp:
    """A host call's nested arguments, and where each of the flat run-time values goes in them."""

    name: str
    args: tuple[Any, ...]
    places: dict[int, int]  # id of a tensor or number: its position among the flat values

    @staticmethod
    def of(name: str, args: tuple[Any, ...]) -> tuple[HostOp, list[Tensor], list[Number]]:
        leaves = list({id(leaf): leaf for leaf in _leaves(args)}.values())
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        numbers: list[Number] = [leaf for leaf in leaves if isinstance(leaf, Expr | Real)]
        places = {id(leaf): place for place, leaf in enumerate([*tensors, *numbers])}
        return HostOp(name, args, places), tensors, numbers

    def arguments(self, values: Sequence[Any]) -> tuple[Any, ...]:
        def filled(arg: Any) -> Any:
            if isinstance(arg, tuple):
                return tuple(map(filled, arg))
            return values[self.places[id(arg)]] if id(arg) in self.places else arg

        return tuple(map(filled, self.args))


@dataclass(frozen=True)
class Branch:
    """A host-driven branch: each side is a program of its own."""

    call: HostOp  # the predicate, then the operands
    blocks: tuple[Trace, ...]  # true, false

    def run(self, runners: Sequence[Runner], *values: Any) -> list[Any]:
        predicate, *operands = self.call.arguments(values)
        return runners[0 if np.all(predicate) else 1](operands)


@dataclass(frozen=True)
class Counter:
    """An operand of a loop that moves by at most `step`, until it reaches a bound."""

    position: int
    step: float
    bound: float
    bound_position: int | None = None  # of an operand that gives the bound instead

    def fewest_iterations(self, operands: Sequence[Any]) -> float:
        bound = self.bound if self.bound_position is None else operands[self.bound_position]
        start, end = (np.asarray(value).item() for value in (operands[self.position], bound))
        return (end - start) / self.step


@dataclass(frozen=True)
class Loop:
    """A host-driven loop: its condition and its body are programs of their own."""

    call: HostOp  # the carried values, then the others
    blocks: tuple[Trace, ...]  # condition, body
    carried: int
    counter: Counter | None = None

    def run(self, runners: Sequence[Runner], *values: Any) -> list[Any]:
        operands = list(self.call.arguments(values))
        spent = _iterations.get() or [0]
        if self.counter is not None:  # refuse at once: reaching the limit could take an hour
            fewest = self.counter.fewest_iterations(operands) * (1 + self._inner_iterations())
            if spent[0] + fewest > MOST_LOOP_ITERATIONS:
                raise InputError(
                    f"while_loop would not end within {MOST_LOOP_ITERATIONS:,} iterations"
                )
        outer = _iterations.set(spent)
        try:
            while np.all(runners[0](operands)[0]):
                count_iterations(1)
                carried = runners[1](operands)
                if spent[0] % _STANDSTILL_CHECK == 0 and self._stands_still(operands, carried):
                    raise InputError("while_loop would never end: its body changes nothing")
                operands[: self.carried] = carried
        finally:
            _iterations.reset(outer)
        return operands[: self.carried]

    def _inner_iterations(self) -> int:
        """A lower bound on the iterations of the counted loops in one run of the body."""
        calls = [call.function for call in self.blocks[1].tracing.host_calls]
        counts = (lowest(loop.count) for loop in calls if isinstance(loop, Repeat))
        return sum(count for count in counts if count > 1)

    def _stands_still(self, before: Sequence[Any], after: Sequence[Any]) -> bool:
        may_vary = any(b.tracing.random_ops or b.tracing.host_calls for b in self.blocks)
        pairs = zip(map(np.asarray, before), map(np.asarray, after))
        return not may_vary and all(a.tobytes() == b.tobytes() for a, b in pairs)


@dataclass(frozen=True, eq=False)
class Repeat:
    """A counted loop, or one side of a branch, on the GPU: its body is recorded `count` times."""

    count: Size
    carried: tuple[Tensor, ...]  # with `others`, the body's placeholders for those tensors
    others: tuple[Tensor, ...]
    updates: tuple[Tensor, ...]


def count_iterations(count: int) -> None:
    spent = _iterations.get() or [0]
    spent[0] += count
    if spent[0] > MOST_LOOP_ITERATIONS:
        raise InputError(f"while_loop did not end within {MOST_LOOP_ITERATIONS:,} iterations")


def _leaves(arg: Any) -> list[Any]:
    return [leaf for item in arg for leaf in _leaves(item)] if isinstance(arg, tuple) else [arg]
