"""Chooses the tensors that are stored as float16, under `precision="fp16"`."""

from collections.abc import Iterable, Sequence

from delegate.compiler.ir.expressions import (
    Apply,
    FusedExpr,
    Load,
    Produced,
    Storage,
    Uniform,
    storages,
    walk,
)
from delegate.compiler.ir.schedule import Job, Schedule
from delegate.ops.ir.caps import Caps
from delegate.ops.kernels.reduce import Reduce
from delegate.schema.dtypes import DType

_GROWING = {"exp", "exp2", "expm1", "sinh", "cosh", "square", "pow", "reciprocal"}
_TAMING = {"tanh", "sigmoid", "erf", "sin", "cos", "log", "log1p", "sqrt", "rsqrt"}
_SHIFTING = {"add", "clamp", "maximum"}  # the ways in which a model keeps a value from zero
_LARGE, _LARGEST = 2.0**12, 3.5e38  # finite values only, as float16 holds infinity
_SMALLEST_NORMAL = 2.0**-14
# Ops with a pole or a bounded domain, by the position of the operand that has it. Rounding that
# operand, to zero above all, can make a NaN or an infinity with no overflow.
_PARTIAL_OPS = {
    **dict.fromkeys(("div", "floor_divide", "trunc_divide", "remainder", "fmod"), 1),
    **dict.fromkeys(("reciprocal", "sqrt", "rsqrt", "pow", "log", "log2", "log10", "log1p"), 0),
    **dict.fromkeys(("asin", "acos", "acosh", "atanh", "erfinv", "lgamma", "digamma"), 0),
    "factorize": 0,  # a singular matrix is a pole of the inverse
}


def store_as_half(schedule: Schedule, caps: Caps) -> None:
    """Keeps as float16 the float32 activations that stem from float16 weights.

    Masks, statistics, rotary angles and the like stay float32: they are small, and float16 has
    neither the range nor the digits for them.
    """
    halved: set[Storage] = set()
    from_half: set[Storage] = set()
    for job in schedule.jobs():
        storage, reads = job.written, job.reads
        stems = any(s.dtype is DType.FLOAT16 or s in from_half for s in reads)
        from_half.update([storage] * stems)
        inherits = job.node is None and storage.role == "temporary" and halved.intersection(reads)
        if (job.half_storage and stems) or inherits:
            halved.add(storage)
        elif job.node is not None:  # such a kernel may add to the storage in place
            halved.discard(storage)
    for storage in halved - _beyond_half(schedule.jobs()) - _before_poles([*schedule.jobs()]):
        if storage.dtype is DType.FLOAT32 and storage.role != "state" and not storage.exact:
            storage.dtype = DType.FLOAT16


def _beyond_half(jobs: Iterable[Job]) -> set[Storage]:
    """The storages that may leave float16's range: those computed with an exponential, a power,
    a mask's huge number or an epsilon.

    The risk passes on through pointwise work and reductions, and ends at any other kernel.
    """
    wide: set[Storage] = set()
    for job in jobs:
        if _leaves_range(_passed_on(job), wide):
            wide.add(job.written)
    return wide


def _before_poles(jobs: Sequence[Job]) -> set[Storage]:
    """What reaches one of `_PARTIAL_OPS` through pointwise work and reductions alone."""
    exact: set[Storage] = set()
    for job in reversed(jobs):
        poles = [operand for expr in walk(*job.exprs) if (operand := pole_operand(expr))]
        if job.written in exact or any(isinstance(expr, Produced) for expr in walk(*poles)):
            exact.update(storages(*_passed_on(job)))
        exact.update(storages(*poles))
    return exact


def pole_operand(expr: FusedExpr) -> FusedExpr | None:
    """The operand that has the pole, if `expr` is one of `_PARTIAL_OPS` and it may be rounded."""
    if not (isinstance(expr, Apply) and expr.dtype.is_float):
        return None
    name, last = expr.primitive.name, expr.children[-1]
    is_cube = name == "pow" and isinstance(last, Uniform) and last.value == 3  # as in GELU
    if is_cube or name not in _PARTIAL_OPS:
        return None
    operand = expr.children[_PARTIAL_OPS[name]]
    varies = any(isinstance(x, Load | Produced) and x.dtype.is_float for x in walk(operand))
    return operand if varies else None


def _passed_on(job: Job) -> list[FusedExpr]:
    """The expressions whose range its result keeps. A product or a norm starts afresh."""
    if job.node is None or isinstance(job.node.primitive, Reduce):
        return job.exprs
    return [job.epilogue] if job.epilogue else []


def _leaves_range(roots: Iterable[FusedExpr], wide: set[Storage]) -> bool:
    pending, seen = list(roots), set[FusedExpr]()
    while pending:
        expr = pending.pop()
        if expr in seen or expr.dtype is not DType.FLOAT32:
            continue
        seen.add(expr)
        if (isinstance(expr, Load) and expr.storage in wide) or _is_within(expr, _LARGE, _LARGEST):
            return True
        if isinstance(expr, Apply) and (name := expr.primitive.name) not in _TAMING:
            has_epsilon = any(_is_within(child, 0, _SMALLEST_NORMAL) for child in expr.children)
            if name in _GROWING or (name in _SHIFTING and has_epsilon):
                return True
            pending += expr.children
    return False


def _is_within(expr: FusedExpr, low: float, high: float) -> bool:
    value = expr.value if isinstance(expr, Uniform) else None
    return isinstance(value, int | float) and low < abs(value) < high
