"""Reads a method of a file that we wrote; see docs/format.md."""

from typing import Any

from delegate.schema.binary.container import SCALAR_TYPES, Container, byte_size
from delegate.schema.binary.flat import Table
from delegate.schema.building import (
    MethodBuilder,
    ValueTable,
    graph_constant,
    graph_dtype,
    located,
    relocate,
)
from delegate.schema.content import Bytes, read, sha256
from delegate.schema.errors import FormatError
from delegate.schema.graph import (
    Argument,
    Block,
    Input,
    Method,
    Node,
    NumberInfo,
    Ref,
    State,
    TensorInfo,
)
from delegate.schema.limits import Budget, check_depth, check_shape, pick
from delegate.schema.native import record
from delegate.schema.native.record import choice, entry, expect
from delegate.schema.trees import are_arguments_of, count_leaves, is_call_tree


def is_ours(container: Container) -> bool:
    return record.RECORD_KEY in container.named or record.CHECKSUM_KEY in container.named


def verified_record(container: Container, verify_weights: bool) -> list[Any]:
    """The record's entry for each plan, once the checksums hold."""
    named = container.named
    if record.RECORD_KEY not in named or record.CHECKSUM_KEY not in named:
        raise FormatError("the file is damaged: its record or its checksum is missing")
    entries = record.load_record(read(container.segments[named[record.RECORD_KEY]]))
    checksum = named[record.CHECKSUM_KEY]
    end = container.segment_base + container.program.segments[checksum].offset
    if sha256(container.content[:end]) != read(container.segments[checksum]):
        raise FormatError(
            f"the file is damaged: the checksum of its graph (bytes 0 to {end}) fails"
        )
    if len(entries) != len(container.program.plans):
        raise FormatError("the record and the container list different numbers of methods")
    for key, index in named.items() if verify_weights else ():
        is_weight = not key.startswith("delegate.")
        if is_weight and sha256(container.segments[index]).hex() != key:
            raise FormatError(
                f"the file is damaged: the checksum of the weights in segment {index} fails"
            )
    return entries


class _NotedValues(ValueTable):
    """The values of a plan or of one of its graphs, with the record's notes on them."""

    def __init__(
        self, reader: "OwnMethodReader", notes: object, graph: tuple[Table, Bytes] | None
    ) -> None:
        super().__init__(reader.builder, (graph[0] if graph else reader.plan).values, bool(graph))
        self.reader = reader
        self.notes = expect(notes, dict, "notes")
        self.graph = graph
        self.known: dict[int, Argument] = {}

    def read_item(self, index: int, value: Table) -> Argument:
        if index in self.known:
            return self.known[index]
        note = expect(self.notes.get(str(index), {}), dict, "note")
        if "block" in note:
            return self.reader.block(entry(note, "block", int))
        if value.kind.endswith("List"):
            return super().read_item(index, value)
        self.known[index] = self._convert(index, value, note)
        return self.known[index]

    def _convert(self, index: int, value: Table, note: dict[str, Any]) -> Argument:
        symbols = self.builder.method.symbols
        if value.kind == "Tensor":
            return self.builder.new(self._tensor(value, note))
        if value.kind == "SymInt" or "number" in note:
            kind = choice(note, "number", ("int", "float", "bool"), "int")
            formula = record.load_formula(note["formula"], symbols) if "formula" in note else None
            return self.builder.new(NumberInfo(kind, formula))
        if "dtype" in note:
            return record.load_dtype(note, "dtype")
        try:
            if "float" in note:
                return float(entry(note, "float", str))
            if "complex" in note:
                return complex(entry(note, "complex", str))
        except ValueError:
            raise FormatError(f"the record's note on value {index} is not a number") from None
        return super().read_item(index, value)

    def _tensor(self, tensor: Table, note: dict[str, Any]) -> TensorInfo:
        container = self.reader.container
        shape = tensor.dims if self.graph else tensor.sizes
        check_shape(shape)
        if "dtype" in note:
            dtype = record.load_dtype(note, "dtype")
        elif self.graph:
            dtype = graph_dtype(tensor.datatype)
        elif tensor.scalar_type in SCALAR_TYPES:
            dtype = SCALAR_TYPES[tensor.scalar_type]
        else:
            raise FormatError(f"a tensor has the unknown scalar type {tensor.scalar_type}")
        data = None
        if not self.graph:
            data = container.tensor_bytes(tensor, byte_size(dtype, shape))
        elif tensor.constant >= 0:
            data = graph_constant(*self.graph, container.weights, tensor, byte_size(dtype, shape))
        wide = "wide" in note and entry(note, "wide", bool)
        if "sizes" not in note:
            return TensorInfo(dtype, shape, data, wide=wide)
        symbols = self.builder.method.symbols
        sizes = tuple(
            None if size is None else record.load_formula(size, symbols)
            for size in entry(note, "sizes", list)
        )
        if len(sizes) != len(shape):
            raise FormatError(f"the record gives {len(sizes)} sizes for the shape {list(shape)}")
        return TensorInfo(dtype, shape, data, sizes, wide)

    def ref(self, index: int) -> Ref:
        value = self.read(index)
        if not isinstance(value, Ref):
            raise FormatError(f"value {index} should be a tensor or a run-time number")
        return value

    def add_call(self, name: str, args: tuple[int, ...], kernel_call: bool) -> None:
        if not args:
            raise FormatError("the call has no output")
        inputs = tuple([self.read(index) for index in args[:-1]])
        outputs = tuple([self.ref(index) for index in self.results(args[-1])])
        self.builder.add(Node(name, inputs, outputs, kernel_call))


