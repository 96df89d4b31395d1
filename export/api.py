"""`export`: from a model to a program."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch.export import ExportedProgram

from delegate.export.capture import capture
from delegate.export.lowering.decompose import decompose
from delegate.export.lowering.partition import partition
from delegate.export.lowering.trees import argument_names
from delegate.export.torch_compat.inference import INFERENCE_PATCHES
from delegate.export.torch_compat.patches import patched
from delegate.export.weights import Weights
from delegate.program import Program
from delegate.schema.errors import FormatError, InputError, UnsupportedError
from delegate.schema.native.writer import write_methods


def export(
    model: torch.nn.Module | ExportedProgram | Mapping[str, ExportedProgram],
    args: Sequence[Any] | torch.Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    precision: Literal["fp32", "fp16"] = "fp32",
    weights: Literal["int8", "int4"] | None = None,
    fallback: bool = True,
) -> Program:
    """Export a model as a program that can be saved or run. This needs no GPU.

    Args:
        model: A module, an `ExportedProgram`, or `ExportedProgram`s by method name.
        args: Example positional inputs, for a module.
        kwargs: Example keyword inputs, for a module.
        dynamic_shapes: The dims that vary, as for `torch.export.export`.
        precision: "fp16" stores float32 weights and activations in half the space.
            Inputs and outputs keep their dtype.
        weights: "int8" or "int4" quantizes linear and embedding weights.
        fallback: Whether an op that the GPU lacks may run in torch on the host, with a
            warning. If not, it is an `UnsupportedError`.
    """
    check_choice("precision", precision, ("fp32", "fp16"))
    check_choice("weights", weights, (None, "int8", "int4"))
    check_choice("fallback", fallback, (True, False))

    with patched(INFERENCE_PATCHES):
        captured = capture(model, args, kwargs, dynamic_shapes)
        dynamic = [dim for program in captured.values() for dim in _dynamic_dims(program)]
        programs = {name: decompose(program) for name, program in captured.items()}
    store = Weights([program for program, _ in programs.values()], precision, weights)
    methods, on_host = [], []
    for name, (program, expansions) in programs.items():
        method, reports = partition(name, program, expansions, store)
        method.arguments = argument_names(captured[name], model)
        methods.append(method)
        on_host += reports

    for label, size in dynamic:
        if size.node.expr.is_number:
            message = f"{label} is fixed at {size}: an op of the model is only traced at one size"
            warnings.warn(message, stacklevel=2)
    if on_host:
        listing = "".join(f"\n  {op}: {why}" for op, why in dict.fromkeys(on_host))
        if not fallback:
            raise UnsupportedError(f"these ops cannot run on the GPU, and fallback=False:{listing}")
        warnings.warn(f"these ops will run in torch on the host:{listing}", stacklevel=2)
    content = memoryview(b"".join(write_methods(methods)))
    try:
        return Program(content, custom_ops={report.op for report in on_host})
    except FormatError as error:  # the reader holds the limits, such as those on rank and nesting
        raise UnsupportedError(f"the model does not fit the file format: {error}") from error


def _dynamic_dims(program: ExportedProgram) -> Iterator[tuple[str, torch.SymInt]]:
    for node in program.graph.find_nodes(op="placeholder"):
        for dim, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
                yield f"dim {dim} of {node.name}", size


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        expected = " or ".join(map(repr, choices))
        raise InputError(f"{name}: expected {expected}, found {value!r}")
