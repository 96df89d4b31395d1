"""The backend of `torch.compile`, for inference."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

import delegate
from delegate.export.api import export
from delegate.export.capture import capture
from delegate.export.decompose import decompose
from delegate.runtime.fallback import to_torch
from delegate.schema.errors import InputError


def backend(
    graph: fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., list[Any]]:
    """For `torch.compile(model, backend=backend)`. Results carry no gradients.

    `options` may hold `export`'s `precision`, `weights` and `fallback`.
    """
    unknown = set(options or ()) - {"precision", "weights", "fallback"}
    if unknown:
        raise InputError(f"options: expected precision, weights or fallback, found {unknown}")
    weights = {
        position
        for position, value in enumerate(example_inputs)
        if isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")
    }
    return _CompiledGraph(graph, weights, options or {})


class _Snapshot:
    """Tells whether a tensor still has the values that it had."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._take(tensor)

    def matches(self, tensor: torch.Tensor) -> bool:
        # A version counter misses writes through `.data`, but any write ends copy-on-write.
        if tensor is self._original and torch._C._is_cow_tensor(tensor):  # type: ignore[attr-defined]
            return torch._C._data_address(tensor) == self._address  # type: ignore[attr-defined]
        if tensor.shape != self._values.shape or not torch.equal(tensor, self._values):
            return False
        self._take(tensor)
        return True

    def _take(self, tensor: torch.Tensor) -> None:
        self._original = tensor
        try:
            self._values = torch._lazy_clone(tensor.detach())
        except RuntimeError:  # mapped from a file, or lent by numpy
            self._values = tensor.detach().clone()
        self._address = torch._C._data_address(tensor)  # type: ignore[attr-defined]


class _Closure(torch.nn.Module):
    """Dynamo's graph takes weights and sizes as arguments; this takes only what else it needs."""

    def __init__(self, graph: fx.GraphModule, weights: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self.graph = graph
        self.training = False
        for position, weight in weights.items():
            self.register_parameter(str(position), torch.nn.Parameter(weight, requires_grad=False))
        traced = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
        self.count = len(traced)
        dims = {
            size.node.expr: (position, dim)
            for position, value in enumerate(traced)
            for dim, size in enumerate(getattr(value, "shape", ()))
            if isinstance(size, torch.SymInt)
        }
        self.sizes = {
            position: dims[value.node.expr]
            for position, value in enumerate(traced)
            if isinstance(value, torch.SymInt) and value.node.expr in dims
        }
        self.inputs = sorted(set(range(self.count)) - weights.keys() - self.sizes.keys())
        self.dynamic_shapes = tuple(_dynamic(traced[position]) for position in self.inputs)

    def forward(self, inputs: tuple[Any, ...]) -> Any:
        args = dict(zip(self.inputs, inputs))
        args |= {int(name): weight for name, weight in self._parameters.items()}
        args |= {position: args[i].shape[dim] for position, (i, dim) in self.sizes.items()}
        return self.graph(*(args[position] for position in range(self.count)))


def _dynamic(traced: Any) -> Any:
    auto = torch.export.Dim.AUTO
    if isinstance(traced, torch.Tensor):
        return {dim: auto for dim, size in enumerate(traced.shape) if not isinstance(size, int)}
    return auto if isinstance(traced, torch.SymInt) else None


class _CompiledGraph:
    """Exports when it is called, and again when the weights change or the sizes need it."""

    def __init__(self, graph: fx.GraphModule, weights: set[int], options: Mapping[str, Any]):
        self._graph, self._weights, self._options = graph.eval(), weights, options
        self._snapshots: dict[int, _Snapshot] = {}
        self._programs: list[Callable[[Sequence[Any]], list[Any]]] = []

    def __call__(self, *args: Any) -> list[Any]:
        if not all(known.matches(args[i]) for i, known in self._snapshots.items()):
            self._programs.clear()
        for program in self._programs:
            with contextlib.suppress(InputError):
                return program(args)
        program = self._export(args)
        results = program(args)  # if this fails too, the values are at fault and not the sizes
        self._programs.append(program)
        self._snapshots = {position: _Snapshot(args[position]) for position in self._weights}
        return results

    def _export(self, args: Sequence[Any]) -> Callable[[Sequence[Any]], list[Any]]:
        closure = _Closure(self._graph, {position: args[position] for position in self._weights})
        example = tuple(args[position] for position in closure.inputs)
        captured = capture(closure, (example,), None, (closure.dynamic_shapes,))["forward"]
        functional, _ = decompose(captured)
        signature = functional.graph_signature
        if signature.parameters_to_mutate:  # these are state, which torch has to see change
            self._weights -= set(map(int, signature.parameters_to_mutate.values()))
            return self._export(args)
        positions = closure.inputs
        written = [
            positions[list(signature.user_inputs).index(name)]
            for name in signature.user_inputs_to_mutate.values()
        ]
        program = export(functional, **self._options)
        devices = [value.device for value in args if isinstance(value, torch.Tensor)]

        def run(args: Sequence[Any]) -> list[Any]:
            outputs = delegate.run(program, [args[position] for position in positions])
            results = [to_torch(torch, output) for output in outputs]
            with torch.no_grad():
                for position, result in zip(written, results):
                    args[position].copy_(result)
            return [
                result.to(devices[0]) if devices and isinstance(result, torch.Tensor) else result
                for result in results[len(written) :]
            ]

        return run
