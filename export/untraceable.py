"""Explains in a few lines why torch could not trace a model: the cause, the line, a way round."""

import contextlib
import logging
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from delegate.export.snapshot import Snapshot
from delegate.export.source_lines import failing_line
from delegate.export.torch_compat.guards import Pin
from delegate.export.torch_compat.loops import WITHOUT_DYNAMO
from delegate.export.torch_compat.patches import Patch, patched
from delegate.schema.errors import UnsupportedError

_MOST_QUOTED_LINES = 20  # of an error that we cannot explain
# In torch's errors: the suggested fix for a named `Dim`, or the conflict with `Dim.DYNAMIC`.
_FIXED_SIZE = r"(?m)(?:^  \w+ = |a static shape of )(\d+)\b(?!\*)"
_NOISY_LOGGERS = ("torch.fx.experimental", "torch._subclasses.fake_tensor")


class Cause(NamedTuple):
    what: str
    remedy: str


_PACKED = Cause(
    "it uses a packed sequence, whose shape depends on the lengths' values",
    "Give the layer the padded batch instead, and pick or mask its outputs by length. For the "
    "backward direction, first reverse each sequence within its length, with gather.",
)
_QUANTIZED = Cause(
    "it uses a quantized layer or tensor of torch's eager mode, as quantize_dynamic makes",
    'Export the float model instead, with weights="int8" or weights="int4".',
)
_SPARSE = Cause(
    "it uses a sparse tensor",
    "Make it dense with .to_dense() before exporting, or keep its indices and values as dense "
    "tensors and use index_select and index_add.",
)
_ON_DATA = Cause(
    "Python needs a value that depends on the data in a tensor, as a branch or a loop on it does",
    "Use torch.where or torch.cond for a branch, and torch.while_loop for a loop. If the "
    "condition always holds, say so with torch._check.",
)
LOOP_REMEDY = (
    "If that is a Python loop over the length, tracing unrolls it: use scan or torch.while_loop "
    "instead, or pad the input to a fixed length."
)


class _Untraceable(UnsupportedError):
    def __init__(self, cause: Cause) -> None:
        super().__init__(f"the model cannot be exported: {cause.what}\n{cause.remedy}")
        self.cause = cause


def refusal(
    model: torch.nn.Module, args: Any, kwargs: Any, error: Exception, pins: Sequence[Pin]
) -> UnsupportedError:
    """The error to raise in place of the tracer's, which stays its cause only if unexplained."""
    found = _first_untraceable_call(model, args, kwargs) or error
    cause, line = _cause(found), failing_line(found)
    if cause is None and (pin := _violated(pins, error)):
        what = f"it fixes dim {pin.dim} of an input at {pin.size}, which was declared dynamic"
        cause, line = Cause(what, LOOP_REMEDY), pin.line
    start = f"torch.export cannot capture {type(model).__name__}"
    if cause is None:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        quoted = "\n".join(lines[:_MOST_QUOTED_LINES])
        refused = UnsupportedError(f"{start}: {quoted}{line}")
    else:
        refused = UnsupportedError(f"{start}: {cause.what}{line}\n{cause.remedy}")
    refused.__cause__ = None if cause else error
    return refused


def refuse_special_tensors(program: ExportedProgram) -> None:
    """Torch does trace some sparse and quantized tensors, but no file can hold them."""
    values = [node.meta.get("val") for node in program.graph.nodes if node.users]
    if cause := _special_tensor(values):
        raise _Untraceable(cause)


def is_about_data(error: BaseException) -> bool:
    if isinstance(error, TorchDynamoException):  # inside the body of a branch or a loop
        return "data-dependent" in str(error).lower()
    return isinstance(error, GuardOnDataDependentSymNode | DataDependentOutputException)


def _violated(pins: Sequence[Pin], error: Exception) -> Pin | None:
    """The pin of a size that the error says had to vary."""
    sizes = re.findall(_FIXED_SIZE, str(error))
    return next((pin for pin in pins if str(pin.size) in sizes), None)


def _cause(error: Exception) -> Cause | None:
    if isinstance(error, _Untraceable):
        return error.cause
    if isinstance(error, DynamicOutputShapeException):
        what = f"the shape of a result of {error.func} depends on the values in its inputs"
        return Cause(what, "Leave that call out of the model, or write it in ops of fixed shapes.")
    return _ON_DATA if is_about_data(error) else None


def _first_untraceable_call(model: torch.nn.Module, args: Any, kwargs: Any) -> Exception | None:
    """Runs the model, since torch fails on some of these before or long after their line."""
    with contextlib.suppress(Exception), Snapshot(model), torch.random.fork_rng([]):
        try:
            with torch.compiler.set_stance("force_eager"), patched(WITHOUT_DYNAMO), _Watch():
                model(*args, **kwargs)
        except _Untraceable as error:
            return error
    return None


class _Watch(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("_pack_padded_sequence", "_pad_packed_sequence"):
            raise _Untraceable(_PACKED)
        if any(map(_is_packed_weight, args)) or name in ("quantized_lstm", "quantized_gru"):
            raise _Untraceable(_QUANTIZED)
        result = func(*args, **(kwargs or {}))
        if name != "__get__" and (cause := _special_tensor([args, kwargs, result])):
            raise _Untraceable(cause)
        return result


def _is_packed_weight(value: Any) -> bool:
    return isinstance(value, torch.ScriptObject) and "quantized" in str(value._type())


def _special_tensor(values: Any) -> Cause | None:
    for x in pytree.tree_leaves(values):
        if isinstance(x, Tensor) and (x.is_quantized or "sparse" in str(x.layout)):
            return _QUANTIZED if x.is_quantized else _SPARSE
    return None


def _without_graph(trace: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **named: Any) -> Any:
        try:
            return trace(*args, **named)
        except Exception as error:
            vars(error).pop("partial_fx_graph", None)
            raise

    return run


def _without_failures(handle: Callable[..., None]) -> Callable[..., None]:
    def choose(logger: logging.Logger, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING or not record.name.startswith(_NOISY_LOGGERS):
            handle(logger, record)

    return choose


# When tracing fails, torch prints the graph so far, and logs the error that it goes on to raise.
QUIET_FAILURES = (
    Patch("torch.export._trace", "_non_strict_export", _without_graph),
    Patch("logging:Logger", "handle", _without_failures),
)
