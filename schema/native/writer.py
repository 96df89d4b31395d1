"""Writes methods as a .pte file whose delegates are VK00 graphs; see docs/format.md."""

import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from delegate.schema.binary.container import (
    NAMED,
    SCALAR_TYPES,
    VK_DATATYPES,
    byte_size,
    pack_graph,
)
from delegate.schema.binary.flat import PTE, VK, Schema, Table
from delegate.schema.content import is_zero, read
from delegate.schema.dtypes import DType
from delegate.schema.errors import UnsupportedError
from delegate.schema.graph import Argument, Block, Method, Node, NumberInfo, Ref, TensorInfo
from delegate.schema.native import record
from delegate.schema.native.layout import lay_out
from delegate.schema.walk import leaves, refs

_SCALAR_TYPE_CODES = {dtype: code for code, dtype in SCALAR_TYPES.items()}
_DATATYPE_CODES = {dtype: code for code, dtype in VK_DATATYPES.items()}


def write_methods(methods: Sequence[Method]) -> list[bytes | memoryview]:
    """The file's pieces, in order. Weights are not copied."""
    store = _Store()
    writers = [_PlanWriter(method, store) for method in methods]
    plans = [writer.write() for writer in writers]
    entries = record.dump_record([writer.record_entry() for writer in writers])

    named = {record.RECORD_KEY: memoryview(entries), record.CHECKSUM_KEY: memoryview(bytes(32))}
    graphs = [memoryview(blob) for blob in store.blobs]
    return [piece for piece in lay_out(plans, graphs, named | store.weights) if len(piece)]


class _Store:
    """The graphs and weights of the whole file."""

    def __init__(self) -> None:
        self.blobs: list[bytes] = []
        self.weights: dict[str, memoryview] = {}
        self._keys: dict[int, str] = {}  # by id: the methods keep each view alive

    def add_weight(self, info: TensorInfo) -> str:
        assert info.data is not None
        assert info.data.nbytes == byte_size(info.dtype, info.shape), "the data does not fit"
        if id(info.data) not in self._keys:
            data = read(info.data).cast("B") if info.data.nbytes else memoryview(b"")
            key = self._keys[id(info.data)] = hashlib.sha256(data).hexdigest()
            self.weights.setdefault(key, data)
        return self._keys[id(info.data)]


class _ValueWriter:
    """Builds a table of values, and the record's notes on those that the format cannot state."""

    schema: Schema

    def __init__(self, method: Method, store: _Store) -> None:
        self.method = method
        self.store = store
        self.values: list[Table] = []
        self.notes: dict[int, dict[str, Any]] = {}
        self.indices: dict[Ref, int] = {}
        self._scalars: dict[tuple[type, str], int] = {}

    def append(self, value: Table, **note: Any) -> int:
        if note:
            self.notes[len(self.values)] = note
        self.values.append(self.schema.Value(value))
        return len(self.values) - 1

    def index(self, arg: Argument, any_tag: bool = False) -> int:
        """Where `arg` is in the table. With `any_tag`, 1 and 1.0 may stand for each other."""
        if isinstance(arg, Ref):
            if arg not in self.indices:
                self.indices[arg] = self._append_ref(arg)
            return self.indices[arg]
        if isinstance(arg, tuple):
            return self.append(self.list_value(arg))
        if isinstance(arg, Block):
            return self.append(self.schema.Null(), block=self.add_block(arg))
        key = (type(arg), repr(arg))
        if key not in self._scalars:
            retagged = _retagged(arg) if any_tag else None
            if retagged is not None and (type(retagged), repr(retagged)) in self._scalars:
                return self._scalars[type(retagged), repr(retagged)]
            self._scalars[key] = self._append_scalar(arg)
        return self._scalars[key]

    def call_args(self, node: Node, any_tag: bool = False) -> list[int]:
        results = node.outputs[0] if len(node.outputs) == 1 else node.outputs
        return [*(self.index(arg, any_tag) for arg in node.args), self.index(results)]

    def _append_scalar(self, arg: Argument) -> int:
        schema = self.schema
        if isinstance(arg, bool):
            return self.append(schema.Bool(arg))
        if isinstance(arg, int):
            if not -(2**63) <= arg < 2**63:
                raise UnsupportedError(f"the integer argument {arg} does not fit in 64 bits")
            return self.append(schema.Int(arg))
        if isinstance(arg, float):
            if math.isfinite(arg):
                return self.append(schema.Double(arg))
            # ExecuTorch's tools decode through JSON, which has no NaN or infinity.
            return self.append(schema.Null(), float=str(arg))
        if isinstance(arg, str):
            return self.append(schema.String(arg))
        if isinstance(arg, complex):
            return self.append(schema.Null(), complex=str(arg))
        if isinstance(arg, DType):
            return self.append(schema.Null(), dtype=arg.value)
        if arg is not None:
            raise UnsupportedError(f"a file cannot hold an argument of type {type(arg).__name__}")
        return self.append(schema.Null())

    def _append_ref(self, ref: Ref) -> int:
        info = self.method.values[ref.id]
        note: dict[str, Any] = {}
        if isinstance(info, NumberInfo):
            if info.formula is not None:
                note["formula"] = info.formula
            return self.append(self.number_value(), number=info.kind, **note)
        if max(info.shape, default=0) >= 2**31:
            raise UnsupportedError(f"a file cannot hold the shape {list(info.shape)}")
        if info.sizes is not None:
            note["sizes"] = info.sizes
        if info.wide:
            note["wide"] = True
        value, has_dtype = self.tensor_value(ref, info)
        if not has_dtype:
            note["dtype"] = info.dtype.value
        return self.append(value, **note)

    def number_value(self) -> Table:
        raise NotImplementedError

    def tensor_value(self, ref: Ref, info: TensorInfo) -> tuple[Table, bool]:
        """The table, and whether the format has a code for the dtype."""
        raise NotImplementedError

    def list_value(self, items: tuple[Argument, ...]) -> Table:
        raise NotImplementedError

    def add_block(self, block: Block) -> int:
        raise NotImplementedError


