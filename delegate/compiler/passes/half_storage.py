"""Chooses the tensors that are stored as float16, under `precision="fp16"`."""

from collections.abc import Iterable

from delegate.compiler.ir.expressions import Apply, FusedExpr, Load, Storage, Uniform
from delegate.compiler.ir.schedule import Job, Schedule
from delegate.ops.ir.caps import Caps
from delegate.ops.kernels.reduce import Reduce
from delegate.schema.dtypes import DType

_GROWING = {"exp", "exp2", "expm1", "sinh", "cosh", "square", "pow", "reciprocal"}
_TAMING = {"tanh", "sigmoid", "erf", "sin", "cos", "log", "log1p", "sqrt", "rsqrt"}
_SHIFTING = {"add", "clamp", "maximum"}  # the ways in which a model keeps a value from zero
_LARGE, _LARGEST = 2.0**12, 3.5e38  # finite values only, as float16 holds infinity
_SMALLEST_NORMAL = 2.0**-14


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
    for storage in halved - _beyond_half(schedule.jobs()):
        if storage.dtype is DType.FLOAT32 and storage.role != "state" and not storage.exact:
            storage.dtype = DType.FLOAT16


def _beyond_half(jobs: Iterable[Job]) -> set[Storage]:
    """The storages that may leave float16's range: those computed with an exponential, a power,
    a mask's huge number or an epsilon.

    The risk passes on through pointwise work and reductions, and ends at any other kernel.
    """
    wide: set[Storage] = set()
    for job in jobs:
        passes_on = job.node is None or isinstance(job.node.primitive, Reduce)
        if _leaves_range(job.exprs if passes_on else filter(None, [job.epilogue]), wide):
            wide.add(job.written)
    return wide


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
