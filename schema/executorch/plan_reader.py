"""Joins the delegates and kernel calls of one of ExecuTorch's plans into one graph."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

from delegate.schema.binary.container import Container
from delegate.schema.binary.flat import Table
from delegate.schema.building import MethodBuilder, located
from delegate.schema.dtypes import DType
from delegate.schema.errors import FormatError, OtherBackend
from delegate.schema.executorch.kernels import functional_call, mutated_positions
from delegate.schema.executorch.plan_jumps import Jumps
from delegate.schema.executorch.plan_values import PlanValues
from delegate.schema.executorch.vk_reader import GraphReader
from delegate.schema.graph import (
    Argument,
    Input,
    Method,
    Node,
    NumberInfo,
    Ref,
    Symbol,
    TensorInfo,
)
from delegate.schema.limits import Budget, pick
from delegate.schema.native import record
from delegate.schema.trees import count_leaves, input_names, is_call_tree, parse_pytree
from delegate.schema.walk import refs

_OTHER_BACKENDS = {"XnnpackBackend": "XNNPACK", "CoreMLBackend": "Core ML", "QnnBackend": "QNN"}
_NUMBER_KERNELS = {
    "aten::sym_size": "sym_size.int",
    "aten::sym_numel": "aten.sym_numel.default",
    "aten::_local_scalar_dense": "aten._local_scalar_dense.default",
}
_GIVES_BOOL = {"eq", "ne", "gt", "lt", "ge", "le", "sym_not"}
_GIVES_FLOAT = {"truediv", "sym_float"}
_GIVES_INT = {"ceil", "round", "trunc", "sym_int", "sym_size.int", "aten.sym_numel.default"}


def check_backends(program: Table) -> None:
    for plan in program.plans:
        for delegate in plan.delegates:
            backend = delegate.backend[:80]
            if backend == record.BACKEND:
                raise FormatError("the file is damaged: its record is missing")
            if backend != "VulkanBackend":
                name = _OTHER_BACKENDS.get(backend, "another backend")
                raise OtherBackend(
                    f"the file was exported for {name} ({backend!r}), "
                    "whose data only that backend can read. Export the model again "
                    "with delegate.export.export, or with ExecuTorch's VulkanPartitioner, "
                    "WebGPUPartitioner or no partitioner."
                )


class PlanReader:
    def __init__(self, container: Container, plan: Table, budget: Budget) -> None:
        self.container = container
        self.plan = plan
        self.builder = MethodBuilder(plan.name, budget)
        self.values = PlanValues(self.builder, container, plan)
        self.delegate_calls = 0
        self.input_counts: dict[Table, int] = {}

    def read(self) -> Method:
        method, plan = self.builder.method, self.plan
        given = [self._input(position, index) for position, index in enumerate(plan.inputs)]
        for chain in plan.chains:
            Jumps(self.values, chain, self._execute).run(0, len(chain.instructions))
        with located("outputs"):
            method.outputs = [self.values.read(index) for index in plan.outputs]
        self.values.finish_states()

        input_tree, output_tree = map(parse_pytree, plan.nesting or ("", ""))
        if input_tree and is_call_tree(input_tree) and count_leaves(input_tree) == len(given):
            method.input_tree = input_tree
        if output_tree and count_leaves(output_tree) <= len(method.outputs):
            method.output_tree = output_tree
            method.mutated_inputs = len(method.outputs) - count_leaves(output_tree)

        # A SymInt input is written as an Int or a Null; one that nothing reads was baked in.
        used = set(refs([*(node.args for node in method.nodes), *method.outputs]))
        for name, index, value in zip(
            input_names(method.input_tree, len(given)), plan.inputs, given
        ):
            stored = self.values.at(index)
            if stored.kind in ("Int", "Null") and value not in used:
                value = stored.value if stored.kind == "Int" else None
            method.inputs.append(Input(name, value))
        return method

    def _input(self, position: int, index: int) -> Argument:
        value, info = self.values.at(index), self.values.describe(index)
        if info is None and value.kind not in ("Int", "Null"):
            if value.kind.endswith("List"):
                raise FormatError(f"input {position} is a list")
            self.values.write(index, value.value)
            return self.values.read(index)
        if info is not None and value.dynamism == 2:
            names = tuple(f"input_{position}_dim_{dim}" for dim in range(len(info.shape)))
            symbols = (Symbol(0, None, size) for size in info.shape)
            self.builder.method.symbols.update(zip(names, symbols))
            info = dataclasses.replace(info, sizes=names)
        ref = self.builder.new(info or NumberInfo())
        self.values.write(index, ref)
        return ref

    def _execute(self, instruction: Table) -> None:
        if instruction.kind == "KernelCall":
            self._kernel(instruction)
        elif instruction.kind == "DelegateCall":
            self._delegate(instruction)
        elif instruction.kind == "Move":
            self.values.write(instruction.target, self.values.read(instruction.source))

    def _delegate(self, call: Table) -> None:
        values = self.values
        delegate = pick(self.plan.delegates, call.delegate, "delegate")
        graph, inline = self.container.graph(delegate)
        name = f"{self.plan.name}.delegate_{self.delegate_calls}"
        self.delegate_calls += 1
        reader = GraphReader(self.builder, graph, inline, self.container.weights, name)
        infos = [values.describe(index) for index in call.args]
        dtypes = {info.dtype for info in infos if info}
        downcasts = not any(
            o.key == "downcast_64_bit" and not any(o.value) for o in delegate.options
        )
        reader.widen_integers = downcasts and (DType.INT64 in dtypes or DType.INT32 not in dtypes)

        if call not in self.input_counts:  # in a loop's next step, the outputs have content too
            self.input_counts[call] = self._count_inputs(call.args, infos, reader)
        inputs = self.input_counts[call]
        results = reader.call(infos, lambda position: values.read(call.args[position]), inputs)
        changed = [values.address(index) for index in call.args[:inputs]]
        for index, result in zip(call.args[inputs:], results):
            values.write(index, result, in_place=values.address(index) in changed)

    def _count_inputs(
        self, args: Sequence[int], infos: list[TensorInfo | None], reader: GraphReader
    ) -> int:
        """A call does not say where its outputs start, and its graph may lack unused inputs."""
        graph = reader.graph
        count = 0
        for index in graph.inputs:
            while count < len(args) and not reader.fits(index, infos[count]):
                count += 1
            count += 1
        if count > len(args):
            return min(len(graph.inputs), len(args))  # `GraphReader` reports the mismatch
        given = [i for i, index in enumerate(args, 1) if self.values.has_content(index)]
        return max([count, *given])

    def _kernel(self, call: Table) -> None:
        name, overload = pick(self.plan.operators, call.operator, "operator")
        with located(f"{name[:80]}.{overload[:40]}"):
            if len(call.args) < 2:
                raise FormatError("the call has too few arguments")
            short_name = name.removeprefix("executorch_prim::")
            if short_name == "et_view":
                args = tuple(self.values.read(index) for index in call.args[:-1])
                self._call("aten.view_copy.default", args, call.args[-1:])
            elif short_name != name or name in _NUMBER_KERNELS:
                self._number(_NUMBER_KERNELS.get(name, short_name), call.args)
            elif name == "aten::copy_":
                self._copy(call.args)
            elif name.endswith("_") and not name.endswith("__") and "out" not in overload:
                args = tuple(self.values.read(index) for index in call.args[:-1])
                name, args = functional_call(name[:-1], overload, args, None)
                (result,) = self._call(name, args, call.args[-1:])
                self.values.write(call.args[0], result, in_place=True)
            else:
                self._out_variant(name, overload, call.args)

    def _call(self, name: str, args: tuple[Argument, ...], outs: Sequence[int]) -> tuple[Ref, ...]:
        outputs = tuple(self.builder.new(self.values.tensor_info(index)) for index in outs)
        self.builder.add(Node(name, args, outputs, kernel_call=True))
        for index, ref in zip(outs, outputs):
            self.values.write(index, ref)
        return outputs

    def _out_variant(self, name: str, overload: str, indices: Sequence[int]) -> None:
        values = self.values
        outs, rest = values.results(indices[-1]), indices[:-1]
        if values.at(rest[-1]).kind == "TensorList" and values.results(rest[-1]) == outs:
            rest = rest[:-1]
        elif outs and list(rest[-len(outs) :]) == outs:
            rest = rest[: -len(outs)]
        elif values.at(indices[-1]).kind != "TensorList":  # a list of outs may not be repeated
            raise FormatError("the call does not end with its out tensors and its result")
        args = tuple(values.read(index) for index in rest)
        dtype = values.tensor_info(outs[0]).dtype if outs else None
        name, args = functional_call(name, overload, args, dtype)
        for position in mutated_positions(name, len(rest)):
            values.write(rest[position], args[position], in_place=True)
        self._call(name, args, outs)

    def _copy(self, indices: Sequence[int]) -> None:
        values, builder = self.values, self.builder
        target, source = values.tensor_info(indices[0]), values.read(indices[1])
        if builder.tensor(source).shape == target.shape or target.sizes:
            result = builder.cast(source, target.dtype)
        else:
            args = (values.read(indices[0]), source, False)
            result = builder.call("aten.copy.default", args, target)
        for index in (indices[0], indices[-1]):
            values.write(index, result, in_place=True)

    def _number(self, name: str, indices: Sequence[int]) -> None:
        values = self.values
        args = tuple(values.read(index) for index in indices[:-1])
        if values.describe(indices[-1]) is not None:
            raise FormatError("the call's result should be a number, not a tensor")
        values.write(indices[-1], self.builder.call(name, args, NumberInfo(self._kind(name, args))))

    def _kind(self, name: str, args: Sequence[Argument]) -> Literal["int", "float", "bool"]:
        if name in _GIVES_BOOL | _GIVES_INT:
            return "bool" if name in _GIVES_BOOL else "int"
        infos = [self.builder.info(arg) or arg for arg in args]
        if infos and isinstance(infos[0], TensorInfo):
            dtype = infos[0].dtype
            return "bool" if dtype is DType.BOOL else "float" if dtype.is_float else "int"
        is_float = any(isinstance(info, float) or info == NumberInfo("float") for info in infos)
        return "float" if is_float or name in _GIVES_FLOAT else "int"
