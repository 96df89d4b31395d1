"""Names the line of a model's source that a message is about."""

import itertools
import linecache
import site
import sys
import traceback
from collections.abc import Iterable
from types import FrameType

_NOT_THE_MODEL = {*sys.stdlib_module_names, "delegate", "numpy", "sympy", "torch", "tqdm"}
_CAPTURE = "delegate.export.capture"
_LIBRARIES = (*site.getsitepackages(), site.getusersitepackages())


def is_model_code(frame: FrameType) -> bool:
    return _module(frame).partition(".")[0] not in _NOT_THE_MODEL


def source_line(file: str, line: int) -> str:
    code = linecache.getline(file, line).strip()
    return f"{file}:{line}{code and ': '}{code}"


def running_line() -> str:
    """Where the model that is being traced is now; empty outside it."""
    frames = traceback.walk_stack(sys._getframe())
    return _lines(itertools.takewhile(lambda item: _module(item[0]) != _CAPTURE, frames))


def failing_line(error: BaseException) -> str:
    """Where the model raised this; empty if it was not running."""
    return _lines(reversed(list(traceback.walk_tb(error.__traceback__))))


def _lines(innermost_first: Iterable[tuple[FrameType, int]]) -> str:
    """A message's lines for the model's innermost frame. If that is in an installed library, the
    user's own call follows."""
    places = [
        (frame.f_code.co_filename, line)
        for frame, line in innermost_first
        if is_model_code(frame) and not _is_generated(frame)
    ]
    own = [place for place in places if not place[0].startswith(_LIBRARIES)]
    shown = zip(("at", "called from"), dict.fromkeys(places[:1] + own[:1]))
    return "".join(f"\n  {word} {source_line(*place)}" for word, place in shown)


def _is_generated(frame: FrameType) -> bool:
    """Whether torch wrote this code: a graph's, or a wrapper that belongs to no module."""
    file = frame.f_code.co_filename
    is_wrapper = file == "<string>" and "__name__" not in frame.f_globals
    return is_wrapper or file.startswith("<eval_with_key>")


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
