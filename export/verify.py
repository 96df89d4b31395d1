"""`verify`: finds the first op whose result on the GPU differs from PyTorch's."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec, TensorArgument
from torch.utils import _pytree as pytree

from delegate.export.api import check_options
from delegate.export.bundling import HALVES, LOSSY_TOLERANCE, TOLERANCE
from delegate.export.checking.distance import relative_error
from delegate.export.half_range import find_ranges
from delegate.export.lowering.convert import where
from delegate.export.lowering.partition import partition
from delegate.export.prepare import Prepared, prepare
from delegate.export.weights import Weights, stored_tensor
from delegate.loading import run
from delegate.program import Program
from delegate.schema.errors import InputError
from delegate.schema.native.writer import write_methods

# An intermediate result below this may be all rounding noise, like the mean of centred values.
_NOISE_MAGNITUDE = 1e-2
_LISTED = 5


@dataclass(frozen=True)
class OpError:
    """How far one op's result is from PyTorch's, as a share of its largest magnitude."""

    op: str
    module: str  # its path in the model; empty for the model itself
    source: str  # file, line and code
    error: float  # infinite if shapes, integers, NaNs or infinities differ
    inherited: float  # the largest error among its operands

    def __str__(self) -> str:
        module = f" in {self.module}" if self.module else ""
        source = f"\n    at {self.source}" if self.source else ""
        return f"{self.op}{module}: error {self.error:.2g}, from {self.inherited:.2g}{source}"


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It is true if nothing diverges, and printing it gives a report."""

    first: OpError | None  # the first op over the tolerance
    ops: list[OpError]  # every op, in order
    output_error: float  # the largest, with the program fused as `export` leaves it
    tolerance: float

    def __bool__(self) -> bool:
        return self.first is None and self.output_error <= self.tolerance

    def __str__(self) -> str:
        lines = [
            f"The first op that diverges is {self.first}"
            if self.first
            else f"None of the {len(self.ops):,} ops diverges.",
            f"The outputs' error is {self.output_error:.2g}; the tolerance is {self.tolerance:g}.",
        ]
        losing = [op for op in self.ops if op.error > op.inherited + self.tolerance / 1000]
        losing.sort(key=lambda op: op.inherited - op.error)
        if losing:
            lines += ["The error grows most at:", *(f"  {op}" for op in losing[:_LISTED])]
        return "\n".join(lines)


def verify(
    model: torch.nn.Module | ExportedProgram,
    args: Sequence[Any] | torch.Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    precision: Literal["fp32", "fp16"] = "fp32",
    weights: Literal["int8", "int4"] | None = None,
    *,
    tolerance: float | None = None,
) -> Verification:
    """Export a model, run it on the GPU, and compare every intermediate result with PyTorch's.

    The arguments are those of `export`. An `ExportedProgram` runs on `args` and `kwargs` if they
    are given, and otherwise on its example. `tolerance` is a share of each result's largest
    magnitude: by default 1e-3, or 3e-2 with 16-bit floats or quantized weights.
    """
    check_options(precision, weights)
    if isinstance(model, Mapping):
        raise InputError("model: verify takes one method at a time")
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise InputError(f"tolerance: expected a number from 0 up, found {tolerance!r}")
    prepared = prepare(model, args, kwargs, dynamic_shapes, check=True)["forward"]
    captured, exported = prepared.captured, prepared.functional
    inputs = _flat_inputs(captured, args, kwargs)
    watched = [node for node in exported.graph.nodes if _is_watched(node)]
    results = zip(exported.graph_signature.output_specs, _results(exported.graph))
    shown = (OutputKind.USER_INPUT_MUTATION, OutputKind.USER_OUTPUT)
    outputs = [result for spec, result in results if spec.kind in shown]
    position = {node: index for index, node in enumerate([*outputs, *watched])}

    store = Weights([exported], precision, weights)
    with _with_results(prepared, watched, store) as program:

        def on_gpu(nodes: Sequence[fx.Node]) -> Iterable[tuple[fx.Node, Any]]:
            program.reset()
            return zip(nodes, run(program, inputs, outputs=[position[node] for node in nodes]))

        # Before torch runs, so that unfit inputs get our errors.
        final = list(on_gpu([node for node in outputs if isinstance(node, fx.Node)]))
        expected = _Recorder(exported, inputs).results
        if tolerance is None:
            has_halves = any(expected[node].dtype in HALVES for node in watched)
            is_lossy = has_halves or precision == "fp16" or weights
            tolerance = LOSSY_TOLERANCE if is_lossy else TOLERANCE
        output_errors = {node: relative_error(found, expected[node]) for node, found in final}
        errors = {
            n: relative_error(found, expected[n], _NOISE_MAGNITUDE) for n, found in on_gpu(watched)
        }
        first = next((node for node in watched if errors[node] > tolerance), None)
        wrong = [node for node in watched if output_errors.get(node, 0) > tolerance]
        if first is None and wrong:
            # Reading every result back undoes fusion and 16-bit storage, so read one at a time.
            def diverges(node: fx.Node) -> bool:
                errors[node] = relative_error(dict(on_gpu([node]))[node], expected[node])
                return errors[node] > tolerance

            errors.update((node, output_errors[node]) for node in wrong)
            first = _bisect(wrong[0], watched, diverges)
    ops = {node: _described(node, errors) for node in watched}
    worst = max(output_errors.values(), default=0.0)
    return Verification(None if first is None else ops[first], [*ops.values()], worst, tolerance)


