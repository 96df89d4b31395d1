"""Finds the tensors that float16 may lack the range for, however tame their sources are."""

from collections.abc import Iterable

from delegate.compiler.ir.expressions import Apply, Load, Storage, Term, Uniform
from delegate.compiler.ir.steps import Job
from delegate.ops.kernels.reduce import Reduce
from delegate.schema.dtypes import DType

_GROWING = {"exp", "exp2", "expm1", "sinh", "cosh", "square", "pow", "reciprocal"}
_TAMING = {"tanh", "sigmoid", "erf", "sin", "cos", "log", "log1p", "sqrt", "rsqrt"}
_SHIFTING = {"add", "clamp", "maximum"}  # the ways in which a model keeps a value from zero
_LARGE, _LARGEST = 2.0**12, 3.5e38  # an infinity fits
_SMALLEST_NORMAL = 2.0**-14


def beyond_half(jobs: Iterable[Job]) -> set[Storage]:
    """What is made with an exponential, a power, a mask's huge number or an epsilon.

    That lasts through pointwise work and reductions, and ends at any other kernel.
    """
    wide: set[Storage] = set()
    for job in jobs:
        passes_on = job.node is None or isinstance(job.node.primitive, Reduce)
        if _leaves_range(job.terms if passes_on else filter(None, [job.epilogue]), wide):
            wide.add(job.written)
    return wide


def _leaves_range(roots: Iterable[Term], wide: set[Storage]) -> bool:
    pending, seen = list(roots), set[Term]()
    while pending:
        term = pending.pop()
        if term in seen or term.dtype is not DType.FLOAT32:
            continue
        seen.add(term)
        if (isinstance(term, Load) and term.storage in wide) or _is_within(term, _LARGE, _LARGEST):
            return True
        if isinstance(term, Apply) and (name := term.primitive.name) not in _TAMING:
            has_epsilon = any(_is_within(child, 0, _SMALLEST_NORMAL) for child in term.children)
            if name in _GROWING or (name in _SHIFTING and has_epsilon):
                return True
            pending += term.children
    return False


def _is_within(term: Term, low: float, high: float) -> bool:
    value = term.value if isinstance(term, Uniform) else None
    return isinstance(value, int | float) and low < abs(value) < high