class OwnMethodReader:
    def __init__(self, container: Container, plan: Table, notes: object, budget: Budget) -> None:
        self.container = container
        self.plan = plan
        self.notes = expect(notes, dict, "method")
        self.builder = MethodBuilder(plan.name, budget)
        self.values = _NotedValues(self, entry(notes, "values", dict), None)
        self.chains_read: set[int] = set()
        self.depth = 0

    def read(self) -> Method:
        method, notes = self.builder.method, self.notes
        for name, symbol in entry(notes, "symbols", dict).items():
            method.symbols[name] = record.load_symbol(symbol)
        method.guards = [
            record.load_formula(g, method.symbols) for g in entry(notes, "guards", list)
        ]
        method.precision = choice(notes, "precision", ("fp32", "fp16"))
        names = entry(notes, "inputs", list)
        if len(names) != len(self.plan.inputs):
            raise FormatError("the record and the plan list different numbers of inputs")
        floors = entry(notes, "floors", dict, {})
        for position, (name, index) in enumerate(zip(names, self.plan.inputs)):
            floor = entry(floors, str(position), float) if str(position) in floors else None
            name = expect(name, str, "input name")
            method.inputs.append(Input(name, self.values.read(index), floor))
        method.states = [self._state(state) for state in entry(notes, "states", list)]
        method.random_state = record.load_random_state(entry(notes, "random_state", list, []))
        self._read_chain(0)
        method.outputs = [self.values.read(index) for index in self.plan.outputs]
        self._read_trees()
        return method

    def _state(self, note: object) -> State:
        value, update = (self.values.ref(entry(note, key, int)) for key in ("value", "update"))
        self.builder.tensor(value)
        self.builder.tensor(update)
        aliases = tuple(expect(name, str, "alias") for name in entry(note, "aliases", list, []))
        return State(entry(note, "name", str), value, update, aliases)

    def _read_trees(self) -> None:
        method, notes = self.builder.method, self.notes
        method.mutated_inputs = entry(notes, "mutated_inputs", int)
        if not 0 <= method.mutated_inputs <= len(method.outputs):
            raise FormatError("the record lists more mutated inputs than there are outputs")
        if "input_tree" in notes:
            tree = method.input_tree = record.load_tree(notes["input_tree"])
            if not is_call_tree(tree) or count_leaves(tree) != len(method.inputs):
                raise FormatError("the record's nesting of the inputs does not fit them")
            names = [expect(name, str, "argument") for name in entry(notes, "arguments", list, [])]
            if names and not are_arguments_of(tree, names):
                raise FormatError("the record's names of the arguments do not fit them")
            method.arguments = tuple(names)
        if "output_tree" in notes:
            tree = method.output_tree = record.load_tree(notes["output_tree"])
            if count_leaves(tree) != len(method.outputs) - method.mutated_inputs:
                raise FormatError("the record's nesting of the outputs does not fit them")

    def block(self, chain_index: int) -> Block:
        self.depth += 1
        check_depth(4 * self.depth, "blocks and their lists")
        with self.builder.block() as nodes:
            chain = self._read_chain(chain_index)
        inputs = tuple(self.values.ref(index) for index in chain.inputs)
        outputs = tuple(self.values.read(index) for index in chain.outputs)
        self.depth -= 1
        return Block(inputs, tuple(nodes), outputs)

    def _read_chain(self, index: int) -> Table:
        chain = pick(self.plan.chains, index, "chain")
        if index in self.chains_read:
            raise FormatError(f"chain {index} is used twice")
        self.chains_read.add(index)
        for position, wrapper in enumerate(chain.instructions):
            instruction = wrapper.value
            with located(f"instruction {position}"):
                if instruction.kind == "KernelCall":
                    operators = entry(self.notes, "operators", list)
                    note = pick(operators, instruction.operator, "operator")
                    name, on_host = entry(note, "name", str), entry(note, "kernel_call", bool)
                    self.values.add_call(name, instruction.args, on_host)
                elif instruction.kind == "DelegateCall":
                    self._read_delegate(instruction)
                else:
                    raise FormatError(f"our files have no {instruction.kind} instruction")
        return chain

    def _read_delegate(self, call: Table) -> None:
        delegate = pick(self.plan.delegates, call.delegate, "delegate")
        if delegate.backend != record.BACKEND:
            raise FormatError(f"expected the backend {record.BACKEND}, found {delegate.backend!r}")
        graph, inline = self.container.graph(delegate)
        notes = pick(entry(self.notes, "graphs", list), call.delegate, "graph in the record")
        values = _NotedValues(self, notes, (graph, inline))
        boundary = graph.inputs + graph.outputs
        if len(boundary) != len(call.args):
            raise FormatError(f"the graph takes {len(boundary)} values, not {len(call.args)}")
        for inner, outer in zip(boundary, call.args):
            values.at(inner)
            values.known[inner] = self.values.ref(outer)
        for position, node in enumerate(graph.chain):
            try:
                values.add_call(node.name, node.args, kernel_call=False)
            except FormatError as error:
                raise relocate(error, f"call {position} ({node.name[:80]})") from None
