"""Turns a functional `ExportedProgram` into a `Method`."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from delegate.export.half_range import Ranges
from delegate.export.lowering import strides
from delegate.export.lowering.arithmetic import Arithmetic, Kind
from delegate.export.lowering.symbols import Refused, Symbols
from delegate.export.lowering.trees import input_names, tree_of
from delegate.export.names import (
    ANNOTATIONS,
    IDENTITIES,
    NUMBER_OPS,
    TORCH_FOLDER,
    aten,
    dtype_of,
    op_name,
)
from delegate.export.quantization.layers import already_packed, as_layer, emit_layer
from delegate.export.weights import Packed, Weights, constant, identity, stored_tensor
from delegate.schema.dtypes import DType
from delegate.schema.errors import UnsupportedError
from delegate.schema.graph import (
    Argument,
    Arguments,
    Block,
    Input,
    Method,
    Node,
    NumberInfo,
    Ref,
    State,
    TensorInfo,
    Tree,
)

_CONTROL_FLOW = {
    torch.ops.higher_order.cond: "cond",
    torch.ops.higher_order.while_loop: "while_loop",
}
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_MEASURES = (aten.sym_numel.default, aten.sym_stride.int, aten.sym_storage_offset.default)
_PLACEMENT_TYPES = ("Layout", "Device", "MemoryFormat")
# ScalarType's numbers, as they appear in the defaults of schemas.
_DEFAULT_DTYPES = {4: DType.INT64, 6: DType.FLOAT32}


@dataclasses.dataclass
class _Parameter:
    """A parameter, stored at its first use as floats: a layer may take it quantized instead."""

    tensor: torch.Tensor


@dataclasses.dataclass
class _Folded:
    """A folded constant, stored at its first use: most only feed other folded constants."""

    tensor: torch.Tensor


@dataclasses.dataclass
class _Scope:
    """A graph being converted: the nodes emitted, and our value for each fx node."""

    nodes: list[Node]
    values: dict[fx.Node, Any] = dataclasses.field(default_factory=dict)
    callers: tuple[fx.Node, ...] = ()  # the calls that this graph is an expansion of


class Converter:
    """Builds `method`, with every tensor op marked as a kernel call."""

    def __init__(
        self,
        name: str,
        program: ExportedProgram,
        weights: Weights,
        expansions: Mapping[fx.Node, fx.Graph],
        folded: Mapping[fx.Node, Any],
        ranges: Ranges,
        refused: Refused | None,
    ) -> None:
        """A node in `expansions` is replaced by that graph, and one in `folded` by that value."""
        self._folded, self._ranges = folded, ranges
        self._program, self._weights, self._expansions = program, weights, expansions
        self._symbols = Symbols(program, refused)
        self._constants: dict[Hashable, Ref] = {}
        self._states: dict[str, State] = {}
        # For each kernel call: the fx nodes that were expanded to reach it, outermost first.
        self.origins: dict[Node, tuple[fx.Node, ...]] = {}
        self.method = Method(
            name, [], [], [], [], symbols=self._symbols.table, precision=weights.precision
        )

        scope = _Scope(self.method.nodes)
        operands = self._add_inputs()
        scope.values.update(zip(program.graph.find_nodes(op="placeholder"), operands))
        self._add_guards(scope)
        self._add_outputs(self._run(program.graph, operands, scope))
        self.method.states = list(self._states.values())

    def _add_inputs(self) -> list[Any]:
        program = self._program
        placeholders = program.graph.find_nodes(op="placeholder")
        operands: list[Any] = []
        given: dict[str, Argument] = {}
        written = {spec.target for spec in program.graph_signature.output_specs}
        for node, spec in zip(placeholders, program.graph_signature.input_specs):
            if spec.kind == InputKind.USER_INPUT:
                traced = getattr(spec.arg, "value", node.meta.get("val"))
                is_fixed = not isinstance(traced, (torch.Tensor, *_SYMBOLIC))
                given[node.name] = self._literal(traced) if is_fixed else self._result(traced)
                operands.append(given[node.name])
            elif spec.kind in (InputKind.TOKEN, InputKind.CUSTOM_OBJ):
                raise UnsupportedError(
                    "ops with side effects and script objects cannot be exported"
                )
            elif node.users or spec.target in written:
                tensor = stored_tensor(program, str(spec.target))
                is_weight = spec.kind == InputKind.PARAMETER and not self._weights.state_name(
                    tensor
                )
                operands.append(_Parameter(tensor) if is_weight else self._stored(tensor))
            else:
                operands.append(None)
        names = input_names(program, list(given))
        floors = {node.name: floor for node, floor in self._ranges.floors.items()}
        self.method.inputs = [*map(Input, names, given.values(), map(floors.get, given))]
        self.method.input_tree = tree_of(program.call_spec.in_spec)
        return operands

    def _add_guards(self, scope: _Scope) -> None:
        for assumption in self._symbols.assumptions():
            formula = self._symbols.formula(assumption)
            if formula is not None:
                self.method.guards.append(formula)
            else:
                holds = self._arithmetic(scope).compute(assumption)
                message = "the inputs' sizes break an assumption that was made at export"
                scope.nodes.append(Node("aten._assert_scalar.default", (holds, message), ()))
        self.method.guards.sort(key=repr)

    def _add_outputs(self, results: Sequence[Any]) -> None:
        mutated, returned = [], []
        for spec, result in zip(self._program.graph_signature.output_specs, results):
            if spec.kind == OutputKind.USER_OUTPUT:
                returned.append(result)
            elif spec.kind == OutputKind.USER_INPUT_MUTATION:
                mutated.append(result)
            elif spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
                name = self._weights.state_name(stored_tensor(self._program, str(spec.target)))
                state = self._states[str(name)]
                self._states[state.name] = dataclasses.replace(state, update=result)
            else:
                raise UnsupportedError(f"outputs of the kind {spec.kind.name} cannot be exported")
        self.method.outputs = mutated + returned
        self.method.mutated_inputs = len(mutated)
        spec = self._program.call_spec.out_spec
        self.method.output_tree = tree_of(spec) if spec else Tree("leaf")

    def _run(self, graph: fx.Graph, operands: Sequence[Any], scope: _Scope) -> Any:
        scope.values.update(zip(graph.find_nodes(op="placeholder"), operands))
        for node in graph.nodes:
            if node.op == "call_function":
                scope.values[node] = self._call(node, scope)
            elif node.op == "get_attr":
                found = operator.attrgetter(node.target)(graph.owning_module)
                is_tensor = isinstance(found, torch.Tensor)
                scope.values[node] = self._stored(found) if is_tensor else self._block(found.graph)
        return self._argument(graph.output_node().args[0], scope)

    def _block(self, graph: fx.Graph) -> Block:
        scope = _Scope([])
        inputs = [self._result(node.meta["val"]) for node in graph.find_nodes(op="placeholder")]
        results = self._run(graph, inputs, scope)
        return Block(tuple(inputs), tuple(scope.nodes), tuple(pytree.tree_leaves(results)))

    def _call(self, node: fx.Node, scope: _Scope) -> Any:
        op, traced = node.target, node.meta.get("val")
        if op in ANNOTATIONS:
            return None
        if node in self._folded:
            return pytree.tree_map_only(torch.Tensor, _Folded, self._folded[node])
        if op is operator.getitem:
            sequence, index = self._argument(node.args, scope)
            return sequence[index]
        if op in IDENTITIES:
            return self._argument(node.args[0], scope)
        if quantized := self._quantized(node, scope):
            return quantized
        if node in self._expansions:
            operands = [scope.values[source] for source in node.all_input_nodes]
            inner = _Scope(scope.nodes, callers=(*scope.callers, node))
            return self._run(self._expansions[node], operands, inner)

        if op in NUMBER_OPS or op in _CONTROL_FLOW:
            name = NUMBER_OPS.get(op) or _CONTROL_FLOW[op]
            return self._emit(name, self._argument(node.args, scope), traced, node, scope)
        if isinstance(traced, _SYMBOLIC) and (not isinstance(op, OpOverload) or op in _MEASURES):
            return self._argument(traced, scope)
        if not isinstance(op, OpOverload):
            raise UnsupportedError(f"{getattr(op, '__name__', op)} cannot be exported{where(node)}")
        if op in strides.READERS or op is strides.WRITER:
            return self._strided(op, node, scope)
        args = self._schema_arguments(op, node, scope)
        return self._emit(op_name(op), args, traced if op._schema.returns else (), node, scope)

    def _emit(self, name: str, args: Arguments, traced: Any, node: fx.Node, scope: _Scope) -> Any:
        result = self._result(traced)
        may_fall_back = isinstance(node.target, OpOverload) and node.target not in NUMBER_OPS
        scope.nodes.append(Node(name, args, tuple(pytree.tree_leaves(result)), may_fall_back))
        if (*scope.callers, node)[0] in self._ranges.wide:
            for ref in scope.nodes[-1].outputs:
                if isinstance(info := self.method.values[ref.id], TensorInfo):
                    self.method.values[ref.id] = dataclasses.replace(info, wide=True)
        if may_fall_back:
            self.origins[scope.nodes[-1]] = (*scope.callers, node)
        return result

    def _quantized(self, node: fx.Node, scope: _Scope) -> Ref | Packed | None:
        def value_of(source: Any) -> Any:
            found = scope.values.get(source) if isinstance(source, fx.Node) else None
            return found.tensor if isinstance(found, _Parameter) else found

        layer = as_layer(node)
        if layer is None:
            return already_packed(node, value_of, self._weights)
        weight = value_of(layer.weight)
        packed = weight if isinstance(weight, Packed) else None
        if isinstance(weight, torch.Tensor):
            packed = self._weights.packed(weight.t() if layer.is_transposed else weight)
        if packed is None:
            return None
        operand, bias = self._argument((layer.operand, layer.bias), scope)
        emit = functools.partial(self._emit, node=node, scope=scope)
        layer = layer._replace(operand=operand, bias=bias)
        return emit_layer(layer, packed, node.meta["val"], self._stored, emit)

    def _strided(self, op: OpOverload, node: fx.Node, scope: _Scope) -> Ref:
        """Applies an `as_strided` op to the view's base tensor, permuted into memory order."""
        source: Any = node.args[0]
        base = source if op is strides.WRITER else strides.owner(source)
        viewed, stored = source.meta["val"], base.meta["val"]
        if viewed.dtype != stored.dtype:
            base, stored = source, viewed
        order = strides.memory_order(stored)
        if order is None:
            raise UnsupportedError(f"{op} on memory with gaps cannot be exported{where(node)}")
        _, *args, offset = self._schema_arguments(op, node, scope)
        if offset is None:
            offset = self._argument(viewed.storage_offset() - stored.storage_offset(), scope)
        elif stored.storage_offset() != 0:
            start = self._argument(stored.storage_offset(), scope)
            offset = self._number(scope, "sub", "int", offset, start)

        def permute(value: Ref, dims: tuple[int, ...], result: torch.Tensor) -> Ref:
            if list(dims) == sorted(dims):
                return value
            return self._emit("aten.permute_copy.default", (value, dims), result, node, scope)

        ordered = stored.permute(order)
        memory = permute(self._argument(base, scope), order, ordered)
        if op is not strides.WRITER:
            return self._emit(op_name(op), (memory, *args, offset), node.meta["val"], node, scope)
        written = self._emit(op_name(op), (memory, *args, offset), ordered, node, scope)
        return permute(written, tuple(map(order.index, range(len(order)))), stored)

    def _schema_arguments(self, op: OpOverload, node: fx.Node, scope: _Scope) -> tuple[Any, ...]:
        args: list[Argument] = []
        for position, declared in enumerate(op._schema.arguments):
            type_name = str(declared.real_type).removeprefix("Optional[").removesuffix("]")
            if position < len(node.args):
                value = node.args[position]
            else:
                value = node.kwargs.get(declared.name, declared.default_value)
            if type_name in _PLACEMENT_TYPES:
                args.append(None)
            elif type_name == "ScalarType" and isinstance(value, int):
                args.append(_DEFAULT_DTYPES[value])
            else:
                args.append(self._argument(value, scope))
        return tuple(args)

    def _argument(self, value: Any, scope: _Scope) -> Any:
        if isinstance(value, fx.Node):
            found = scope.values[value]
            if isinstance(found, _Folded):
                return self._stored(found.tensor)
            return self._stored(found.tensor, True) if isinstance(found, _Parameter) else found
        if isinstance(value, list | tuple):
            return tuple(self._argument(item, scope) for item in value)
        if isinstance(value, _SYMBOLIC):
            return self._arithmetic(scope).compute(value.node.expr)
        return self._literal(value)

    def _literal(self, value: Any) -> Argument:
        if isinstance(value, torch.dtype):
            return dtype_of(value)
        if not isinstance(value, bool | int | float | complex | str | None):
            raise UnsupportedError(f"a value of type {type(value).__name__} cannot be exported")
        return value

    def _result(self, traced: Any) -> Any:
        """New values like the traced ones, nested as they are."""
        if isinstance(traced, list | tuple):
            return tuple(self._result(item) for item in traced)
        if traced is None:  # an optional result that was not asked for
            return self._add(TensorInfo(DType.FLOAT32, (0,)))
        if isinstance(traced, torch.Tensor):
            if traced.layout != torch.strided:
                raise UnsupportedError(f"tensors of layout {traced.layout} cannot be exported")
            shape, sizes = self._symbols.shape(traced.shape)
            return self._add(TensorInfo(dtype_of(traced.dtype), shape, sizes=sizes))
        if isinstance(traced, bool | torch.SymBool):
            return self._add(NumberInfo("bool"))
        if isinstance(traced, int | torch.SymInt):
            return self._add(NumberInfo("int", self._symbols.size(traced)[1]))
        return self._add(NumberInfo("float"))

    def _stored(self, tensor: torch.Tensor, is_parameter: bool = False) -> Ref:
        key = identity(tensor)
        if key in self._constants:
            return self._constants[key]
        may_halve = is_parameter and key not in self._ranges.exact
        if name := self._weights.state_name(tensor):
            info = constant(tensor)
            is_zero = not tensor.any() and not (info.dtype.is_float and tensor.signbit().any())
            ref = self._add(dataclasses.replace(info, data=None) if is_zero else info)
            self._states[name] = State(name, ref, ref)
        elif may_halve and (half := self._weights.halved(tensor)):
            args = (self._add(half), DType.FLOAT32, None, None, None, False, None)
            ref = self._add(TensorInfo(DType.FLOAT32, half.shape))
            self.method.nodes.append(Node("aten._to_copy.default", args, (ref,)))
        else:
            ref = self._add(constant(tensor))
        self._constants[key] = ref
        return ref

    def _arithmetic(self, scope: _Scope) -> Arithmetic:
        known = [(node.meta.get("val"), value) for node, value in scope.values.items()]
        return Arithmetic(known, functools.partial(self._number, scope))

    def _number(self, scope: _Scope, name: str, kind: Kind, *args: Argument) -> Ref:
        result = self._add(NumberInfo(kind))
        scope.nodes.append(Node(name, args, (result,)))
        return result

    def _add(self, info: TensorInfo | NumberInfo) -> Ref:
        self.method.values.append(info)
        return Ref(len(self.method.values) - 1)


def where(node: fx.Node) -> str:
    """The line of the user's model that a node came from, as the end of a message."""
    frames = node.meta.get("stack_trace", "").split('File "')[1:]
    own = [frame for frame in frames if not frame.startswith(TORCH_FOLDER)] or frames
    if not own:
        return ""
    place, _, source = own[-1].partition("\n")
    path, _, rest = place.partition('", line ')
    code = source.strip().partition("\n")[0]
    return f" (at {path}:{rest.partition(',')[0]}{code and ': '}{code})"
