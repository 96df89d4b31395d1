"""The text form of each stage: a method, a graph, a schedule and a plan.

docs/architecture.md explains the notation. It is for people and tests; nothing reads it back.
"""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from delegate.compiler.frontend.formulas import describe
from delegate.compiler.ir import expressions
from delegate.compiler.ir.expressions import Apply, FusedExpr, Load, Produced, Storage, Uniform
from delegate.compiler.ir.graph import Graph, in_order
from delegate.compiler.ir.host import Repeat
from delegate.compiler.ir.plan import Dispatch, Plan
from delegate.compiler.ir.schedule import HostStep, Job, Schedule, Step
from delegate.ops.ir.layout import Runs
from delegate.ops.ir.primitives import Fill, Pointwise, Stored
from delegate.ops.ir.tensor import Primitive, Tensor
from delegate.schema.graph import Block, Method, Node, Ref, TensorInfo

Form: TypeAlias = Graph | Schedule | Plan


def text_of(form: Method | Form) -> str:
    match form:
        case Method():
            lines = _method(form)
        case Graph():
            lines = _graph(form)
        case Schedule():
            lines = _Memory().schedule(form)
        case Plan():
            lines = _Memory().plan(form)
    return "".join(f"{line}\n" for line in lines)


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _method(method: Method) -> Iterator[str]:
    def typed(ref: Ref) -> str:
        info = method.values[ref.id]
        if not isinstance(info, TensorInfo):
            return f"%{ref.id}: {info.kind}"
        pairs = zip(info.sizes or info.shape, info.shape)
        sizes = (f"<={bound}" if size is None else describe(size) for size, bound in pairs)
        return f"%{ref.id}: {info.dtype}[{_listed(sizes)}]"

    def argument(arg: Any) -> str:
        if isinstance(arg, tuple):
            return f"[{_listed(map(argument, arg))}]"
        if isinstance(arg, Ref | Block):
            return f"%{arg.id}" if isinstance(arg, Ref) else "block"
        return repr(arg) if isinstance(arg, str) else str(arg)

    def nodes(some: Sequence[Node]) -> Iterator[str]:
        for node in some:
            call = f"{node.name}({_listed(map(argument, node.args))})"
            yield f"{_listed(map(typed, node.outputs)) or '_'} = {call}"
            for block in (arg for arg in node.args if isinstance(arg, Block)):
                yield f"  block({_listed(map(typed, block.inputs))}):"
                body = [*nodes(block.nodes), f"return {_listed(map(argument, block.outputs))}"]
                yield from _indented(_indented(body))

    states = {state.value.id for state in method.states}
    for item in method.inputs:
        value = typed(item.value) if isinstance(item.value, Ref) else argument(item.value)
        yield f"{value} = input {item.name}"
    for number, info in enumerate(method.values):
        if isinstance(info, TensorInfo) and info.data is not None and number not in states:
            yield f"{typed(Ref(number))} = weight"
    yield from (f"{typed(state.value)} = state {state.name}" for state in method.states)
    yield from nodes(method.nodes)
    yield from (f"state {state.name} = %{state.update.id}" for state in method.states)
    yield f"return {_listed(map(argument, method.outputs))}"


def _operation(primitive: Primitive, operands: Iterable[str]) -> str:
    """As in `permute(%1, order=(1, 0))`. Attributes at their defaults are left out."""
    match primitive:
        case Stored():
            return "weight" if primitive.role == "weight" else f"{primitive.role} {primitive.name}"
        case Fill():
            return f"fill({primitive.text})"
        case Pointwise():
            return f"{primitive.name or '{' + primitive.code + '}'}({_listed(operands)})"
    values = ((field, getattr(primitive, field.name)) for field in dataclasses.fields(primitive))
    attributes = [f"{field.name}={value}" for field, value in values if value != field.default]
    name = re.sub(r"(?<=.)(?=[A-Z])", "_", type(primitive).__name__).lower()
    return f"{name}({_listed([*operands, *attributes])})"


def _graph(graph: Graph) -> Iterator[str]:
    names: dict[Tensor, str] = {}

    def define(x: Tensor) -> str:
        names[x] = f"%{len(names)}"
        return f"{names[x]}: {x!r}"

    def computed(roots: Sequence[Tensor]) -> Iterator[str]:
        for x in in_order(roots, names):
            operation = _operation(x.primitive, [names[arg] for arg in x.args])
            has_source = x.source and not isinstance(x.primitive, Stored)
            yield f"{define(x)} = {operation}" + f"  # {x.source}" * bool(has_source)

    for call, tensors in graph.calls:
        yield from computed(tensors)
        operands = _listed([*map(names.get, tensors), *call.numbers])
        results = _listed(define(x) if isinstance(x, Tensor) else x for x in call.results)
        if not isinstance(loop := call.function, Repeat):
            yield f"{results} = on_host({operands})  # {call.source}"
            continue
        yield f"{results} = repeat({operands}, count={loop.count})  # {call.source}"
        yield f"  block({_listed(map(define, loop.carried + loop.others))}):"
        body = [*computed(loop.updates), f"return {_listed(map(names.get, loop.updates))}"]
        yield from _indented(_indented(body))
    yield from computed(graph.results)
    yield from (f"{names[old]} <- {names[new]}" for old, new in graph.states)
    yield f"return {_listed(names[x] if x else '_' for x in graph.outputs)}"


