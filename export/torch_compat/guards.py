"""Separates the guards that only decide torch's strides from those that results depend on."""

import sys
from collections.abc import Callable
from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv, uninteresting_files

from delegate.export.names import TORCH_FOLDER
from delegate.export.torch_compat import assignments, forms, patches

_MODES = (assignments.__file__, forms.__file__)  # every call of torch passes through these


def is_about_layout(expr: sympy.Basic, file: str, function: str) -> bool:
    """Whether torch made a guard to pick strides or a broadcast, which no value depends on."""
    is_torch = file.startswith(TORCH_FOLDER) or file in _MODES
    if not is_torch or not expr.is_Relational or expr.rel_op == "==":
        return False
    # Torch attributes a guard to the caller of `forward` when the user's code has no source file.
    if function in ("_call_impl", "inner", "forward") and "_prims_common" not in file:
        return False
    if "_prims_common" in file or "reshape_view" in function:
        return True
    if expr.lhs.is_Integer:
        expr = expr.reversed
    if expr.rel_op == "!=" and expr.rhs.is_integer and not expr.rhs.is_nonpositive:
        # `size != 1` may appear as `stride * size != stride`.
        ratio = sympy.factor_terms(expr.lhs) / sympy.factor_terms(expr.rhs)
        return 1 in sympy.fraction(ratio)
    return (expr.rel_op, expr.rhs) in ((">", 1), (">=", 2))


def _skipping_layout_guards(defer: Callable[..., bool]) -> Callable[..., bool]:
    def choose(env: ShapeEnv, expr: Any, msg: str, *rest: Any, **named: Any) -> bool:
        frame, wrappers = sys._getframe(1), {patches.__file__, *uninteresting_files()}
        while frame.f_back and frame.f_code.co_filename in wrappers:
            frame = frame.f_back
        origin = frame.f_code.co_filename, frame.f_code.co_name
        if msg.startswith("evaluate_expr") and is_about_layout(expr, *origin):
            return True
        return bool(defer(env, expr, msg, *rest, **named))

    return choose


# Keeps layout guards out of a graph that is traced with its guards as run-time assertions.
NO_LAYOUT_ASSERTIONS = patches.Patch(
    "torch.fx.experimental.symbolic_shapes:ShapeEnv",
    "guard_or_defer_runtime_assert",
    _skipping_layout_guards,
)
