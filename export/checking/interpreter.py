"""Runs an `ExportedProgram` in torch, one call after another."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from delegate.export.memory import storage_bytes
from delegate.export.names import ANNOTATIONS, aten
from delegate.export.weights import identity, stored_tensor

_MOST_ITERATIONS = 1000  # of a loop and all those inside it


class Inadmissible(Exception):
    """The graph's own assertions refuse these inputs, or a loop does not end on them."""


class GraphRun:
    """A graph with its own copy of the state."""

    def __init__(
        self, program: ExportedProgram, written: Sequence[Tensor], lowered: bool, garbage: int = 0
    ) -> None:
        """`lowered` runs it as the GPU will. Uninitialized memory is filled with `garbage`."""
        self._program = program
        self._copies = {identity(tensor): tensor.detach().clone() for tensor in written}
        self.lowered, self.garbage = lowered, garbage
        self.iterations_left: int | None = None  # while a loop runs
        self.kept_a_dim = False  # whether a squeeze has left a dim of size 1

    def stored(self, name: str) -> Tensor:
        tensor = stored_tensor(self._program, name)
        return self._copies.get(identity(tensor), tensor) if self._copies else tensor

    def interpreter(self) -> "GraphInterpreter":
        return GraphInterpreter(self._program.graph_module, self)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """The flat results. Writes reach `inputs` and the state."""
        signature, given = self._program.graph_signature, iter(inputs)
        operands: dict[str, Any] = {
            node.name: next(given)
            if spec.kind == InputKind.USER_INPUT
            else (self.stored(str(spec.target)) if node.users else None)
            for node, spec in zip(
                self._program.graph.find_nodes(op="placeholder"), signature.input_specs
            )
        }
        interpreter = self.interpreter()
        results = _with_python_warnings(lambda: interpreter.run(*operands.values()))
        if any(spec.kind != OutputKind.USER_OUTPUT for spec in signature.output_specs):
            results = pytree.tree_map_only(Tensor, Tensor.clone, results)
        outputs = []
        for spec, result in zip(signature.output_specs, results):
            if spec.kind == OutputKind.USER_OUTPUT:
                outputs.append(result)
            elif spec.kind == OutputKind.USER_INPUT_MUTATION:
                operands[str(spec.target)].copy_(result)
            else:
                self.stored(str(spec.target)).copy_(result)
        return outputs


class GraphInterpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, owner: GraphRun) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._owner = owner

    def run_node(self, n: fx.Node) -> Any:
        op: Any = n.target
        if n.op != "call_function":
            return super().run_node(n)
        args: Any
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        if op in ANNOTATIONS:
            return None
        if op is aten._assert_scalar.default and not args[0]:
            raise Inadmissible("an assertion in the graph fails")
        if getattr(op, "namespace", "") == "torchvision" and "roi_" in op.__name__:
            _admit_regions(*args[:2])
        if op is torch.ops.higher_order.cond:
            return self._block(args[1] if args[0] else args[2], args[3])
        if op is torch.ops.higher_order.while_loop:
            return self._loop(*args)
        if self._owner.lowered and op is aten.view.default:  # the GPU's tensors have no strides
            return args[0].reshape(args[1])
        if self._owner.lowered and _is_squeeze(n):  # it removes only the dims that are always 1
            dims = [dim for dim, size in _squeezed(n).items() if statically_known_true(size == 1)]
            ones = [dim for dim in _squeezed(n) if args[0].shape[dim] == 1]
            self._owner.kept_a_dim |= dims != ones
            return op.overloadpacket.dims(args[0], dims)
        result = op(*args, **kwargs)
        if "empty" in getattr(op, "__name__", "") and isinstance(result, Tensor):
            storage_bytes(result).fill_(self._owner.garbage)
        return result

    def _block(self, module: fx.GraphModule, operands: Sequence[Any]) -> Any:
        return GraphInterpreter(module, self._owner).run(*operands)

    def _loop(self, test: Any, body: Any, carried: Sequence[Any], others: Sequence[Any]) -> Any:
        run, is_outermost = self._owner, self._owner.iterations_left is None
        if is_outermost:
            run.iterations_left = _MOST_ITERATIONS
        try:
            while pytree.tree_leaves(self._block(test, (*carried, *others)))[0]:
                if not run.iterations_left:
                    raise Inadmissible(f"a loop runs more than {_MOST_ITERATIONS} times")
                run.iterations_left -= 1
                carried = self._block(body, (*carried, *others))
        finally:
            if is_outermost:
                run.iterations_left = None
        return carried


def _admit_regions(maps: Tensor, regions: Tensor) -> None:
    """torchvision reads wherever a region's batch index points, which can end the process."""
    if not ((regions[:, 0] > -1) & (regions[:, 0] < len(maps))).all():
        raise Inadmissible("a region's batch index is out of range")


def _with_python_warnings(call: Callable[[], Any]) -> Any:
    """`torch.ops` prints C++ warnings past Python's filters, except inside a call like `apply_`."""
    results = []
    torch.zeros(1, device="cpu").apply_(lambda zero: results.append(call()) or zero)  # type: ignore[func-returns-value]
    return results[0]


def squeezed_sizes(graph: fx.Graph) -> Iterator[torch.SymInt]:
    """The varying sizes that eager mode would squeeze away if they were 1."""
    for node in filter(_is_squeeze, graph.nodes):
        yield from (size for size in _squeezed(node).values() if isinstance(size, torch.SymInt))


def _is_squeeze(node: fx.Node) -> bool:
    packet = getattr(node.target, "overloadpacket", None)
    return packet in (aten.squeeze, aten.squeeze_, aten.squeeze_copy)


def _squeezed(node: Any) -> dict[int, Any]:
    """The traced size of each dim that a squeeze looks at."""
    shape = node.args[0].meta["val"].shape
    dims = pytree.tree_leaves(node.args[1:]) if node.args[1:] else range(len(shape))
    return {dim: shape[dim] for dim in dims if shape}
