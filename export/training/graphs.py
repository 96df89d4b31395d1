"""Makes what `build` takes from a functional ATen graph that `torch.export` did not trace."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator
from torch._subclasses import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as specs
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from delegate.export.lowering.decompose import _expand_to_core, decompose
from delegate.export.lowering.symbols import Refused
from delegate.export.prepare import Prepared
from delegate.export.torch_compat.gradients import factorize_explicitly
from delegate.export.torch_compat.patches import Patch, patched

# From the stored tensors by name and the flat inputs, to the new state by name and the results.
Function = Callable[[dict[str, Tensor], list[Any]], tuple[dict[str, Tensor], list[Any]]]

# Effect tokens only order assertions, such as that a matrix is not singular. Our graphs keep order.
NO_EFFECT_TOKENS = Patch(
    "torch._higher_order_ops.effects", "has_effects", lambda _: lambda *_: False
)


class Interface(NamedTuple):
    """How a method is called."""

    inputs: Mapping[str, Any]  # the fake tensor, symbol or constant of each flat input
    signature: ModuleCallSignature
    ranges: dict[Any, Any]  # the declared range of each symbol

    @staticmethod
    def flat(inputs: Mapping[str, Any], results: int) -> "Interface":
        given = pytree.tree_structure(((0,) * len(inputs), {}))
        returned = pytree.tree_structure((0,) * results)
        return Interface(inputs, ModuleCallSignature([], [], given, returned, list(inputs)), {})


def trace_function(
    function: Function, stored: Mapping[str, Tensor], interface: Interface, mode: FakeTensorMode
) -> ExportedProgram:
    """Traces below autograd, so the graph also has the ops of any backward pass."""
    written: list[str] = []

    def call(tensors: list[Tensor], inputs: list[Any]) -> list[Any]:
        updates, results = function(dict(zip(stored, tensors)), inputs)
        written.extend(updates)
        return [*updates.values(), *results]

    with _below_autograd(mode):
        fakes = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
            for x in stored.values()
        ]
        inputs = pytree.tree_map_only(Tensor, Tensor.detach, list(interface.inputs.values()))
        functional = dispatch_functionalize(call, FunctionalTensorMode())
        traced = make_fx(lambda *args: functional([*args[: len(fakes)]], [*args[len(fakes) :]]))(
            *fakes, *inputs
        )
    return as_program(traced, interface, stored, written)


@contextlib.contextmanager
def _below_autograd(mode: FakeTensorMode) -> Iterator[None]:
    # The modes and patches are this thread's, so autograd must not use threads of its own.
    threads = torch.autograd.set_multithreading_enabled(False)
    with patched([NO_EFFECT_TOKENS]), threads, mode, enable_python_dispatcher(), torch.no_grad():
        yield


def as_program(
    traced: fx.GraphModule,
    interface: Interface,
    stored: Mapping[str, Tensor],
    written: Sequence[str] = (),
) -> ExportedProgram:
    """`traced` takes `stored` and then the inputs, and gives `written` and then the results."""
    placeholders = traced.graph.find_nodes(op="placeholder")
    graph, copies, inputs = fx.Graph(), dict[fx.Node, fx.Node](), list[InputSpec]()

    def add(old: fx.Node, name: str, value: Any, kind: InputKind, target: str | None) -> None:
        node = copies[old] = graph.placeholder(name)
        node.meta["val"] = old.meta.get("val", value)
        persistent = True if kind == InputKind.BUFFER else None
        inputs.append(InputSpec(kind, _argument(node), target, persistent))

    by_name = dict(zip(stored, placeholders))
    returned = pytree.tree_leaves(traced.graph.output_node().args)
    updates = {name: new for name, new in zip(written, returned) if new is not by_name[name]}
    # The scheduler computes states in the order of their placeholders.
    for position, name in enumerate(dict.fromkeys([*updates, *stored])):
        add(by_name[name], f"stored_{position}", None, InputKind.BUFFER, name)
    constants: dict[str, Any] = {}
    for position, node in enumerate(traced.graph.find_nodes(op="get_attr")):
        if isinstance(found := operator.attrgetter(node.target)(traced), Tensor):
            name = f"constant_{position}"
            constants[name] = found
            add(node, name, found, InputKind.CONSTANT_TENSOR, name)
    for node, (name, value) in zip(placeholders[len(stored) :], interface.inputs.items()):
        add(node, name, value, InputKind.USER_INPUT, None)
    graph.graph_copy(traced.graph, copies)
    results = fx.map_arg(returned[len(written) :], copies.__getitem__)
    graph.output((*map(copies.__getitem__, updates.values()), *results))
    graph.eliminate_dead_code()
    factorize_explicitly(graph)
    outputs = [
        OutputSpec(OutputKind.BUFFER_MUTATION, _argument(copies[new]), name)
        for name, new in updates.items()
    ]
    outputs += [OutputSpec(OutputKind.USER_OUTPUT, _argument(x), None) for x in results]
    calls = [ModuleCallEntry("", interface.signature)]
    signature = specs.ExportGraphSignature(inputs, outputs)
    return ExportedProgram(
        traced, graph, signature, dict(stored), interface.ranges, calls, constants=constants
    )


def _argument(value: Any) -> specs.ArgumentSpec:
    if not isinstance(value, fx.Node):
        return specs.ConstantArgument("", value)
    kinds: dict[type, Any] = {
        Tensor: specs.TensorArgument,
        torch.SymInt: specs.SymIntArgument,
        torch.SymFloat: specs.SymFloatArgument,
        torch.SymBool: specs.SymBoolArgument,
    }
    traced = value.meta["val"]
    found = (kind(value.name) for base, kind in kinds.items() if isinstance(traced, base))
    return next(found, None) or specs.ConstantArgument(value.name, traced)


def prepared(program: ExportedProgram, refused: Refused | None = None) -> Prepared:
    if any(isinstance(node.target, HigherOrderOperator) for node in program.graph.nodes):
        return Prepared(program, *decompose(program), refused or {})  # scans become loops
    return Prepared(program, program, _expand_to_core(program.graph) or {}, refused or {})
