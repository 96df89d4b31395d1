"""The backend of `torch.compile`."""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from delegate.export.api import build, check_choice, check_options
from delegate.export.dynamo import running
from delegate.export.dynamo.aliases import EagerLayout
from delegate.export.dynamo.gradients import with_gradients
from delegate.export.memory import overlap
from delegate.export.prepare import prepare
from delegate.schema.errors import InputError


def backend(
    graph: fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., list[Any]]:
    """For `torch.compile(model, backend=backend)`.

    `options` may hold `training`, without which results carry no gradients, and `export`'s
    `precision`, `weights`, `fallback` and `check`.
    """
    options = dict(options or {})
    training = options.pop("training", False)
    if unknown := options.keys() - {"precision", "weights", "fallback", "check"}:
        raise InputError(
            f"options: expected training, precision, weights, fallback or check, found {unknown}"
        )
    check_choice("training", training, (True, False))
    if training:
        check_options(**options)
        if options.get("precision", "fp32") != "fp32" or options.get("weights"):
            raise InputError("options: training is in float32, so it takes no precision or weights")
        return with_gradients(graph, example_inputs, options.get("fallback", True))
    weights = {
        position
        for position, value in enumerate(example_inputs)
        if isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")
    }
    return _CompiledGraph(graph, weights, options, _loses_gradients(graph.graph))


def _loses_gradients(graph: fx.Graph) -> bool:
    """Whether eager mode records a gradient for a result, or may for a write to an input."""
    inputs = graph.find_nodes(op="placeholder") if torch.is_grad_enabled() else []
    results = [node for node in graph.output_node().all_input_nodes if node.op != "placeholder"]
    traced = (node.meta.get("example_value") for node in (*inputs, *results))
    return any(getattr(x, "grad_fn", None) is not None for x in traced)


class _Snapshot:
    """Tells whether a tensor still has the values that it had."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._take(tensor)

    def matches(self, tensor: torch.Tensor) -> bool:
        # A version counter misses writes through `.data`, but any write ends copy-on-write.
        if tensor is self._original and torch._C._is_cow_tensor(tensor):  # type: ignore[attr-defined]
            return _place(tensor) == self._place
        if not torch.equal(_bits(tensor), _bits(self._values)):
            return False
        self._take(tensor)
        return True

    def _take(self, tensor: torch.Tensor) -> None:
        self._original, self._place = tensor, _place(tensor)
        # Memory that numpy or a file shares cannot be resized, and is written unseen by torch.
        if tensor.untyped_storage().resizable():
            with contextlib.suppress(RuntimeError):
                self._values = torch._lazy_clone(tensor.detach())
                return
        self._values = tensor.detach().clone()


def _place(tensor: torch.Tensor) -> tuple[int, int]:
    return torch._C._data_address(tensor), int(tensor.storage_offset())  # type: ignore[attr-defined]


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's bytes, which compare equal even where it holds NaN."""
    return tensor.detach().resolve_conj().contiguous().view(-1).view(torch.uint8)


class DynamoGraph(torch.nn.Module):
    """Dynamo's graph as a module that owns the weights and reads sizes from its inputs."""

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

    def forward(self, *inputs: Any) -> Any:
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

    def __init__(
        self,
        graph: fx.GraphModule,
        weights: set[int],
        options: Mapping[str, Any],
        loses_gradients: bool,
    ) -> None:
        self._loses_gradients = loses_gradients
        self._graph, self._weights, self._options = graph.eval(), weights, options
        self._layout = EagerLayout(graph.graph)
        self._snapshots: dict[int, _Snapshot] = {}
        self._programs: list[Callable[[Sequence[Any]], list[Any]]] = []

    def __call__(self, *args: Any) -> list[Any]:
        if self._loses_gradients:
            warnings.warn(
                "an input or a parameter requires gradients, but none flow through the delegate "
                "backend; compile with options={'training': True}, or use torch.no_grad()",
                stacklevel=2,
            )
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
        module = DynamoGraph(self._graph, {position: args[position] for position in self._weights})
        example = tuple(args[position] for position in module.inputs)
        shapes = (module.dynamic_shapes,) if example else None
        check_options(**self._options)
        options = dict(self._options)
        check = options.pop("check", True)
        prepared = prepare(module, example, None, shapes, check, guarded=True)
        signature = prepared["forward"].functional.graph_signature
        if signature.parameters_to_mutate:  # pass them as inputs, so that writes reach torch
            self._weights -= set(map(int, signature.parameters_to_mutate.values()))
            return self._export(args)
        positions = module.inputs
        written = [
            positions[list(signature.user_inputs).index(name)]
            for name in signature.user_inputs_to_mutate.values()
        ]
        program = build(prepared, **options)
        names_an_offset = running.names_an_offset(prepared["forward"].captured.graph)
        device, fallback = running.device_of(args), options.get("fallback", True)

        def run(args: Sequence[Any]) -> list[Any]:
            if any(overlap(args[i], x) for i in written for j, x in enumerate(args) if i != j):
                problem = "a graph writes to an input that shares memory with another"
                return running.run_in_torch(self._graph, args, problem, fallback)
            if names_an_offset and running.has_an_offset(args):
                return running.run_in_torch(self._graph, args, running.OFFSET_PROBLEM, fallback)
            inputs = [args[position] for position in positions]
            results = running.run_program(program, inputs, device)
            with torch.no_grad():
                for position, result in zip(written, results):
                    args[position].copy_(result)
            return self._layout.applied(args, results[len(written) :])

        return run
