"""Separates the guards that only decide torch's strides from those that results depend on."""

import dataclasses
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv, ShapeGuard, uninteresting_files

from delegate.export.names import TORCH_FOLDER
from delegate.export.source_lines import running_line
from delegate.export.torch_compat import assignments, forms, gradients, patches

_SYMBOLIC_SHAPES = "torch.fx.experimental.symbolic_shapes"
# Every call of torch passes through these.
_MODES = (assignments.__file__, forms.__file__, gradients.__file__)
# Torch attributes a guard to the caller of `forward` when the user's code has no source file.
_CALLERS = ("_call_impl", "inner", "forward")
_BOUNDED = ("Mod", "PythonMod", "Min", "Max")  # many sizes give these the same value


class Pin(NamedTuple):
    """A dim that tracing held at or near the example's size, and the model's line that did it."""

    symbol: sympy.Symbol
    dim: int | None
    size: int
    line: str


def is_about_layout(expr: sympy.Basic, file: str, function: str) -> bool:
    """Whether torch made a guard to pick strides or a broadcast, which no value depends on."""
    is_torch = file.startswith(TORCH_FOLDER) or file in _MODES
    if not is_torch or not expr.is_Relational or expr.rel_op == "==":
        return False
    if function in _CALLERS and "_prims_common" not in file:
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


def example_sizes(env: Any) -> dict[sympy.Symbol, sympy.Integer]:
    return env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val


def _is_kept(guard: ShapeGuard) -> bool:
    origin = (getattr(guard.sloc.framework_loc, part, "") for part in ("filename", "name"))
    return not is_about_layout(guard.expr, *origin)


@functools.cache
def _wrapper_files() -> set[str]:
    return {__file__, patches.__file__, *uninteresting_files()}


def _origin() -> tuple[str, str]:
    """The file and function that called the patched method, past torch's wrappers."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename in _wrapper_files():
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_code.co_name


def _repeating_guards(evaluate: Callable[..., Any]) -> Callable[..., Any]:
    def repeat(env: ShapeEnv, expr: Any, *rest: Any, **named: Any) -> Any:
        count = len(env.guards)
        result = evaluate(env, expr, *rest, **named)
        if len(env.guards) == count and getattr(expr, "is_Relational", False):
            file, function = _origin()
            if function in _CALLERS or not (file.startswith(TORCH_FOLDER) or file in _MODES):
                held = expr if result else sympy.Not(expr)
                same = [guard for guard in env.guards if guard.expr == held]
                if same and not any(map(_is_kept, same)):
                    place = traceback.FrameSummary(file, None, function, line="")
                    sloc = dataclasses.replace(same[0].sloc, framework_loc=place)
                    env.guards.append(same[0]._replace(sloc=sloc))
        return result

    return repeat


def pins_recorded(pins: list[Pin]) -> patches.Patch:
    """Adds to `pins` whenever Python takes the value of a size, or a guard leaves it only one."""

    def replace(evaluate: Callable[..., Any]) -> Callable[..., Any]:
        def record(env: ShapeEnv, expr: Any, *rest: Any, **named: Any) -> Any:
            before = len(env.guards), env.num_deferred_runtime_asserts
            result = evaluate(env, expr, *rest, **named)
            if before != (len(env.guards), env.num_deferred_runtime_asserts):
                pins.extend(_pins_by(env, expr))
            return result

        return record

    return patches.Patch(f"{_SYMBOLIC_SHAPES}:ShapeEnv", "evaluate_expr", replace)


def _pins_by(env: ShapeEnv, guarded: sympy.Basic) -> Iterator[Pin]:
    functions = {type(part).__name__ for part in sympy.preorder_traversal(guarded)}
    is_taken = guarded.is_integer and functions.isdisjoint(_BOUNDED)
    examples = example_sizes(env)
    for symbol in guarded.free_symbols & examples.keys():
        if (is_taken or env.var_to_range[symbol].is_singleton()) and (line := running_line()):
            for source in env.var_to_sources.get(symbol, ()):
                yield Pin(symbol, getattr(source, "idx", None), int(examples[symbol]), line)


def _skipping_layout_guards(defer: Callable[..., bool]) -> Callable[..., bool]:
    def choose(env: ShapeEnv, expr: Any, msg: str, *rest: Any, **named: Any) -> bool:
        if msg.startswith("evaluate_expr") and is_about_layout(expr, *_origin()):
            return True
        return bool(defer(env, expr, msg, *rest, **named))

    return choose


# Torch records a condition once. If that was for its strides, the model's own branch on the same
# condition would be dropped with it.
REPEATED_GUARDS = (
    patches.Patch(f"{_SYMBOLIC_SHAPES}:ShapeEnv", "evaluate_expr", _repeating_guards),
    # Torch must look past that wrapper when it attributes a guard.
    patches.Patch(_SYMBOLIC_SHAPES, "uninteresting_files", lambda _: _wrapper_files),
)

# Keeps layout guards out of a graph that is traced with its guards as run-time assertions.
NO_LAYOUT_ASSERTIONS = patches.Patch(
    f"{_SYMBOLIC_SHAPES}:ShapeEnv",
    "guard_or_defer_runtime_assert",
    _skipping_layout_guards,
)
