"""Adds a VK00 graph from ExecuTorch's exporter to a method."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np

from delegate.schema.binary.container import VK_DATATYPES, Weights, byte_size
from delegate.schema.binary.flat import Table
from delegate.schema.building import (
    MethodBuilder,
    ValueTable,
    graph_constant,
    graph_dtype,
    relocate,
)
from delegate.schema.content import Bytes, is_zero, read
from delegate.schema.dtypes import DType
from delegate.schema.errors import FormatError
from delegate.schema.executorch.kernels import mutated_positions
from delegate.schema.graph import Argument, Input, Method, Node, NumberInfo, Ref, State, TensorInfo
from delegate.schema.limits import Budget, check_shape

_PREPACK = "et_vk.prepack.default"
# What the exporter may turn a dtype into, inside a graph.
_NARROWED = {
    DType.INT64: DType.INT32,
    DType.FLOAT64: DType.FLOAT32,
    DType.FLOAT32: DType.FLOAT16,
}


class GraphReader(ValueTable):
    """One instance of a graph, with its own state."""

    def __init__(
        self, builder: MethodBuilder, graph: Table, inline: Bytes, weights: Weights, name: str
    ) -> None:
        super().__init__(builder, graph.values, in_graph=True)
        self.graph = graph
        self.inline = inline
        self.weights = weights
        self.name = name
        # The exporter relabels int64 as int32; computing in int64 again keeps results exact.
        self.widen_integers = False
        self.forced_half = any(v.kind == "Tensor" and _is_forced_half(v) for v in self.values)
        if self.forced_half:
            builder.method.precision = "fp16"
        self.bound: dict[int, Argument] = {}
        self.states: set[Ref] = set()
        self.mutated: set[int] = set()  # values that an op changes in place
        self.assigned: set[int] = set()  # values that a call other than prepack writes
        self.prepacked: dict[int, int] = {}
        self._scan()

    def _scan(self) -> None:
        for position, call in enumerate(self.graph.chain):
            self.builder.budget.spend(len(call.args) + 1)
            if not call.args:
                raise FormatError(f"call {position} ({call.name[:80]}) has no output")
            if call.name == _PREPACK and len(call.args) == 2 and self._is_constant(call.args[0]):
                self.prepacked[call.args[1]] = call.args[0]
                continue
            self.assigned.update(self.results(call.args[-1]))
            self.mutated.update(call.args[i] for i in mutated_positions(call.name, len(call.args)))

    def _is_constant(self, index: int) -> bool:
        value = self.at(index)
        return bool(value.kind == "Tensor" and value.constant >= 0)

    def dtype(self, tensor: Table) -> DType:
        """The dtype that the model had, as far as the file shows."""
        dtype = graph_dtype(tensor.datatype)
        is_forced = tensor.constant >= 0 or _is_forced_half(tensor)  # constants have no staging
        if dtype is DType.FLOAT16 and self.forced_half and is_forced:
            return DType.FLOAT32
        return DType.INT64 if dtype is DType.INT32 and self.widen_integers else dtype

    def read_item(self, index: int, value: Table) -> Argument:
        if index in self.bound:
            return self.bound[index]
        if value.kind == "SymInt":
            self.bound[index] = self.builder.new(NumberInfo())
        elif value.kind != "Tensor":
            return super().read_item(index, value)
        elif index in self.prepacked or value.constant >= 0:
            self.bound[index] = self._constant(index, value)
        else:
            self.bound[index] = self.builder.new(TensorInfo(self.dtype(value), value.dims))
        return self.bound[index]

    def _constant(self, index: int, tensor: Table) -> Argument:
        source = self.prepacked.get(index, index)
        is_state = index in self.mutated or (index in self.assigned and source != index)
        if source != index:
            if self.at(source).dims != tensor.dims or source in self.prepacked:
                raise FormatError(f"value {index} does not fit the constant that it is packed from")
            if not is_state:
                return self.builder.cast(self.read(source), self.dtype(tensor))
        stored = self.at(source)
        check_shape(stored.dims)
        stored_dtype, dtype = graph_dtype(stored.datatype), self.dtype(tensor)
        size = byte_size(stored_dtype, stored.dims)
        data = graph_constant(self.graph, self.inline, self.weights, stored, size)
        if not is_state:
            constant = self.builder.new(TensorInfo(stored_dtype, stored.dims, data))
            return constant if index in self.assigned else self.builder.cast(constant, dtype)
        initial = None
        if not is_zero(data):
            array = np.frombuffer(read(data), stored_dtype.numpy).astype(dtype.numpy, copy=False)
            initial = array.view(np.uint8).data
        state = self.builder.new(TensorInfo(dtype, stored.dims, initial))
        self.builder.method.states.append(State(f"{self.name}.{index}", state, state))
        self.states.add(state)
        return state

    def add_nodes(self) -> None:
        for position, call in enumerate(self.graph.chain):
            if call.name == _PREPACK and call.args[-1] in self.prepacked:
                continue
            try:
                args = tuple([self.read(index) for index in call.args[:-1]])
                outputs = tuple([self._output(index) for index in self.results(call.args[-1])])
            except FormatError as error:
                raise relocate(error, f"call {position} ({call.name[:80]})") from None
            name = "aten.alias_copy.default" if call.name == _PREPACK else call.name
            self.builder.add(Node(name, args, outputs))

    def _output(self, index: int) -> Ref:
        output = self.read(index)
        if not isinstance(output, Ref):
            raise FormatError(f"its output, value {index}, has the tag {self.at(index).kind}")
        return output

    def call(
        self, args: Sequence[TensorInfo | None], read_arg: Callable[[int], Argument], inputs: int
    ) -> list[Argument]:
        """Adds the graph's nodes for a delegate call, and returns the call's outputs.

        `args` describes the call's arguments (None: not a tensor); the first `inputs` are read.
        """
        for position, index in zip(self._match_inputs(args[:inputs]), self.graph.inputs):
            self._bind_input(index, read_arg(position))
        self.add_nodes()
        outputs = []
        for info, index in zip(args[inputs:], self._match_outputs(args[inputs:])):
            output = self.read(index)
            if output in self.states:  # a later call must not change what this one returned
                output = self._copy(output)
            outputs.append(self.builder.cast(output, info.dtype) if info else output)
        return outputs

    def _copy(self, value: Argument) -> Ref:
        info = self.builder.tensor(value)
        return self.builder.call(
            "aten.alias_copy.default", (value,), TensorInfo(info.dtype, info.shape)
        )

    def _bind_input(self, index: int, given: Argument) -> None:
        value = self.at(index)
        if index in self.bound or self._is_constant(index):
            raise FormatError(f"the graph's input, value {index}, is a constant or is listed twice")
        if value.kind == "Tensor":
            given = self.builder.cast(given, self.dtype(value))
            self.bound[index] = self._copy(given) if index in self.assigned else given
        elif value.kind == "SymInt":
            if isinstance(self.builder.info(given), TensorInfo):  # a position, before release 1.1
                given = self.builder.call(
                    "aten._local_scalar_dense.default", (given,), NumberInfo()
                )
            self.bound[index] = given

    def fits(self, index: int, outer: TensorInfo | None, exactly: bool = False) -> bool:
        """Whether the container's value could be this value of the graph."""
        value = self.at(index)
        if outer is None:
            return bool(value.kind != "Tensor")
        if value.kind != "Tensor":
            is_position = outer.dtype.is_integer and outer.shape in ((), (1,))
            return value.kind == "SymInt" and is_position and not exactly
        if graph_dtype(value.datatype) not in (outer.dtype, _NARROWED.get(outer.dtype)):
            return False
        if outer.sizes and not exactly:  # the plan and the graph compute bounds separately
            return len(value.dims) == len(outer.shape)
        return bool(value.dims == outer.shape)

    def _match_inputs(self, given: Sequence[TensorInfo | None]) -> list[int]:
        """The call's argument for each input. The exporter drops unused inputs from the graph."""
        wanted = self.graph.inputs
        first, last = _subsequences(
            len(wanted), len(given), lambda i, j, exactly: self.fits(wanted[i], given[j], exactly)
        )
        if first is None:
            raise FormatError(
                f"the graph's inputs {self._describe(wanted)} do not fit "
                f"the call's {_describe(given)}"
            )
        if first != last:
            raise FormatError(
                "the exporter dropped an unused input from the graph, and the file does not say "
                "which: remove the unused input from the model and export it again"
            )
        return first

    def _match_outputs(self, wanted: Sequence[TensorInfo | None]) -> list[int]:
        """The graph's value for each output of the call."""
        given = self.graph.outputs
        _, chosen = _subsequences(
            len(wanted), len(given), lambda i, j, exactly: self.fits(given[j], wanted[i], exactly)
        )
        if chosen is not None:
            extra = set(range(len(given))).difference(chosen)
            if any(self._is_lost_update(given[position]) for position in extra):
                warnings.warn(
                    f"{self.name} updates a buffer, but its exporter did not record which, so "
                    "every call starts from the buffer's initial value. Export it again with the "
                    "partitioner's compile option alias_buffer_mutations=True.",
                    stacklevel=2,
                )
            return [given[position] for position in chosen]
        # The exporter merges outputs that are one value; shapes may still tell them apart.
        self.builder.budget.spend(len(wanted) * len(given))
        options = [
            {i for i in given if self.fits(i, info, True)}
            or {i for i in given if self.fits(i, info)}
            for info in wanted
        ]
        if len(given) >= len(wanted) or not all(options):
            raise FormatError(
                f"the graph's outputs {self._describe(given)} do not fit "
                f"the call's {_describe(wanted)}"
            )
        if any(len(option) > 1 for option in options):
            raise FormatError(
                "the exporter merged equal outputs of the graph, and the file does not say which: "
                "return each value once and export the model again"
            )
        return [option.pop() for option in options]

    def _is_lost_update(self, index: int) -> bool:
        return self.read(index) not in self.states and index not in self.mutated

    def _describe(self, indices: Sequence[int]) -> str:
        values = [self.at(index) for index in indices]
        return _describe(
            [
                TensorInfo(graph_dtype(value.datatype), value.dims)
                if value.kind == "Tensor"
                else None
                for value in values
            ]
        )