def _flat_inputs(exported: ExportedProgram, args: Any, kwargs: Any) -> list[Any]:
    if args is None and kwargs is None:
        if exported.example_inputs is None:
            raise InputError("args: the ExportedProgram has no example inputs, so pass some")
        args, kwargs = exported.example_inputs
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args or ())
    names, kwargs = exported.call_spec.in_spec.child(1).context, kwargs or {}
    if set(names) != set(kwargs):
        raise InputError(f"kwargs: expected {list(names)}, found {list(kwargs)}")
    return pytree.tree_leaves((args, [kwargs[name] for name in names]))


def _is_watched(node: fx.Node) -> bool:
    is_tensor = isinstance(node.meta.get("val"), torch.Tensor)
    return node.op == "call_function" and is_tensor and bool(node.users)


def _results(graph: fx.Graph) -> Any:
    return graph.output_node().args[0]


@contextlib.contextmanager
def _with_results(prepared: Prepared, extra: list[fx.Node], store: Weights) -> Iterator[Program]:
    """The program that `export` would make, with the results of `extra` after its outputs."""
    _, exported, expansions, refused = prepared
    output, specs = exported.graph.output_node(), exported.graph_signature.output_specs
    ranges = find_ranges(exported, store)
    results, count = _results(exported.graph), len(specs)
    try:
        output.args = ((*results, *extra),)
        specs += [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(n.name), None) for n in extra]
        method, on_host = partition("forward", exported, expansions, store, ranges, refused)
    finally:  # it may be the caller's own
        output.args = (results,)
        del specs[count:]
    method.output_tree = None
    content = memoryview(b"".join(write_methods([method])))
    with Program(content, custom_ops={report.op for report in on_host}) as program:
        yield program


class _Recorder(fx.Interpreter):
    """Runs the graph in torch, and keeps each result."""

    def __init__(self, exported: ExportedProgram, inputs: Sequence[Any]) -> None:
        super().__init__(exported.graph_module)
        self.results: dict[fx.Node, Any] = {}
        given = iter(inputs)
        operands = [
            next(given)
            if spec.kind == InputKind.USER_INPUT
            else stored_tensor(exported, str(spec.target))
            for spec in exported.graph_signature.input_specs
        ]
        with torch.no_grad():
            self.run(*operands, enable_io_processing=False)

    def run_node(self, n: fx.Node) -> Any:
        if isinstance(n.target, OpOverload) and n.target._schema.is_mutable:
            source = n.all_input_nodes[0]
            self.results[source] = self.results[source].clone()  # about to be overwritten
        self.results[n] = super().run_node(n)
        return self.results[n]


def _bisect(wrong: fx.Node, nodes: list[fx.Node], diverges: Callable[[fx.Node], bool]) -> fx.Node:
    """A node that diverges though what it is computed from does not."""
    suspects = nodes
    while suspects := [*filter(_ancestors(wrong).__contains__, suspects)]:
        middle = suspects[len(suspects) // 2]
        if diverges(middle):
            wrong = middle
        else:
            cleared = _ancestors(middle) | {middle}
            suspects = [node for node in suspects if node not in cleared]
    return wrong


def _ancestors(node: fx.Node) -> set[fx.Node]:
    found: set[fx.Node] = set()
    pending = [node]
    while pending:
        new = set(pending.pop().all_input_nodes) - found
        found |= new
        pending += new
    return found


def _described(node: fx.Node, errors: Mapping[fx.Node, float]) -> OpError:
    call = node.all_input_nodes[0] if node.target is operator.getitem else node
    modules = [path for path, _ in call.meta.get("nn_module_stack", {}).values()]
    return OpError(
        str(call.target),
        modules[-1] if modules else "",
        where(call).removeprefix(" (at ").removesuffix(")"),
        errors[node],
        max((errors.get(operand, 0.0) for operand in call.all_input_nodes), default=0.0),
    )
