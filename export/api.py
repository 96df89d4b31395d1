"""`export`: from a model to a program."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch.export import ExportedProgram

from delegate.export.bundling import Bundle, bundled
from delegate.export.half_range import find_ranges
from delegate.export.lowering.partition import partition
from delegate.export.lowering.trees import argument_names
from delegate.export.messages import warn
from delegate.export.prepare import Prepared, prepare
from delegate.export.weights import Weights
from delegate.program import Program
from delegate.schema.errors import FormatError, InputError, UnsupportedError
from delegate.schema.graph import Method
from delegate.schema.native.writer import write_methods


def export(
    model: torch.nn.Module | ExportedProgram | Mapping[str, ExportedProgram],
    args: Sequence[Any] | torch.Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    precision: Literal["fp32", "fp16"] = "fp32",
    weights: Literal["int8", "int4"] | None = None,
    fallback: bool = True,
    check: bool = True,
    narrow_float64: bool = False,
    bundle: bool = False,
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
        check: Whether to run the model and its captured graph side by side, and to refuse the
            model or the sizes at which they differ.
        narrow_float64: Whether float64 arithmetic runs on the GPU in float32, and not in torch on
            the host. Inputs and outputs keep their dtype.
        bundle: Whether to store the example call and PyTorch's results, for `delegate check`.
    """
    check_choice("bundle", bundle, (True, False))
    check_options(precision, weights, fallback, check, narrow_float64)

    prepared = prepare(model, args, kwargs, dynamic_shapes, check)
    return build(
        prepared,
        model,
        precision,
        weights,
        fallback,
        narrow_float64=narrow_float64,
        bundle=bool(bundle),
    )


def build(
    prepared: Mapping[str, Prepared],
    model: Any = None,
    precision: Literal["fp32", "fp16"] = "fp32",
    weights: Literal["int8", "int4"] | None = None,
    fallback: bool = True,
    extra: Sequence[Method] = (),
    narrow_float64: bool = False,
    bundle: Bundle = False,
) -> Program:
    """Lowers and serializes the methods. `model` gives the order of keyword arguments, and `extra`
    has methods that are lowered already."""
    store = Weights([graphs.functional for graphs in prepared.values()], precision, weights)
    methods, on_host = [], []
    for name, (captured, functional, expansions, refused) in prepared.items():
        ranges = find_ranges(functional, store)
        method, reports = partition(
            name, functional, expansions, store, ranges, refused, narrow_float64
        )
        method.arguments = argument_names(captured, model)
        methods.append(method)
        on_host += reports

    if on_host:
        listing = "".join(f"\n  {op}: {why}" for op, why in dict.fromkeys(on_host))
        if not fallback:
            raise UnsupportedError(f"these ops cannot run on the GPU, and fallback=False:{listing}")
        warn(f"these ops will run in torch on the host:{listing}")
    methods += bundled(prepared, store, bundle)
    content = memoryview(b"".join(write_methods([*methods, *extra])))
    try:
        return Program(content, custom_ops={report.op for report in on_host})
    except FormatError as error:  # the reader holds the limits, such as those on rank and nesting
        raise UnsupportedError(f"the model does not fit the file format: {error}") from error


def check_options(
    precision: Any = "fp32",
    weights: Any = None,
    fallback: Any = True,
    check: Any = True,
    narrow_float64: Any = False,
) -> None:
    check_choice("precision", precision, ("fp32", "fp16"))
    check_choice("weights", weights, (None, "int8", "int4"))
    check_choice("fallback", fallback, (True, False))
    check_choice("check", check, (True, False))
    check_choice("narrow_float64", narrow_float64, (True, False))


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        expected = " or ".join(map(repr, choices))
        raise InputError(f"{name}: expected {expected}, found {value!r}")
