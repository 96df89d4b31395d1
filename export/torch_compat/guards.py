"""Tells the assumptions that torch makes for its own strides from those that results rest on."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv, uninteresting_files

from delegate.export.names import TORCH_FOLDER
from delegate.export.torch_compat import forms


def is_about_layout(expr: sympy.Basic, file: str, function: str) -> bool:
    """Whether torch made a guard to pick strides or a broadcast, which no value depends on."""
    is_torch = file.startswith(TORCH_FOLDER) or file == forms.__file__  # which forwards every call
    if not is_torch or not expr.is_Relational or expr.rel_op == "==":
        return False
    if function in ("_call_impl", "forward"):  # blamed for the code they call, if it has no file
        return False
    if "_prims_common" in file or "reshape_view" in function:
        return True
    if expr.lhs.is_Integer:
        expr = expr.reversed
    if expr.rel_op == "!=" and expr.rhs.is_integer and not expr.rhs.is_nonpositive:
        # That a size is not 1 may be said of two strides.
        ratio = sympy.factor_terms(expr.lhs) / sympy.factor_terms(expr.rhs)
        return 1 in sympy.fraction(ratio)
    return (expr.rel_op, expr.rhs) in ((">", 1), (">=", 2))


@contextlib.contextmanager
def without_layout_checks() -> Iterator[None]:
    """Keeps such guards out of a graph in which guards become checks."""
    defer = ShapeEnv.guard_or_defer_runtime_assert

    def choose(env: ShapeEnv, expr: Any, msg: str, *rest: Any, **named: Any) -> bool:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename in uninteresting_files():
            frame = frame.f_back
        origin = frame.f_code.co_filename, frame.f_code.co_name
        if msg.startswith("evaluate_expr") and is_about_layout(expr, *origin):
            return True
        return bool(defer(env, expr, msg, *rest, **named))

    with mock.patch.object(ShapeEnv, "guard_or_defer_runtime_assert", choose):
        yield
