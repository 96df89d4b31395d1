"""What the readers share: a method under construction, and a file's table of values."""

import contextlib
from collections.abc import Iterator, Sequence

from delegate.schema.binary.container import NAMED, VK_DATATYPES, Weights
from delegate.schema.binary.flat import Table
from delegate.schema.content import Bytes
from delegate.schema.dtypes import DType
from delegate.schema.errors import FormatError, UnsupportedError
from delegate.schema.graph import Argument, Arguments, Method, Node, NumberInfo, Ref, TensorInfo
from delegate.schema.limits import (
    MAX_NODES,
    MAX_VALUES,
    Budget,
    check_depth,
    check_shape,
    cut,
    pick,
)


@contextlib.contextmanager
def located(where: str) -> Iterator[None]:
    """Says where in the file an error arose."""
    try:
        yield
    except (FormatError, UnsupportedError) as error:
        raise relocate(error, where) from None


def relocate(error: Exception, where: str) -> Exception:
    return type(error)(f"{where}: {error}")


class MethodBuilder:
    def __init__(self, name: str, budget: Budget) -> None:
        self.method = Method(name, values=[], nodes=[], inputs=[], outputs=[])
        self.budget = budget
        self.nodes = self.method.nodes  # where nodes go now: the method, or a block of it
        self._node_count = 0

    def new(self, info: TensorInfo | NumberInfo) -> Ref:
        values = self.method.values
        if isinstance(info, TensorInfo):
            check_shape(info.shape)
        if len(values) >= MAX_VALUES:
            raise FormatError(f"the method is past the limit of {MAX_VALUES} values")
        values.append(info)
        return Ref(len(values) - 1)

    def info(self, value: Argument) -> TensorInfo | NumberInfo | None:
        return self.method.values[value.id] if isinstance(value, Ref) else None

    def tensor(self, value: Argument) -> TensorInfo:
        info = self.info(value)
        if not isinstance(info, TensorInfo):
            raise FormatError("expected a tensor, found another kind of value")
        return info

    def add(self, node: Node) -> None:
        self._node_count += 1
        if self._node_count > MAX_NODES:
            raise FormatError(f"the method is past the limit of {MAX_NODES} nodes")
        self.budget.spend(8 + len(node.args))
        self.nodes.append(node)

    def call(self, name: str, args: Arguments, result: TensorInfo | NumberInfo) -> Ref:
        output = self.new(result)
        self.add(Node(name, args, (output,)))
        return output

    def cast(self, value: Argument, dtype: DType) -> Argument:
        info = self.tensor(value)
        if info.dtype is dtype:
            return value
        args = (value, dtype, None, None, None, False, None)
        return self.call("aten._to_copy.default", args, TensorInfo(dtype, info.shape))

    @contextlib.contextmanager
    def block(self) -> Iterator[list[Node]]:
        outer, self.nodes = self.nodes, []
        yield self.nodes
        self.nodes = outer


class ValueTable:
    """Turns the values of a plan or of a VK00 graph into arguments."""

    def __init__(self, builder: MethodBuilder, values: Sequence[Table], in_graph: bool) -> None:
        builder.budget.spend(len(values))
        self.builder = builder
        self.values: list[Table] = [wrapper.value for wrapper in values]
        # The kinds of list whose items are indices of values.
        self.indirect = (
            ("ValueList",) if in_graph else ("IntList", "TensorList", "OptionalTensorList")
        )

    def at(self, index: int) -> Table:
        return pick(self.values, index, "value")

    def read(self, index: int, depth: int = 0) -> Argument:
        value = self.at(index)
        if value.kind in self.indirect:
            check_depth(depth, "lists")
            self.builder.budget.spend(len(value.items))
            optional = value.kind == "OptionalTensorList"
            return tuple(
                None if optional and item == -1 else self.read(item, depth + 1)
                for item in value.items
            )
        return self.read_item(index, value)

    def read_item(self, index: int, value: Table) -> Argument:
        """A value that refers to no other. Subclasses add tensors and run-time numbers."""
        if value.kind == "Null":
            return None
        if value.kind.endswith("List"):
            self.builder.budget.spend(len(value.items))
        literal: Argument = value[0]
        return literal

    def results(self, index: int) -> Sequence[int]:
        """The indices of a call's results, given its last argument, which may be a list."""
        value = self.at(index)
        if value.kind in self.indirect:
            self.builder.budget.spend(len(value.items))
            return list(value.items)
        return [index]


def graph_dtype(code: int) -> DType:
    if code not in VK_DATATYPES:
        raise FormatError(f"a tensor has the unknown datatype {code}")
    return VK_DATATYPES[code]


def graph_constant(
    graph: Table, inline: Bytes, weights: Weights, tensor: Table, size: int
) -> Bytes:
    """A constant's bytes. The file may hold more: the whole storage of which it was a view."""
    stored = pick(graph.constants, tensor.constant, "constant")
    if stored.length < size:
        raise FormatError(
            f"constant {tensor.constant} has {stored.length} bytes, "
            f"but its shape {list(tensor.dims)} needs {size}"
        )
    if not size:
        return inline[:0]
    if stored.offset == NAMED:
        return weights.by_key(stored.key, size)
    cut(inline, stored.offset, stored.length, f"constant {tensor.constant}")
    return weights.within(inline, stored.offset, size)