def _retagged(number: Argument) -> int | float | None:
    """An int as a float or a float as an int, if the conversion is exact."""
    if type(number) is int and abs(number) < 2**63 and float(number) == number:
        return float(number)
    if type(number) is float and number.is_integer() and repr(number) != "-0.0":
        return int(number)
    return None


class _GraphWriter(_ValueWriter):
    schema = VK

    def __init__(self, method: Method, store: _Store, states: set[Ref]) -> None:
        super().__init__(method, store)
        self.states = states
        self.constants: list[Table] = []

    def write(self, nodes: list[Node], inputs: list[Ref], outputs: list[Ref]) -> Table:
        input_indices = [self.index(ref) for ref in inputs]
        chain = [
            VK.Call(position, node.name, self.call_args(node, self._ignores_tags(node)))
            for position, node in enumerate(nodes)
        ]
        output_indices = [self.index(ref) for ref in outputs]
        return VK.Graph("0", chain, self.values, input_indices, output_indices, self.constants)

    def _ignores_tags(self, node: Node) -> bool:
        """Whether 1 and 1.0 mean the same to a node, as they do if all its tensors are floats."""
        operands = [self.method.values[ref.id] for ref in refs(node.args)]
        tensors = [info for info in operands if isinstance(info, TensorInfo)]
        results = [self.method.values[ref.id] for ref in node.outputs]
        return (
            node.name.startswith("aten.")
            and bool(tensors)
            and all(isinstance(i, TensorInfo) and i.dtype.is_float for i in (*tensors, *results))
        )

    def number_value(self) -> Table:
        return VK.SymInt()

    def tensor_value(self, ref: Ref, info: TensorInfo) -> tuple[Table, bool]:
        constant = -1
        if info.data is not None and ref not in self.states:
            constant = len(self.constants)
            self.constants.append(VK.Bytes(NAMED, info.data.nbytes, self.store.add_weight(info)))
        code = _DATATYPE_CODES.get(info.dtype, 127)
        return VK.Tensor(code, info.shape, constant, memory_object=-1), code != 127

    def list_value(self, items: tuple[Any, ...]) -> Table:
        kinds = set(map(type, items))
        if kinds == {int} and all(-(2**63) <= item < 2**63 for item in items):
            return VK.IntList(items)
        if kinds == {float} and all(map(math.isfinite, items)):
            return VK.DoubleList(items)
        if kinds == {bool}:
            return VK.BoolList(items)
        return VK.ValueList([self.index(item) for item in items])


