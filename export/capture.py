"""Gets one `ExportedProgram` for each method from whatever `export` was given."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._dynamo.exc import UserError, UserErrorType
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from delegate.export.fixed_dims import PINS
from delegate.export.leaks import without_leaks
from delegate.export.memory import is_writable, strided_copy
from delegate.export.messages import warn
from delegate.export.snapshot import Snapshot
from delegate.export.source_lines import failing_line
from delegate.export.torch_compat.assignments import Assignments
from delegate.export.torch_compat.detection import survivors_from
from delegate.export.torch_compat.forms import traceable_forms
from delegate.export.torch_compat.gradients import (
    GradientWatch,
    export_with_gradients,
    requires_grad_flags,
)
from delegate.export.torch_compat.guards import (
    NO_LAYOUT_ASSERTIONS,
    REPEATED_GUARDS,
    Pin,
    pins_recorded,
)
from delegate.export.torch_compat.inference import refuse_wrong_dtypes
from delegate.export.torch_compat.loops import GENERIC_SCAN
from delegate.export.torch_compat.patches import patched, quietly
from delegate.export.torch_compat.recurrent import any_length
from delegate.export.untraceable import (
    QUIET_FAILURES,
    is_about_data,
    refusal,
    refuse_special_tensors,
)
from delegate.schema.errors import InputError, UnsupportedError


@patched()
def capture(
    model: Any,
    args: Any,
    kwargs: Any,
    dynamic_shapes: Any,
    assignments: bool = True,
    keep_strides: bool = False,
) -> dict[str, ExportedProgram]:
    """Traces a module, or validates programs that are traced already.

    With `assignments`, an assignment to a buffer becomes a write. With `keep_strides`, gaps in an
    example's memory stay, since they decide whether a call such as `contiguous` copies.
    """
    if isinstance(model, torch.nn.Module):
        args, kwargs = _example(args, kwargs)
        dynamic_shapes = resolve_shapes(model, args, kwargs, dynamic_shapes)
        flags = requires_grad_flags((args, kwargs))
        # Copies, because torch would trace a tensor that is given twice as one input.
        copy = strided_copy if keep_strides else lambda x: x.detach().clone()
        args, kwargs = pytree.tree_map_only(torch.Tensor, copy, (args, kwargs))
        return {"forward": _capture_module(model, args, kwargs, dynamic_shapes, assignments, flags)}

    programs = {"forward": model} if isinstance(model, ExportedProgram) else model
    if not isinstance(programs, Mapping) or not programs:
        raise InputError(
            "model: expected an nn.Module, an ExportedProgram or a non-empty dict of "
            f"ExportedPrograms, found {type(model).__name__}"
        )
    for name, program in programs.items():
        if not (isinstance(name, str) and name and isinstance(program, ExportedProgram)):
            raise InputError(
                "model: expected method names mapped to ExportedPrograms, "
                f"found {name!r} mapped to {type(program).__name__}"
            )
    if dynamic_shapes is not None:
        raise InputError(
            "dynamic_shapes: an ExportedProgram's shapes are already decided; "
            "pass them to torch.export.export instead"
        )
    for program in programs.values():
        refuse_wrong_dtypes(program)
        refuse_special_tensors(program)
        _restore_guards(program)
    return dict(programs)


def _restore_guards(program: ExportedProgram) -> None:
    """A program loaded from a file has its guards only as code; running that records them."""
    placeholders = program.graph.find_nodes(op="placeholder")
    traced = [
        node.meta.get("val")
        for node, spec in zip(placeholders, program.graph_signature.input_specs)
        if spec.kind == InputKind.USER_INPUT
    ]
    mode = detect_fake_mode(traced)
    if not program._guards_code or mode is None or not mode.shape_env or mode.shape_env.guards:
        return
    with quietly():
        check = getattr(program.module(), "_guards_fn", None)
    if check is None:
        raise UnsupportedError(
            "the ExportedProgram makes assumptions about sizes that cannot be read without its "
            "example inputs; save it with them"
        )
    check(*traced)


def _example(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args is None and kwargs is None:
        raise InputError("args: a module needs example inputs, as in export(model, (x,))")
    if isinstance(args, torch.Tensor):
        args = (args,)
    if not isinstance(args, tuple | list | None):
        raise InputError(f"args: expected a tuple of example inputs, found {type(args).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise InputError(f"kwargs: expected a dict, found {type(kwargs).__name__}")
    return tuple(args or ()), dict(kwargs or {})


def resolve_shapes(model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> Any:
    """`dynamic_shapes` in the form that nests like the inputs."""
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):
        return dynamic_shapes.dynamic_shapes(model, *_example(args, kwargs))
    return dynamic_shapes


def _capture_module(
    model: torch.nn.Module,
    args: Any,
    kwargs: Any,
    dynamic_shapes: Any,
    assignments: bool,
    requires_grad: list[bool],
) -> ExportedProgram:
    def export_by(tracer: Callable[..., ExportedProgram], **options: Any) -> ExportedProgram:
        # The snapshot undoes what forward leaves in attributes, such as fake tensors.
        with without_leaks(model), Snapshot(model), recorder.tracing(), traceable_forms():
            return tracer(
                model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False, **options
            )

    def export(**options: Any) -> ExportedProgram:
        if not gradients.found:
            with gradients:
                return export_by(torch.export.export, **options)
        return export_by(functools.partial(export_with_gradients, requires_grad), **options)

    recorder, gradients = Assignments(model, assignments), GradientWatch()
    pins: list[Pin] = []
    patches = [*REPEATED_GUARDS, pins_recorded(pins), GENERIC_SCAN, *QUIET_FAILURES]
    with torch.no_grad(), without_caches(model, kwargs), quietly(), Snapshot(model) as snapshot:
        try:
            with any_length(), patched(patches):
                program = _trace_any_survivors(export)
                if _unshare(recorder.recorded, snapshot):
                    program = _trace_any_survivors(export)
            refuse_special_tensors(program)
        except Exception as error:
            refused = refusal(model, args, kwargs, error, pins)
            raise refused from refused.__cause__
    program.graph_module.meta[PINS] = pins
    return program


def _unshare(buffers: list[tuple[torch.nn.Module, str]], snapshot: Snapshot) -> bool:
    """Gives assigned buffers their own memory, since an assignment changes no other tensor."""
    found = False
    for module, name in dict.fromkeys(buffers):
        buffer = module.get_buffer(name)
        if snapshot.is_shared(buffer) or not is_writable(buffer):
            module._buffers[name], found = buffer.clone(), True
    return found


def _trace_any_survivors(export: Callable[..., ExportedProgram]) -> ExportedProgram:
    """A model that branches on whether `nms` kept anything is traced for two boxes or more."""
    counted: list[object] = []
    try:
        with patched([survivors_from(0, counted)]):
            return _trace(export)
    except Exception as error:
        if not (counted and is_about_data(error)):
            raise
        line = failing_line(error)
    with patched([survivors_from(2, counted)]):
        program = _trace(export)
    warn(
        "the program will refuse calls in which nms keeps fewer than 2 boxes, because the model "
        f"depends on that number{line}"
    )
    return program


def _trace(export: Callable[..., ExportedProgram]) -> ExportedProgram:
    try:
        return export()
    except UserError as error:
        if error.error_type != UserErrorType.CONSTRAINT_VIOLATION:
            raise
        unproven = "".join(re.findall(r"\n  - .*", str(error)))
    # Torch often cannot prove a guard that does hold at every size, so check it at run time.
    with patched([NO_LAYOUT_ASSERTIONS]):
        program = export(prefer_deferred_runtime_asserts_over_guards=True)
    if program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        message = f"some of the declared sizes may be refused at run time:{unproven}"
        warn(message)
    return program


@contextlib.contextmanager
def without_caches(model: Any, kwargs: Mapping[str, Any]) -> Iterator[None]:
    """By default transformers' decoders also return a cache object, which is no tensor."""
    modules = (
        model.modules() if hasattr(model, "config") and "past_key_values" not in kwargs else ()
    )
    configs = [getattr(module, "config", None) for module in modules]
    caching: list[Any] = [config for config in configs if getattr(config, "use_cache", 0) is True]
    for config in caching:
        config.use_cache = False
    try:
        yield
    finally:
        for config in caching:
            config.use_cache = True
