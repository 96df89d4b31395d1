"""Runs a compiled graph on torch's tensors: as a program, or in torch if that would be wrong."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

import delegate
from delegate.runtime.fallback import to_torch
from delegate.schema.errors import UnsupportedError

OFFSET_PROBLEM = "a graph gives as_strided an offset, and an input has one of its own"


def run_program(program: delegate.Program, inputs: Sequence[Any], device: Any) -> list[Any]:
    if program._traces["forward"].tracing.random_ops:  # so that torch.manual_seed repeats it
        program.seed(int(torch.randint(2**31, ())))
    results = (to_torch(torch, output) for output in delegate.run(program, inputs))
    return [x.to(device) if isinstance(x, torch.Tensor) else x for x in results]


def run_in_torch(
    graph: fx.GraphModule, args: Sequence[Any], problem: str, fallback: bool
) -> list[Any]:
    if not fallback:
        raise UnsupportedError(f"{problem}, and fallback=False")
    warnings.warn(f"{problem}, so it runs in torch on the host", stacklevel=3)
    with torch.no_grad():
        return list(graph(*args))


def device_of(args: Sequence[Any]) -> torch.device | None:
    return next((x.device for x in args if isinstance(x, torch.Tensor)), None)


def names_an_offset(graph: fx.Graph) -> bool:
    """Such an offset counts from the start of the storage, which the program does not get."""

    def offset(node: Any) -> Any:
        schema = getattr(node.target, "_schema", None)
        names = [argument.name for argument in schema.arguments] if schema else []
        return (dict(zip(names, node.args)) | node.kwargs).get("storage_offset")

    return any(offset(node) is not None for node in graph.nodes)


def has_an_offset(args: Sequence[Any]) -> bool:
    return any(x.storage_offset() for x in args if isinstance(x, torch.Tensor))
