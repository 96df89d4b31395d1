"""What ops record, besides tensors, while a graph is traced: checks, symbols and host calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from delegate.ops.ir.provenance import Provenance, active
from delegate.ops.ir.sizes import Condition, Expr, Number, Real, Size, equal, symbol
from delegate.ops.ir.tensor import Tensor
from delegate.schema.errors import FormatError, InputError, UnsupportedError


@dataclass(frozen=True, slots=True)
class Check:
    """A condition that every call must meet. `message` has a {} for each of `values`."""

    condition: Expr
    source: str
    message: str
    values: tuple[Any, ...]


@dataclass(eq=False)
class HostCall:
    """Python code that runs between two GPU segments, on values read back."""

    # Takes the tensors as arrays, then the numbers; or is one of `delegate.compiler.ir.host`.
    function: Any
    tensors: tuple[Tensor, ...]
    numbers: tuple[Number, ...]
    source: str
    results: tuple[Tensor | Number, ...] = ()
    symbols_after: int = 0  # how many symbols are bound once it has run


@dataclass(frozen=True)
class Advance:
    """A host call that follows the position of recurrent states, since they cannot go back."""

    initial: int  # in the file

    def run(self, memory: Any, start: int, length: int) -> list[Any]:
        position = self.initial if memory.position is None else memory.position
        if start not in (0, position):
            raise InputError(
                f"input_pos: the model's recurrent layers cannot go to position {start}; continue "
                f"at {position}, where the last call ended, or start again at 0"
            )
        memory.position = start + length
        return []


class Mark(NamedTuple):
    """How many checks and host calls a trace had recorded, for `Tracing.undo`."""

    checks: int
    calls: int


@dataclass
class Tracing(Provenance):
    half_precision: bool = False
    checks: dict[Expr, Check] = field(default_factory=dict)
    host_calls: list[HostCall] = field(default_factory=list)
    # For each symbol, the value to plan memory for.
    planning_values: list[int | float] = field(default_factory=list)
    seed: Size | None = None  # drawn anew for each call; bound with the inputs
    random_ops: int = 0
    # A kernel sets `Launch.repeats`; those cannot nest in an inlined loop.
    repeats_launches: bool = False

    def mark(self) -> Mark:
        return Mark(len(self.checks), len(self.host_calls))

    def undo(self, mark: Mark) -> list[Check]:
        """Drops the host calls and checks recorded since `mark`, and returns the dropped checks."""
        del self.host_calls[mark.calls :]
        return [self.checks.popitem()[1] for _ in range(len(self.checks) - mark.checks)][::-1]

    def new_symbol(self, low: int, high: int, planning_value: int) -> Size:
        self.planning_values.append(planning_value)
        return symbol(len(self.planning_values) - 1, low, high)

    def new_real(self) -> Real:
        self.planning_values.append(1.0)
        return Real("symbol", (len(self.planning_values) - 1,))


current = cast(Callable[[], Tracing], active.get)


@contextmanager
def recording(tracing: Tracing) -> Iterator[None]:
    token = active.set(tracing)
    try:
        yield
    finally:
        active.reset(token)


@contextmanager
def in_float32() -> Iterator[None]:
    """Makes the tensors of this block wide: those within an op, whose range export cannot see."""
    tracing = current()
    was_wide, tracing.wide = tracing.wide, True
    try:
        yield
    finally:
        tracing.wide = was_wide


def need(condition: Condition, message: str, *values: Any) -> None:
    """Asserts a precondition that PyTorch has too; `message` has a {} for each value.

    One that is provably false is a `FormatError`. One that depends on sizes is checked per call.
    """
    if isinstance(condition, Expr):
        tracing = current()
        if condition not in tracing.checks:
            tracing.checks[condition] = Check(condition, tracing.source, message, values)
    elif not condition:
        raise FormatError(message.format(*values))


def need_equal(a: Size, b: Size, what: str) -> Size:
    """Asserts that two sizes are equal, and returns one of them: a fixed one if possible."""
    need(equal(a, b), what + " must agree, but they are {} and {}", a, b)
    return b if isinstance(b, int) else a


def supported(condition: bool, reason: str) -> None:
    """Raises `UnsupportedError` for arguments that PyTorch accepts but this op cannot run."""
    if not condition:
        raise UnsupportedError(reason)


class Varies(UnsupportedError):
    """A size varies between calls where an op needs a fixed one."""

    size: Size


def fixed(size: Size, what: str) -> int:
    """Returns `size` as an int, or raises `Varies` if it varies between calls."""
    if isinstance(size, Expr):
        error = Varies(f"{what} must not vary between calls")
        error.size = size
        raise error
    return size


def random_stream() -> tuple[Size, int]:
    """A seed below 2^31 that differs for each call, and a number that differs for each op."""
    tracing = current()
    assert tracing.seed is not None
    tracing.random_ops += 1
    return tracing.seed, tracing.random_ops