class _PlanWriter(_ValueWriter):
    schema = PTE

    def __init__(self, method: Method, store: _Store) -> None:
        super().__init__(method, store)
        self.states = {state.value for state in method.states}
        self.chains: list[Table] = []
        self.operators: dict[tuple[str, bool], int] = {}
        self.delegates: list[Table] = []
        self.graph_notes: list[dict[int, Any]] = []

    def write(self) -> Table:
        method = self.method
        inputs = [self.index(item.value) for item in method.inputs]
        kept = [ref for state in method.states for ref in (state.value, state.update)]
        for ref in kept:
            self.index(ref)
        self._add_chain(inputs, method.nodes, method.outputs, kept)
        operators = []
        for name, _ in self.operators:
            *path, overload = name.split(".") if name.count(".") > 1 else ("delegate", name, "")
            operators.append(PTE.Operator("::".join(path), overload))
        return PTE.Plan(
            method.name,
            PTE.Nesting(),
            self.values,
            inputs,
            self.chains[0].outputs,
            self.chains,
            operators,
            self.delegates,
            arena_sizes=[0],
        )

    def record_entry(self) -> dict[str, Any]:
        method = self.method
        trees = {"input_tree": method.input_tree, "output_tree": method.output_tree}
        floors = {str(i): x.floor for i, x in enumerate(method.inputs) if x.floor is not None}
        return {
            "precision": method.precision,
            **({"floors": floors} if floors else {}),
            "inputs": [item.name for item in method.inputs],
            "mutated_inputs": method.mutated_inputs,
            **{key: record.dump_tree(tree) for key, tree in trees.items() if tree is not None},
            **({"arguments": method.arguments} if method.arguments else {}),
            "symbols": {name: record.dump_symbol(s) for name, s in method.symbols.items()},
            "guards": method.guards,
            "states": [
                {"name": s.name, "value": self.indices[s.value], "update": self.indices[s.update]}
                for s in method.states
            ],
            "operators": [{"name": name, "kernel_call": flag} for name, flag in self.operators],
            "values": self.notes,
            "graphs": self.graph_notes,
        }

    def add_block(self, block: Block) -> int:
        inputs = [self.index(ref) for ref in block.inputs]
        return self._add_chain(inputs, block.nodes, block.outputs, [])

    def _add_chain(
        self, inputs: list[int], nodes: Sequence[Node], outputs: Sequence[Argument], kept: list[Ref]
    ) -> int:
        position = len(self.chains)
        self.chains.append(None)  # the chains of blocks within follow this one
        runs = [(flag, list(run)) for flag, run in itertools.groupby(nodes, _is_instruction)]
        mentions = Counter([*kept, *refs(outputs)])
        for _, run in runs:
            mentions.update({ref for node in run for ref in refs((node.args, node.outputs))})
        instructions = []
        for is_instruction, run in runs:
            if is_instruction:
                instructions += [self._kernel_call(node) for node in run]
            else:
                instructions.append(self._delegate_call(run, mentions))
        results = [self.index(output) for output in outputs]
        self.chains[position] = PTE.Chain(inputs, results, list(map(PTE.Instruction, instructions)))
        return position

    def _kernel_call(self, node: Node) -> Table:
        operator = self.operators.setdefault((node.name, node.kernel_call), len(self.operators))
        return PTE.KernelCall(operator, self.call_args(node))

    def _delegate_call(self, nodes: list[Node], mentions: Counter[Ref]) -> Table:
        inputs: dict[Ref, None] = {}
        written: dict[Ref, None] = {}
        for node in nodes:
            for ref in refs(node.args):
                info = self.method.values[ref.id]
                stored = isinstance(info, TensorInfo) and info.data is not None
                if ref not in written and (ref in self.states or not stored):
                    inputs[ref] = None
            written.update(dict.fromkeys(node.outputs))
        outputs = [ref for ref in written if mentions[ref] > 1]
        graph = _GraphWriter(self.method, self.store, self.states)
        segment = len(self.store.blobs)
        self.store.blobs.append(pack_graph(graph.write(nodes, list(inputs), outputs)))
        self.delegates.append(PTE.Delegate(record.BACKEND, PTE.BlobReference(1, segment)))
        self.graph_notes.append(graph.notes)
        args = [self.index(ref) for ref in (*inputs, *outputs)]
        return PTE.DelegateCall(len(self.delegates) - 1, args)

    def number_value(self) -> Table:
        return PTE.Int()

    def tensor_value(self, ref: Ref, info: TensorInfo) -> tuple[Table, bool]:
        extra = None
        if info.data is not None and not (ref in self.states and is_zero(info.data)):
            extra = PTE.Extra(name=self.store.add_weight(info), external=1)
        tensor = PTE.Tensor(
            _SCALAR_TYPE_CODES.get(info.dtype, 0),
            sizes=info.shape,
            dim_order=range(len(info.shape)),
            dynamism=int(info.sizes is not None),
            extra=extra,
        )
        return tensor, info.dtype in _SCALAR_TYPE_CODES

    def list_value(self, items: tuple[Argument, ...]) -> Table:
        indices = [self.index(item) for item in items]
        kinds = {self.values[index].value.kind for index in indices}
        if kinds == {"Tensor"}:
            return PTE.TensorList(indices)
        return PTE.OptionalTensorList(indices) if "Tensor" in kinds else PTE.IntList(indices)


def _is_instruction(node: Node) -> bool:
    """Control flow stays in the container, since a VK00 graph has no place for a block."""
    return node.kernel_call or any(isinstance(arg, Block) for arg in leaves(node.args))
