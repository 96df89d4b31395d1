"""Runs a functional graph in torch, and shows each result to an observer that may replace it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from delegate.export.names import ANNOTATIONS, aten
from delegate.export.weights import stored_tensor

_MOST_ITERATIONS = 64  # of a loop; what follows it sees the values so far
_DROPOUT_SWITCHES = ("dropout_p", "dropout", "train")

Observer = Callable[[fx.Node, Any], Any]


def _unchanged(node: fx.Node, value: Any) -> Any:
    return value


def example_of(program: ExportedProgram) -> list[Any] | None:
    """The flat example inputs, if the program has kept them."""
    if program.example_inputs is None:
        return None
    args, kwargs = program.example_inputs
    names = program.call_spec.in_spec.child(1).context
    return pytree.tree_leaves((args, [kwargs[name] for name in names]))


def arguments_by_name(node: Any) -> dict[str, Any]:
    """A call's arguments as its op's schema names them, defaults included."""
    declared = node.target._schema.arguments
    given = dict(zip((arg.name for arg in declared), node.args)) | node.kwargs
    return {arg.name: given.get(arg.name, arg.default_value) for arg in declared}


def probe(
    program: ExportedProgram,
    inputs: Sequence[Any],
    on_result: Observer = _unchanged,
    on_read: Observer = _unchanged,
) -> list[Any] | None:
    """The flat results, or None if torch cannot finish. No result outlives its last reader.

    `on_result` gets each node's value once, and `on_read` gets it whenever a call reads it.
    Neither the inputs nor the state change, and equal inputs give equal results.
    """
    given = iter(inputs)
    placeholders = program.graph.find_nodes(op="placeholder")
    try:
        operands = [
            next(given)
            if spec.kind == InputKind.USER_INPUT
            else (stored_tensor(program, str(spec.target)) if node.users else None)
            for node, spec in zip(placeholders, program.graph_signature.input_specs)
        ]
        with torch.no_grad():
            results = _Interpreter(program.graph_module, on_result, on_read).run(*operands)
    except Exception:  # a custom op may lack a kernel for the CPU, or an op refuse these values
        return None
    return pytree.tree_leaves(results)


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, on_result: Observer, on_read: Observer) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._on_result, self._on_read = on_result, on_read

    def run_node(self, n: fx.Node) -> Any:
        if n.op != "call_function":
            return self._on_result(n, super().run_node(n))
        if n.target in ANNOTATIONS:
            return None
        args, kwargs = fx.map_arg((n.args, n.kwargs), lambda x: self._on_read(x, self.env[x]))
        return self._on_result(n, self._call(n, args, kwargs))

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        op: Any = node.target
        if op is torch.ops.higher_order.cond:
            taken, other = args[1:3] if args[0] else args[2:0:-1]
            with contextlib.suppress(Exception):  # the predicate may guard against these values
                self._block(other, args[3])
            return self._block(taken, args[3])
        if op is torch.ops.higher_order.while_loop:
            test, body, carried, others = args
            for _ in range(_MOST_ITERATIONS):
                if not pytree.tree_leaves(self._block(test, (*carried, *others)))[0]:
                    break
                carried = self._block(body, (*carried, *others))
            return carried
        if op is aten.view.default:  # an observer's replacement may have other strides
            return args[0].reshape(args[1])
        if _draws(node):
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(len(self.env))
                return op(*args, **kwargs)
        result = op(*args, **kwargs)
        is_uninitialized = "empty" in getattr(op, "__name__", "") and isinstance(result, Tensor)
        return result.zero_() if is_uninitialized else result

    def _block(self, module: fx.GraphModule, operands: Sequence[Any]) -> Any:
        return _Interpreter(module, self._on_result, self._on_read).run(*operands)


def _draws(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    arguments = arguments_by_name(node)
    return all(arguments.get(name) != 0 for name in _DROPOUT_SWITCHES)