class _Memory:
    """Prints schedules and plans. Each storage is declared before its first use."""

    def __init__(self) -> None:
        self._names: dict[Storage, str] = {}
        self._undeclared: list[Storage] = []

    def schedule(self, schedule: Schedule) -> Iterator[str]:
        for title, steps in (("at load:", schedule.at_load), ("each call:", schedule.steps)):
            yield from [title] * bool(steps)
            yield from _indented(line for step in steps for line in self._step(step))
        yield from self._declared([f"return {_listed(map(self._whole, schedule.outputs))}"])

    def plan(self, plan: Plan) -> Iterator[str]:
        yield from ["at load:"] * bool(plan.at_load)
        yield from _indented(line for each in plan.at_load for line in self._dispatch(each))
        for number, segment in enumerate(plan.segments):
            yield f"segment {number}:"
            yield from (f"  check {check.condition}  # {check.source}" for check in segment.checks)
            yield from _indented(line for d in segment.dispatches for line in self._dispatch(d))
            results = _listed(self._whole(load) if load else x for x, load in segment.results)
            end = f"on_host({results})  # {segment.host.call.source}" if segment.host else None
            yield from _indented(self._declared([end or f"return {results}"]))

    def _step(self, step: Step) -> list[str]:
        if isinstance(step, HostStep):
            results = _listed(self._name(storage) if storage else "_" for storage in step.results)
            call = f"on_host({_listed(map(self._load, step.operands))})"
            return self._declared([f"{results} = {call}  # {step.call.source}"])
        if not isinstance(step, Job):
            body = (line for inner in step.body.steps for line in self._step(inner))
            return [f"repeat {step.count} times:", *_indented(body)]
        operands = [self._expression(operand) for operand in step.operands]
        value = _operation(step.node.primitive, operands) if step.node else operands[0]
        lines = [f"{self._load(step.target)} = {value}  # {step.source}"]
        if step.epilogue:
            lines.append(f"  epilogue {self._expression(step.epilogue)}")
        return self._declared(lines)

    def _dispatch(self, dispatch: Dispatch) -> list[str]:
        launch = dispatch.launch
        head = f"dispatch {launch.route}, {launch.groups} x {launch.threads} threads"
        head += f", {dispatch.loop.count} times" if dispatch.loop else ""
        head += "" if dispatch.when is True else f", if {dispatch.when}"
        lines = [f"{head}  # {_listed(dispatch.ops)}"]
        for name, port in dispatch.ports.items():
            value = self._expression(port.expr) if port.expr else "result"
            if port.target:
                lines.append(f"  store_{name}: {self._load(port.target)} = {value}")
            else:
                lines.append(f"  load_{name}: {value}")
        return self._declared(lines)

    def _declared(self, lines: list[str]) -> list[str]:
        new, self._undeclared = self._undeclared, []
        return [*(f"{s.role} {self._names[s]}: {s.dtype}[{s.count}]" for s in new), *lines]

    def _name(self, storage: Storage) -> str:
        if storage not in self._names:
            self._names[storage] = f"@{len(self._names)}"
            self._undeclared.append(storage)
        return self._names[storage]

    def _whole(self, load: Load | None) -> str:
        return self._name(load.storage) if load and load.storage else "_"

    def _load(self, load: Load, texts: dict[FusedExpr, str] | None = None) -> str:
        def dim(runs: Runs) -> str:
            return " ".join(f"{size}:{stride}" for size, stride in runs) or "1"

        known = texts or {}
        gathered = [f"{dim(runs)} at {known[index]}" for index, runs in load.gathers]
        offset = "" if load.layout.offset == 0 else f"+{load.layout.offset}"
        name = self._name(load.storage) if load.storage else "index"
        return f"{name}{offset}[{_listed([*gathered, *map(dim, load.layout.dims)])}]"

    def _expression(self, root: FusedExpr) -> str:
        """A repeated subexpression is named once, or the text could grow exponentially."""
        children = [child for parent in expressions.walk(root) for child in parent.children]
        texts: dict[FusedExpr, str] = {}
        shared: list[str] = []

        def visit(expr: FusedExpr) -> str:
            if expr not in texts:
                operands = [visit(child) for child in expr.children]
                match expr:
                    case Uniform():
                        texts[expr] = str(expr.value)
                    case Produced():
                        texts[expr] = "result"
                    case Load():
                        texts[expr] = self._load(expr, texts)
                    case Apply():
                        texts[expr] = _operation(expr.primitive, operands)
                if operands and children.count(expr) > 1:
                    shared.append(f"t{len(shared)} = {texts[expr]}")
                    texts[expr] = f"t{len(shared) - 1}"
            return texts[expr]

        return visit(root) + (f" where {'; '.join(shared)}" if shared else "")
