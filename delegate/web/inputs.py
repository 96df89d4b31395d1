"""What the player does with a call's inputs, as data: solving for the symbols, and checking."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from delegate.compiler.ir.host import Branch, HostOp, Loop
from delegate.compiler.ir.plan import Plan, Segment
from delegate.ops.ir.sizes import Expr, Number, Real
from delegate.ops.ir.tensor import Tensor
from delegate.runtime.inputs import Binder
from delegate.schema.errors import DelegateError, InputError
from delegate.web.numbers import Numbers


class CallCheck(NamedTuple):
    """A condition that the player checks on each call, and the error that it throws otherwise."""

    holds: Number
    message: str  # has a {} for each of `values`
    values: Sequence[Any]
    error: type[DelegateError] = InputError


def obstacles(plan: Plan) -> Iterator[str]:
    """The host calls that a browser cannot make, each by name."""
    for fallback in plan.trace.fallbacks:
        yield f"{fallback.node.name} falls back to torch ({fallback.reason})"
    for segment in plan.segments:
        if segment.host is None or isinstance(segment.host.call.function, HostOp):
            continue
        call = segment.host.call
        if isinstance(call.function, Branch | Loop):
            yield f"{call.source} is driven by the host"
        elif _element_read(plan, segment) is None:
            yield f"{call.source} needs a size or a number that is computed on the GPU"


def bind_inputs(plan: Plan, numbers: Numbers) -> list[CallCheck]:
    """Defines every symbol, and returns the checks in the order that the runtime makes them."""
    trace = plan.trace
    for symbol, value in enumerate(trace.tracing.planning_values):
        numbers.define(symbol, value)
    numbers.define(0, Real("seed", ()))
    found: list[Number] = []
    for position, (_, value) in enumerate(trace.inputs):
        if isinstance(value, Tensor):
            found += [Real("size", (position, dim)) for dim in range(value.rank)]
        elif isinstance(value, Expr | Real):
            found.append(Real("element", (position, 0)))
    slots = [(f"input '{name}'", value) for name, value in trace.inputs]
    checks = [*_solve(Binder(slots, 1), found, numbers)]
    bound = trace.input_symbols
    for segment in plan.segments:
        checks += [
            CallCheck(check.condition, "{}: " + check.message, (check.source, *check.values))
            for check in segment.checks
        ]
        if segment.host is not None:
            call, element = segment.host.call, _element_read(plan, segment)
            assert element is not None
            binder = Binder([(f"result 0 of {call.source}", call.results[0])], bound)
            checks += _solve(binder, [element], numbers)
            bound = call.symbols_after
    return checks


def _element_read(plan: Plan, segment: Segment) -> Real | None:
    """The element of an input that the segment's host call reads, if that is all it does."""
    assert segment.host is not None
    call, inputs = segment.host.call, plan.segments[0].uploads
    if (len(call.tensors), len(call.numbers), len(call.results)) != (1, 0, 1):
        return None
    (load,) = segment.host.operands
    if isinstance(call.results[0], Tensor) or load.storage is None or load.storage not in inputs:
        return None
    return Real("element", (inputs.index(load.storage), load.layout.offset))


def _solve(binder: Binder, found: Sequence[Number], numbers: Numbers) -> Iterator[CallCheck]:
    """`found` has what the caller gave for each of the binder's places."""
    places, solvers = binder.places, binder.solvers

    def must_be(place: int, holds: Real, rule: str, *values: Any) -> CallCheck:
        message = "{} must be " + rule + ", but it is {}"
        return CallCheck(holds, message, (places[place], *values, found[place]))

    for index, (place, linear) in solvers.items():
        size = found[place]
        if linear is None:
            numbers.define(index, size)
            continue
        scale, symbol, shift = linear
        numbers.define(index, Real("floordiv", (Real("sub", (size, shift)), scale)))
        if abs(scale) > 1:
            rule = f"a multiple of {scale}" + (f" plus {shift % scale}" if shift % scale else "")
            yield must_be(place, Real("eq", (Real("mod", (size, scale)), shift % scale)), rule)
        low, high = sorted(bound * scale + shift for bound in (symbol.low, symbol.high))
        yield must_be(place, Real("le", (low, size)), "at least {}", low)
        yield must_be(place, Real("le", (size, high)), "at most {}", high)
    for place, wanted in enumerate(binder.expected):
        if not isinstance(wanted, Real):
            solver = None if isinstance(wanted, int) else solvers.get(wanted.last_symbol)
            reason = f" to agree with {places[solver[0]]}" if solver else ""
            yield must_be(place, Real("eq", (wanted, found[place])), "{}{}", wanted, reason)
