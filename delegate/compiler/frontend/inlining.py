"""Keeps loops and branches on the GPU, as bodies that a call records as often as they run.

Each function traces its blocks on the method's own sizes. It returns the results, or None, with
nothing recorded, if the loop or branch has to be host-driven.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from delegate.compiler.frontend.counters import iterations_of
from delegate.compiler.ir.host import MOST_LOOP_ITERATIONS, Repeat
from delegate.ops.ir.build import fill, host_call, read_integer
from delegate.ops.ir.primitives import Stored
from delegate.ops.ir.sizes import Expr, Size, any_of, equal, lowest, select
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import Check, current, need
from delegate.schema.dtypes import DType
from delegate.schema.errors import FormatError, UnsupportedError

BlockTracer: TypeAlias = Callable[[Sequence[Any]], list[Any]]


class _Body(NamedTuple):
    results: list[Tensor]
    checks: list[Check]


def inline_loop(
    test: BlockTracer, body: BlockTracer, operands: Sequence[Any], carried: int
) -> Sequence[Any] | None:
    first = operands[:carried]
    inside, given = _placeholders(operands, carried)
    asked, done = _traced(test, inside), _traced(body, inside)
    if not asked or not done or asked.checks or not _are_alike(first, done.results):
        return None
    count = iterations_of(asked.results[0], dict(zip(inside, done.results)), given)
    if count is None or lowest(count) > MOST_LOOP_ITERATIONS:
        return None
    message = f"it would run {{}} times, past the limit of {MOST_LOOP_ITERATIONS:,} iterations"
    need(count <= MOST_LOOP_ITERATIONS, message, count)
    return _repeated(count, done, given)


def inline_branch(
    predicate: Any, blocks: Sequence[BlockTracer], operands: Sequence[Any]
) -> Sequence[Any] | None:
    """Each side is a body that runs once or never. Only the predicate goes to the host."""
    is_flag = isinstance(predicate, Tensor) and predicate.dtype is DType.BOOL
    is_flag = is_flag and predicate.numel == 1
    if not is_flag and not isinstance(predicate, int | Expr):
        return None
    (one, given_one), (other, given_other) = (_placeholders(operands, 0) for _ in blocks)
    true, false = _traced(blocks[0], one), _traced(blocks[1], other)
    if not true or not false or not _are_alike(true.results, false.results):
        return None
    taken = read_integer(predicate, 0, 1, 1) if is_flag else select(equal(predicate, 0), 0, 1)
    results: Sequence[Any] = [fill(0, x.dtype, x.shape) for x in true.results]
    for count, side, given in ((taken, true, given_one), (1 - taken, false, given_other)):
        _, carried = _placeholders(results, len(results))
        results = _repeated(count, side, carried | given)
    return results


def _placeholders(operands: Sequence[Any], carried: int) -> tuple[list[Any], dict[Tensor, Tensor]]:
    """The operands with placeholders for their tensors, and each placeholder's original."""
    inside = [
        Tensor(Stored("host", current().source, object()), (), x.shape, x.dtype)
        if isinstance(x, Tensor) and (position < carried or not x.is_constant)
        else x
        for position, x in enumerate(operands)
    ]
    return inside, {new: old for new, old in zip(inside, operands) if new is not old}


def _traced(block: BlockTracer, operands: Sequence[Any]) -> _Body | None:
    tracing = current()
    mark, source, results = tracing.mark(), tracing.source, None
    with suppress(FormatError, UnsupportedError):  # the host-driven block raises it instead
        results = block(operands)
    stays_on_gpu = tracing.mark().calls == mark.calls
    checks, tracing.source = tracing.undo(mark), source
    if results is None or not stays_on_gpu or not all(isinstance(x, Tensor) for x in results):
        return None
    return _Body(results, checks)


def _are_alike(some: Sequence[Any], others: Sequence[Tensor]) -> bool:
    kinds = [isinstance(x, Tensor) and (x.shape, x.dtype) for x in some]
    return kinds == [(x.shape, x.dtype) for x in others]


def _repeated(count: Size, body: _Body, given: dict[Tensor, Tensor]) -> Sequence[Any]:
    """Records a `Repeat` and returns its results. `given` starts with the carried tensors."""
    for check in body.checks:  # the body's checks apply only if it runs
        if isinstance(holds := any_of(count <= 0, check.condition), Expr):
            current().checks.setdefault(holds, replace(check, condition=holds))
    placeholders, carried = tuple(given), len(body.results)
    loop = Repeat(count, placeholders[:carried], placeholders[carried:], tuple(body.results))
    return host_call(loop, [*given.values()], [], [(x.shape, x.dtype) for x in body.results])
