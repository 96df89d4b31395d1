"""Runs a method's ops once on symbolic sizes. This is the check that export and load share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from delegate.compiler.frontend import formulas
from delegate.compiler.frontend.counters import host_counter
from delegate.compiler.frontend.inlining import inline_branch, inline_loop
from delegate.compiler.frontend.unify import Dim, Unifier
from delegate.compiler.ir.host import Branch, HostOp, Loop
from delegate.compiler.ir.trace import Fallback, Trace
from delegate.ops import OPS
from delegate.ops.aten.casts import cast
from delegate.ops.custom import CUSTOM_OPS
from delegate.ops.ir import arguments, view
from delegate.ops.ir.build import host_call
from delegate.ops.ir.evaluation import evaluator
from delegate.ops.ir.layout import Shape
from delegate.ops.ir.primitives import Stored
from delegate.ops.ir.registry import TORCHVISION
from delegate.ops.ir.sizes import (
    INT64_MAX,
    INT64_MIN,
    LARGEST_SIZE,
    Expr,
    Real,
    Size,
    equal,
    highest,
    lowest,
)
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import Tracing, Varies, need, recording, supported
from delegate.schema.errors import FormatError, UnsupportedError
from delegate.schema.graph import Argument, Block, Method, Node, NumberInfo, Ref, TensorInfo
from delegate.schema.limits import MAX_BYTES

_MOST_RETRACES = 8
_IN_TORCH = ("aten.", TORCHVISION)
# What an op raises where it lacks a check of its own. The fuzzers count these as findings.
_UNCHECKED_ERRORS = (
    ArithmeticError,
    LookupError,
    RuntimeError,
    StopIteration,
    TypeError,
    ValueError,
)
UNFORESEEN = "the op cannot take these arguments"


def trace(method: Method) -> Trace:
    """Raises `FormatError` or `UnsupportedError`, naming the op, unless the method can run."""
    unifier = Unifier()
    for _ in range(_MOST_RETRACES):
        tracer = _Tracer(method)
        try:
            result = tracer.run_method(unifier)
        except UnsupportedError as error:
            cause = error.__cause__
            if unifier.learn(tracer.tracing) or (
                isinstance(cause, Varies) and unifier.pin(cause.size)
            ):
                continue
            raise
        if not unifier.learn(tracer.tracing):
            break
    else:
        result = _Tracer(method).run_method(unifier)
    _check_memory(result)
    return result


def _check_memory(traced: Trace) -> None:
    """Refuses inputs, outputs and states that cannot fit. The first call checks the other
    memory."""
    live = [*(value for _, value in traced.inputs), *traced.outputs, *(s for s, _ in traced.states)]
    tensors = {value for value in live if isinstance(value, Tensor)}
    nbytes = sum(max(0, lowest(x.numel)) * x.dtype.bits // 8 for x in tensors)
    if nbytes > MAX_BYTES:
        raise FormatError(
            f"the inputs, outputs and states take {nbytes:,} bytes, past the limit of {MAX_BYTES:,}"
        )


class _Tracer:
    def __init__(self, method: Method) -> None:
        self.method = method
        self.tracing = Tracing(half_precision=method.precision == "fp16")
        self.tracing.seed = self.tracing.new_symbol(0, LARGEST_SIZE, 0)
        self.result = Trace(self.tracing)
        self.values: dict[int, Any] = {}
        self.symbols: dict[str, Size] = {}
        self.bounded = all(symbol.high is not None for symbol in method.symbols.values())

    def run_method(self, unifier: Unifier) -> Trace:
        method, result = self.method, self.result
        result.method = method
        with recording(self.tracing):
            self._declare_inputs(unifier)
            before = [self._declare_state(state.name, state.value) for state in method.states]
            self._run(method.nodes)
            self.tracing.source = "the exported model"
            for guard in method.guards:
                if formulas.symbols_in(guard) <= self.symbols.keys():
                    holds = formulas.to_condition(guard, self.symbols)
                    need(holds, "export assumed {} of the sizes", formulas.describe(guard))
            result.outputs = [self._resolve(output) for output in method.outputs]
            for state, old in zip(method.states, before):
                new = self._value(state.update)
                need(isinstance(new, Tensor), "state '{}' must stay a tensor", state.name)
                result.states.append((old, view.expand(cast(new, old.dtype), old.shape)))
        return result

    def run_block(
        self, block: Block, operands: Sequence[Any], carried: int, outer: Tracing
    ) -> Trace:
        """Traces a branch or a loop body as a program of its own; constants stay constants."""
        inner: dict[Any, Any] = {}

        def number(value: Any) -> Any:
            if isinstance(value, Real):
                return self.tracing.new_real()
            if isinstance(value, Expr) and value not in inner:
                (planned,) = evaluator([value])(outer.planning_values)
                inner[value] = self.tracing.new_symbol(value.low, value.high, planned)
            return inner.get(value, value)

        need(len(operands) == len(block.inputs), "a block takes {} operands", len(block.inputs))
        with recording(self.tracing):
            for position, (ref, value) in enumerate(zip(block.inputs, operands)):
                name = f"operand {position}"
                if not isinstance(value, Tensor):
                    value = self._new_number(ref) if position < carried else number(value)
                elif position < carried or not value.is_constant:
                    shape = tuple(map(number, value.shape))
                    value = Tensor(Stored("input", name, ref), (), shape, value.dtype)
                self.values[ref.id] = value
                if not (isinstance(value, Tensor) and value.is_constant):
                    self.result.inputs.append((name, value))
            self.result.input_symbols = len(self.tracing.planning_values)
            self._run(block.nodes)
            self.result.outputs = [self._resolve(output) for output in block.outputs]
        return self.result

    def _declare_inputs(self, unifier: Unifier) -> None:
        method = self.method
        infos = [method.values[i.value.id] for i in method.inputs if isinstance(i.value, Ref)]
        for info in infos:
            given = info.sizes or () if isinstance(info, TensorInfo) else (info.formula,)
            for name in filter(None, map(formulas.solvable_symbol, given)):
                if name not in self.symbols and name in method.symbols:
                    known = method.symbols[name]
                    high = min(LARGEST_SIZE if known.high is None else known.high, LARGEST_SIZE)
                    planned = high if high < LARGEST_SIZE else known.example
                    self.symbols[name] = self.tracing.new_symbol(known.low, high, planned)
        unifier.start()
        for item in method.inputs:
            value: Any = item.value
            if isinstance(value, Ref) and value.id not in self.values:
                ref, info = value, method.values[value.id]
                if isinstance(info, NumberInfo):
                    value = self._new_number(ref)
                else:
                    shape = self._input_shape(ref, info, unifier)
                    value = Tensor(Stored("input", item.name, ref), (), shape, info.dtype)
                self.values[ref.id] = value
            self.result.inputs.append((item.name, self._resolve(item.value)))
        self.result.input_symbols = len(self.tracing.planning_values)

    def _input_shape(self, ref: Ref, info: TensorInfo, unifier: Unifier) -> Shape:
        shape: list[Size] = []
        for dim, (bound, formula) in enumerate(zip(info.shape, info.sizes or info.shape)):
            if formula is None:
                shape.append(unifier.size(Dim(ref.id, dim), bound, self.tracing))
            elif formulas.symbols_in(formula) <= self.symbols.keys():
                shape.append(formulas.to_size(formula, self.symbols))
            else:
                shape.append(self.tracing.new_symbol(1, LARGEST_SIZE, bound))
        return tuple(shape)

    def _declare_state(self, name: str, ref: Ref) -> Tensor:
        info = self.method.values[ref.id]
        if not isinstance(info, TensorInfo):
            raise FormatError(f"state '{name}' must be a tensor")
        state = Tensor(Stored("state", name, name, info.data), (), info.shape, info.dtype)
        self.values[ref.id] = state
        return state

    def _new_size(self, formula: Any, low: int, high: int, planned: int) -> Size:
        """The size that `formula` gives, or a new symbol, which a bare name then stands for."""
        if formula is not None and formulas.symbols_in(formula) <= self.symbols.keys():
            return formulas.to_size(formula, self.symbols)
        size = self.tracing.new_symbol(low, high, planned)
        if isinstance(formula, str):
            self.symbols[formula] = size
        return size

    def _new_number(self, ref: Ref) -> Any:
        info = self.method.values[ref.id]
        if not isinstance(info, NumberInfo):
            raise FormatError(f"value {ref.id} must be a number")
        if info.kind == "float":
            return self.tracing.new_real()
        low, high = (0, 1) if info.kind == "bool" else (INT64_MIN, INT64_MAX)
        return self._new_size(info.formula, low, high, 1)

    def _value(self, ref: Ref) -> Any:
        if ref.id not in self.values:
            info = self.method.values[ref.id]
            if not isinstance(info, TensorInfo) or (info.data is None and 0 not in info.shape):
                raise FormatError(f"value {ref.id} is read before anything writes it")
            weight = Stored("weight", "a weight", id(info.data), info.data)
            self.values[ref.id] = Tensor(weight, (), info.shape, info.dtype)
        value = self.values[ref.id]
        if isinstance(value, Node):
            raise UnsupportedError(f"it needs a result of {value.name} that is not computed")
        return value

    def _resolve(self, argument: Argument) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(self._resolve, argument))
        return self._value(argument) if isinstance(argument, Ref) else argument

    def _run(self, nodes: Sequence[Node]) -> None:
        tracing = self.tracing
        for node in nodes:
            made = (self.method.values[ref.id] for ref in node.outputs)
            tracing.source, tracing.wide = node.name, any(getattr(x, "wide", 0) for x in made)
            mark = tracing.mark()
            try:
                try:
                    self._run_on_gpu(node)
                except (UnsupportedError, arguments.SymbolicArgument) as error:
                    only_ours = node.name in OPS and not node.name.startswith(_IN_TORCH)
                    if not node.kernel_call or only_ours or node.name in ("cond", "while_loop"):
                        raise
                    tracing.undo(mark)
                    self._run_on_host(node, str(error))
            except FormatError as error:
                raise FormatError(f"{node.name}: {error}") from None
            except UnsupportedError as error:
                raise UnsupportedError(f"{node.name}: {error}") from error
            except _UNCHECKED_ERRORS as error:
                raise FormatError(f"{node.name}: {UNFORESEEN} ({error!r:.200})") from error

    def _run_on_gpu(self, node: Node) -> None:
        if node.name in ("cond", "while_loop"):
            self._run_control_flow(node)
            return
        if node.name in CUSTOM_OPS:
            self._run_custom(node)
            return
        op = OPS.get(node.name)
        if op is None:
            is_custom = node.name.count(".") == 2 and not node.name.startswith("aten.")
            hint = "; a custom op needs delegate.register_op in this process" * is_custom
            raise UnsupportedError(f"there is no GPU kernel for this op{hint}")
        infos = [self.method.values[ref.id] for ref in node.outputs]
        first, args = infos[0] if infos else None, node.args
        if isinstance(first, NumberInfo) and first.kind == "int" and "." not in node.name:
            args = arguments.with_whole_numbers(node.name, args)
        dtype = first.dtype if isinstance(first, TensorInfo) else None
        returned = arguments.call(op.function, args, self._value, dtype)
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        targets = list(node.outputs)
        if returned is None and not targets:
            results = []
        for position in op.mutates:
            target = node.args[position]
            if not isinstance(target, Ref):
                raise FormatError(f"argument {position} must be a tensor")
            targets.append(target)
        if len(results) != len(targets):
            expected = len(results) - len(op.mutates)
            raise FormatError(f"expected {expected} results, found {len(node.outputs)}")
        conformed = [node if r is None else self._conform(r, t) for r, t in zip(results, targets)]
        self.values.update(zip((target.id for target in targets), conformed))

    def _run_custom(self, node: Node) -> None:
        infos = [self.method.values[ref.id] for ref in node.outputs]
        tensors = [info for info in infos if isinstance(info, TensorInfo)]
        supported(0 < len(tensors) == len(infos), "a registered kernel gives only tensors")
        results = CUSTOM_OPS[node.name](self._resolve(node.args), [info.dtype for info in tensors])
        for result, info, ref in zip(results, tensors, node.outputs):
            self.values[ref.id] = self._conform(result, ref)
            for size, formula in zip(result.shape, info.sizes or info.shape):
                if formula is not None and formulas.symbols_in(formula) <= self.symbols.keys():
                    traced = formulas.to_size(formula, self.symbols)
                    message = "its shape function gives the size {} where torch gives {}"
                    need(equal(size, traced), message, size, traced)

    def _conform(self, result: Any, ref: Ref) -> Any:
        """Checks a result against what the file declares, and gives it the declared dtype."""
        info = self.method.values[ref.id]
        if isinstance(info, TensorInfo) != isinstance(result, Tensor):
            raise FormatError(f"value {ref.id} is of the wrong kind for the result {result}")
        if not isinstance(info, TensorInfo):
            return result
        if result.numel == 1 and all(size == 1 for size in info.shape):
            result = view.reshape(result, info.shape)
        varies = len(self.tracing.planning_values) > 1
        fits = result.rank == len(info.shape) and all(
            isinstance(size, Expr) or size == bound or (varies and size < bound)
            for size, bound in zip(result.shape, info.shape)
        )
        need(fits, "the result has shape {}, but the file declares {}", result.shape, info.shape)
        shape = list(result.shape)
        for dim, size in enumerate(shape):
            # Broadcasting needs to know that a size is 1, which symbolic arithmetic cannot always
            # prove.
            from_inputs = isinstance(size, Expr) and size.last_symbol < self.result.input_symbols
            if from_inputs and self.bounded and info.shape[dim] == 1 and highest(size) > 1:
                need(equal(size, 1), "dim {} of the result must be 1, not {}", dim, size)
                shape[dim] = 1
        return cast(view.reshape(result, shape), info.dtype)

    def _run_on_host(self, node: Node, reason: str) -> None:
        function, tensors, numbers = HostOp.of(node.name, self._resolve(node.args))
        self._call_host(node, function, tensors, numbers)
        self.result.fallbacks.append(Fallback(node, reason))

    def _run_control_flow(self, node: Node) -> None:
        args = self._resolve(node.args)
        is_loop = node.name == "while_loop"
        kinds = (Block, Block, tuple, tuple) if is_loop else (object, Block, Block, tuple)
        need(len(args) == 4 and all(map(isinstance, args, kinds)), "malformed arguments")
        blocks, operands = (args[:2], args[2] + args[3]) if is_loop else (args[1:3], args[3])
        carried = len(args[2]) if is_loop else 0
        traces = tuple(
            _Tracer(self.method).run_block(block, operands, carried, self.tracing)
            for block in blocks
        )
        for block, expected in zip(
            traces, (1 if is_loop else len(node.outputs), len(node.outputs))
        ):
            need(len(block.outputs) == expected, "a block must have {} results", expected)
            self.result.fallbacks += block.fallbacks
        contexts = [block.tracing for block in traces]
        if not any(c.host_calls or c.random_ops or c.repeats_launches for c in contexts):
            inner = [partial(self._run_inside, block) for block in blocks]
            if is_loop:
                made = inline_loop(inner[0], inner[1], operands, carried)
            else:
                made = inline_branch(args[0], inner, operands)
            if made is not None:
                self.values.update(zip((ref.id for ref in node.outputs), made))
                return
        passed = [
            value
            for position, value in enumerate(operands)
            if position < carried or not (isinstance(value, Tensor) and value.is_constant)
        ]
        flow, tensors, numbers = HostOp.of(node.name, (*(() if is_loop else args[:1]), *passed))
        counter = host_counter(traces[0], traces[1], carried) if is_loop else None
        function = Loop(flow, traces, carried, counter) if is_loop else Branch(flow, traces)
        self._call_host(node, function, tensors, numbers, args[2] if is_loop else ())

    def _run_inside(self, block: Block, operands: Sequence[Any]) -> list[Any]:
        inner = _Tracer(self.method)
        inner.tracing = self.tracing
        inner.values.update(zip((ref.id for ref in block.inputs), operands))
        inner._run(block.nodes)
        return [inner._resolve(output) for output in block.outputs]

    def _call_host(
        self, node: Node, function: Any, tensors: Any, numbers: Any, like: Sequence[Any] = ()
    ) -> None:
        results: list[Any] = []
        for position, ref in enumerate(node.outputs):
            info = self.method.values[ref.id]
            if isinstance(info, NumberInfo):
                results.append(self._new_number(ref))
                continue
            if position < len(like) and isinstance(like[position], Tensor):
                info = replace(info, sizes=None, shape=like[position].shape)
            pairs = zip(info.sizes or (), info.shape)
            shape = tuple(self._new_size(f, 0, LARGEST_SIZE, bound) for f, bound in pairs)
            results.append((shape or info.shape, info.dtype))
        made = host_call(function, tensors, numbers, results)
        self.values.update(zip((ref.id for ref in node.outputs), made))
