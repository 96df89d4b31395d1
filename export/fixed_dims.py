"""Finds the dims that were declared dynamic, and that tracing fixed without an error."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from delegate.export.checking.inputs import traced_inputs
from delegate.export.torch_compat.guards import Pin
from delegate.export.untraceable import LOOP_REMEDY

PINS = "delegate_pins"  # the key of the `Pin`s in a captured program's metadata


def fixed_dims(model: torch.nn.Module, program: ExportedProgram, shapes: Any) -> Iterator[str]:
    """A message for each. `program` was traced from `model` with `dynamic_shapes=shapes`."""
    args, kwargs = program.example_inputs
    inputs = traced_inputs(program).items()
    traced = {id(x): item for x, item in zip(pytree.tree_leaves((args, kwargs)), inputs)}
    arguments = inspect.signature(model.forward).bind(*args, **kwargs).arguments
    given = {**kwargs, **arguments} if isinstance(shapes, Mapping) else [*arguments.values()]
    pins: list[Pin] = program.graph_module.meta.get(PINS, [])
    for example, dim in _declared(given, shapes):
        name, fake = traced[id(example)]
        size, given_size = fake.shape[dim], example.shape[dim]
        line = next((pin.line for pin in pins if (pin.dim, pin.size) == (dim, given_size)), "")
        advice = line and f"{line}\n{LOOP_REMEDY}"
        if isinstance(size, int) or size.node.expr.is_number:
            cause = "the model, or one of its ops, is only traced at one size"
            if given_size < 2:
                cause = "torch does that to a size of 0 or 1, so give an example of 2 or more"
            yield f"dim {dim} of {name} is fixed at {given_size}: {cause}{advice}"
        elif any(pin.symbol in size.node.expr.free_symbols for pin in pins):
            yield (
                f"dim {dim} of {name} can only be near {given_size}: Python needs a number that is "
                f"computed from it{advice}"
            )


def _declared(value: Any, shapes: Any) -> Iterator[tuple[torch.Tensor, int]]:
    """Each tensor and dim for which `shapes`, which nests like `value`, has a dynamic `Dim`."""
    if not isinstance(shapes, Mapping | list | tuple):
        return
    specs = shapes.items() if isinstance(shapes, Mapping) else enumerate(shapes)
    if isinstance(value, torch.Tensor):
        for dim, spec in specs:
            is_static = getattr(spec, "type", None) == Dim.STATIC.type
            if not (is_static or isinstance(spec, int | None)):
                yield value, dim
        return
    if not isinstance(value, Mapping) or not isinstance(shapes, Mapping):
        value = dict(enumerate(pytree.tree_leaves(value, lambda x, root=value: x is not root)))  # type: ignore[misc]
    for key, spec in specs:
        yield from _declared(value.get(key), spec)