def _is_forced_half(tensor: Table) -> bool:
    dtypes = VK_DATATYPES.get(tensor.datatype), VK_DATATYPES.get(tensor.staging_datatype)
    return dtypes == (DType.FLOAT16, DType.FLOAT32)


def _describe(infos: Sequence[TensorInfo | None]) -> str:
    items = [f"{info.dtype}{list(info.shape[:16])}" if info else "scalar" for info in infos[:12]]
    return f"({', '.join(items)}{', ...' if len(infos) > 12 else ''})"


def _subsequences(
    short: int, long: int, fits: Callable[[int, int, bool], bool]
) -> tuple[list[int] | None, list[int] | None]:
    """The earliest and the latest way to place `short` items, in order, among `long` places."""

    def place(items: range, places: range, exactly: bool) -> list[int] | None:
        remaining = iter(places)
        found = [next((j for j in remaining if fits(i, j, exactly)), -1) for i in items]
        return None if -1 in found else sorted(found)

    items, places = range(short), range(long)
    exactly = place(items, places, True) is not None
    return place(items, places, exactly), place(items[::-1], places[::-1], exactly)


def read_bare_graph(graph: Table, inline: Bytes, weights: Weights, budget: Budget) -> Method:
    """A graph with no container. It does not say which sizes vary, so any may."""
    builder = MethodBuilder("forward", budget)
    reader = GraphReader(builder, graph, inline, weights, "forward")
    method = builder.method
    for position, index in enumerate(graph.inputs):
        value = reader.at(index)
        if value.kind == "Tensor" and value.constant < 0:
            sizes = (None,) * len(value.dims)
            reader.bound[index] = builder.new(
                TensorInfo(reader.dtype(value), value.dims, None, sizes)
            )
        method.inputs.append(Input(f"input_{position}", reader.read(index)))
    reader.add_nodes()
    method.outputs = [reader.read(index) for index in graph.outputs]
    return method
