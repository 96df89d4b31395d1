"""Finds the line at which two calls of a model take different paths."""

import contextlib
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from delegate.export.source_lines import is_model_code, source_line


def first_branch(usual: Callable[[], Any], other: Callable[[], Any]) -> str:
    """The last line that both calls share, as the end of a message; empty if they never part."""
    shared = None
    for step, other_step in zip(_steps(usual), _steps(other)):
        if step != other_step and shared:
            return f" (it first branches at {source_line(shared[0].co_filename, shared[2])})"
        shared = step
    return ""


def constants(call: Callable[[], Any]) -> list[int]:
    """The integers that are written in the model's code, as far as this call runs it."""
    codes = dict.fromkeys(code for code, _, _ in _steps(call))
    return [value for code in codes for value in code.co_consts if type(value) is int]


def _steps(call: Callable[[], Any]) -> list[tuple[CodeType, int, int]]:
    """The instructions that the model's own code runs. Lines would miss `a if n > 1 else b`."""
    steps = []

    def record(frame: FrameType, event: str, arg: Any) -> Any:
        if not is_model_code(frame):
            return None
        frame.f_trace_opcodes = True
        steps.append((frame.f_code, frame.f_lasti, frame.f_lineno or 0))
        return record

    previous = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 reports none unless asked beforehand
    sys.settrace(record)
    try:
        with contextlib.suppress(Exception):
            call()
    finally:
        sys.settrace(previous)
    return steps
