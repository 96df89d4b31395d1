"""Joins the delegates and kernel calls of one of ExecuTorch's plans into one graph."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Literal

from delegate.schema import record
from delegate.schema.building import MethodBuilder, located
from delegate.schema.container import Container
from delegate.schema.dtypes import DType
from delegate.schema.errors import FormatError, UnsupportedError
from delegate.schema.flat import Table
from delegate.schema.graph import (
    Argument,
    Block,
    Input,
    Method,
    Node,
    NumberInfo,
    Ref,
    Symbol,
    TensorInfo,
)
from delegate.schema.kernels import functional_call, mutated_positions
from delegate.schema.limits import Budget, check_depth, pick
from delegate.schema.plan_values import PlanValues
from delegate.schema.trees import count_leaves, input_names, is_call_tree, parse_pytree
from delegate.schema.vk_reader import GraphReader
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
# Enough arithmetic to follow the counter of a map or scan loop.
_FOLDED = {"add": operator.add, "sub": operator.sub, "eq": operator.eq}


def check_backends(program: Table) -> None:
    for plan in program.plans:
        for delegate in plan.delegates:
            backend = delegate.backend[:80]
            if backend == record.BACKEND:
                raise FormatError("the file is damaged: its record is missing")
            if backend != "VulkanBackend":
                name = _OTHER_BACKENDS.get(backend, "another backend")
                raise UnsupportedError(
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
        self.instructions: list[Table] = []
        self.rows: dict[int, list[Argument]] = {}  # of the results that loops are stacking
        self.delegate_calls = 0
        self.input_counts: dict[Table, int] = {}

    def read(self) -> Method:
        method, plan = self.builder.method, self.plan
        given = [self._input(position, index) for position, index in enumerate(plan.inputs)]
        for chain in plan.chains:
            self.instructions = [wrapper.value for wrapper in chain.instructions]
            self._run(0, len(self.instructions), 0)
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

    def _run(self, start: int, end: int, depth: int) -> None:
        position = start
        while position < end:
            instruction = self.instructions[position]
            self.builder.budget.spend(16 + len(getattr(instruction, "args", ())))
            with located(f"instruction {position}"):
                if instruction.kind == "JumpFalse":
                    position = self._jump(position, start, end, depth)
                    continue
                if instruction.kind == "KernelCall":
                    self._kernel(instruction)
                elif instruction.kind == "DelegateCall":
                    self._delegate(instruction)
                elif instruction.kind == "Move":
                    self.values.write(instruction.target, self.values.read(instruction.source))
            position += 1

    def _jump(self, position: int, start: int, end: int, depth: int) -> int:
        """Follows a jump whose condition is known, or reads both branches. Says where to go."""
        jump = self.instructions[position]
        condition, target = self.values.read(jump.condition), int(jump.destination)
        if not start <= target <= end or not isinstance(condition, bool | Ref):
            raise FormatError(f"the jump to {target} has a damaged target or condition")
        if isinstance(condition, bool):
            return position + 1 if condition else target
        if target <= position:
            raise UnsupportedError(
                "a map or scan over a dim that varies is not supported: export with that dim fixed"
            )
        skip = self.instructions[target - 1]
        is_skip = skip.kind == "JumpFalse" and self.values.read(skip.condition) is False
        if not is_skip or not target <= skip.destination <= end:
            raise FormatError("the jumps do not form the two branches of a cond")
        check_depth(4 * (depth + 1), "branches")
        self._cond(condition, [(position + 1, target - 1), (target, skip.destination)], depth + 1)
        return int(skip.destination)

    def _cond(self, condition: Ref, spans: list[tuple[int, int]], depth: int) -> None:
        values, builder = self.values, self.builder
        branches = []
        for start, end in spans:
            values.current = values.current.new_child()
            with builder.block() as nodes:
                self._run(start, end, depth)
            branches.append((nodes, values.current.maps[0]))
            values.current = values.current.parents
        merged = [key for key in branches[0][1] if isinstance(key, int) and key in branches[1][1]]

        operands: dict[Ref, None] = {}
        results = [tuple(assigned[index] for index in merged) for _, assigned in branches]
        for (nodes, _), outputs in zip(branches, results):
            made = {ref for node in nodes for ref in node.outputs}.union(values.constants.values())
            builder.budget.spend(len(made))
            for ref in refs([*(node.args for node in nodes), outputs]):
                info = builder.info(ref)
                stored = isinstance(info, TensorInfo) and info.data is not None
                if ref not in made and (not stored or self._is_state(ref)):
                    operands[ref] = None
        blocks = [
            Block(tuple(operands), tuple(nodes), outputs)
            for (nodes, _), outputs in zip(branches, results)
        ]
        joined = tuple(builder.new(values.describe(index) or NumberInfo()) for index in merged)
        builder.add(Node("cond", (condition, *blocks, tuple(operands)), joined))
        for index, ref in zip(merged, joined):
            values.write(index, ref)

    def _is_state(self, ref: Ref) -> bool:
        states = self.builder.method.states
        self.builder.budget.spend(len(states) + len(self.values.states))
        return ref in self.values.states.values() or any(ref == state.value for state in states)

    def _delegate(self, call: Table) -> None:
        values = self.values
        delegate = pick(self.plan.delegates, call.delegate, "delegate")
        graph, inline = self.container.graph(delegate)
        name = f"{self.plan.name}.delegate_{self.delegate_calls}"
        self.delegate_calls += 1
        reader = GraphReader(self.builder, graph, inline, self.container.weights, name)
        infos = [values.describe(index) for index in call.args]
        dtypes = {info.dtype for info in infos if info}
        narrowed = not any(
            o.key == "downcast_64_bit" and not any(o.value) for o in delegate.options
        )
        reader.widen_integers = narrowed and (DType.INT64 in dtypes or DType.INT32 not in dtypes)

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
            return min(len(graph.inputs), len(args))  # the graph's reader says what does not fit
        given = [i for i, index in enumerate(args, 1) if self.values.has_content(index)]
        return max([count, *given])

    def _kernel(self, call: Table) -> None:
        name, overload = pick(self.plan.operators, call.operator, "operator")
        with located(f"{name[:80]}.{overload[:40]}"):
            if len(call.args) < 2:
                raise FormatError("the call has too few arguments")
            short_name = name.removeprefix("executorch_prim::")
            if short_name == "et_copy_index":
                self._stack_row(call.args)
            elif short_name == "et_view":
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
        values.write(indices[-1], result)
        values.write(indices[0], result, in_place=True)

    def _number(self, name: str, indices: Sequence[int]) -> None:
        values = self.values
        args = tuple(values.read(index) for index in indices[:-1])
        if values.describe(indices[-1]) is not None:
            raise FormatError("the call's result should be a number, not a tensor")
        numbers = [arg for arg in args if type(arg) is int]
        source = values.describe(indices[0])
        result: Argument
        if name in _FOLDED and len(numbers) == len(args) == 2:
            result = _FOLDED[name](*numbers)
            if abs(result) >= 2**63:
                raise FormatError("the call's result does not fit in 64 bits")
        elif name == "sym_size.int" and source and not source.sizes and numbers == [0]:
            result = pick(source.shape, 0, "dim")
        else:
            result = self.builder.call(name, args, NumberInfo(self._kind(name, args)))
        values.write(indices[-1], result)

    def _kind(self, name: str, args: Sequence[Argument]) -> Literal["int", "float", "bool"]:
        if name in _GIVES_BOOL | _GIVES_INT:
            return "bool" if name in _GIVES_BOOL else "int"
        infos = [self.builder.info(arg) or arg for arg in args]
        if infos and isinstance(infos[0], TensorInfo):
            dtype = infos[0].dtype
            return "bool" if dtype is DType.BOOL else "float" if dtype.is_float else "int"
        is_float = any(isinstance(info, float) or info == NumberInfo("float") for info in infos)
        return "float" if is_float or name in _GIVES_FLOAT else "int"

    def _stack_row(self, indices: Sequence[int]) -> None:
        """One step of a map or scan, which is unrolled: the rows are joined after the last."""
        if len(indices) < 3:
            raise FormatError("the call has too few arguments")
        target, row, step = indices[0], self.values.read(indices[1]), self.values.read(indices[2])
        stacked, rows = self.values.tensor_info(target), self.rows.setdefault(target, [])
        if isinstance(step, Ref) or not stacked.shape or step != len(rows):
            raise FormatError("the loop does not fill its result row by row")
        info = TensorInfo(stacked.dtype, (1, *stacked.shape[1:]))
        rows.append(self.builder.call("aten.unsqueeze_copy.default", (row, 0), info))
        if len(rows) == stacked.shape[0]:
            self._call("aten.cat.default", (tuple(self.rows.pop(target)), 0), [target])
