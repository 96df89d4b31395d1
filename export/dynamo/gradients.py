"""`torch.compile` with gradients: AOTAutograd's forward and backward graphs become programs.

Weights are inputs of those programs, so an optimizer's step needs no new export.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd

from delegate.export.api import build
from delegate.export.dynamo import running
from delegate.export.dynamo.aliases import EagerLayout
from delegate.export.torch_compat.differentiable import differentiable_forms
from delegate.export.torch_compat.inference import refuse_wrong_dtypes
from delegate.export.torch_compat.patches import patched
from delegate.export.training.graphs import NO_EFFECT_TOKENS, Interface, as_program, prepared


def with_gradients(
    graph: fx.GraphModule, example_inputs: Sequence[Any], fallback: bool
) -> Callable[..., Any]:
    compiler = aot_autograd(fw_compiler=functools.partial(_compiled, fallback=fallback))
    with patched([NO_EFFECT_TOKENS]), differentiable_forms():
        compiled: Callable[..., Any] = compiler(graph, example_inputs)
    return compiled


def _compiled(
    graph: fx.GraphModule, example_inputs: Sequence[Any], fallback: bool
) -> Callable[[list[Any]], list[Any]]:
    placeholders = graph.graph.find_nodes(op="placeholder")
    results: Any = graph.graph.output_node().args[0]
    computed = list(dict.fromkeys(x for x in results if not _is_at_hand(x)))
    layout, names_an_offset = EagerLayout(graph.graph), running.names_an_offset(graph.graph)

    pruned = fx.GraphModule(graph, copy.deepcopy(graph.graph))
    twins = dict(zip(graph.graph.nodes, pruned.graph.nodes))
    pruned.graph.output_node().args = (tuple(twins[node] for node in computed),)
    interface = Interface.flat({x.name: x.meta["val"] for x in placeholders}, len(computed))
    exported = as_program(pruned, interface, {})
    refuse_wrong_dtypes(exported)
    program = build({"forward": prepared(exported)}, fallback=fallback)

    def run(args: list[Any]) -> list[Any]:
        if names_an_offset and running.has_an_offset(args):
            return running.run_in_torch(graph, args, running.OFFSET_PROBLEM, fallback)
        values = dict(zip(placeholders, args))
        values |= zip(computed, running.run_program(program, args, running.device_of(args)))
        return layout.applied(args, [_value(result, values) for result in results])

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _is_at_hand(node: Any) -> bool:
    """Whether a result is an input or a view of one, like a weight that is saved for backward."""
    if not isinstance(node, fx.Node) or node.op == "placeholder":
        return True
    return getattr(node.target, "is_view", False) and all(map(_is_at_hand, node.all_input_nodes))


def _value(node: Any, values: dict[fx.Node, Any]) -> Any:
    if not isinstance(node, fx.Node):
        return node
    if node not in values:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: _value(source, values))
        values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return values[node]
