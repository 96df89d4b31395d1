"""Batched decoding: derives from `forward` two methods that keep state for each sequence.

A step runs `forward`'s own graph, with one token of each sequence where a prompt's tokens were.
That is right because `export_llm` has checked that tokens meet only in the caches and the
recurrent ops. So only what reads the start position must change, and a graph that reads it in any
unknown way does not batch.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from delegate.compiler.frontend.tracer import trace
from delegate.compiler.ir.graph import in_order
from delegate.compiler.ir.trace import Trace
from delegate.llm.signature import read_signature
from delegate.ops.ir.kernel import Kernel
from delegate.ops.ir.primitives import Restride, Take
from delegate.ops.ir.sizes import INT64_MAX, Expr, exact_quotient
from delegate.ops.ir.tensor import Tensor
from delegate.program import Program
from delegate.schema.dtypes import DType
from delegate.schema.errors import FormatError, UnsupportedError
from delegate.schema.graph import (
    Argument,
    Input,
    Node,
    NumberInfo,
    Ref,
    Symbol,
    TensorInfo,
)

_UPDATE = "llama.update_cache.default"
_ATTENTIONS = ("llama.custom_sdpa.default", "delegate.attend.default")
_RECURRENT = {
    f"delegate.{name}.default" for name in ("causal_conv", "gated_delta_rule", "selective_scan")
}
_ADVANCE = "delegate.advance.default"  # its check is left to the caller, which knows each slot
_NUMBER, _CONDITION = NumberInfo("int"), NumberInfo("bool")


class Batched(NamedTuple):
    """The names of two private methods. They share caches, which are not those of `forward`.

    With recurrent layers, a call must start at 0 or where that slot's last call ended.
    """

    prefill: str  # from tokens [1, S], a start [1] and a slot [1] to the last token's logits [1, V]
    step: str  # from tokens [B], positions [B] and distinct slots [B] to logits [B, V]


class _CannotBatch(Exception):
    pass


def batched(program: Program, max_sequences: int) -> Batched | None:
    """The methods for that many sequences, or None if the file cannot batch. It needs no GPU."""

    def derived(name: str, derive: Callable[[int, int, Trace], Trace]) -> str:
        name = f"{name} of {max_sequences} sequences"
        return program._derived_method(name, "forward", partial(derive, max_sequences, capacity))

    try:
        capacity = read_signature(program).context or 0
        _require(capacity)
        step = derived("a step", _step)
        return Batched(derived("the prefill for one", _prefill), step)
    except (_CannotBatch, FormatError, UnsupportedError):
        return None


def _prefill(count: int, capacity: int, forward: Trace) -> Trace:
    """The caches lie end to end, and the ops of `forward` get the slot's part of them."""
    edit = _Edit(forward, count, capacity, (1, count * capacity))
    given = edit.add_input("slot", TensorInfo(DType.INT64, (1,)))
    slot = edit.call("aten.item.default", (given,), _NUMBER)
    for comparison, bound in (("ge", 0), ("lt", count)):
        holds = edit.call(comparison, (slot, bound), _CONDITION)
        edit.add("aten._assert_scalar.default", (holds, f"slot: expected 0 to {count - 1}"))
    first = edit.call("mul", (slot, capacity), _NUMBER)
    end = edit.call("add", (first, capacity), _NUMBER)

    def own_part(cache: Argument) -> Ref:
        return edit.call("aten.slice_copy.Tensor", (cache, 1, first, end, 1), edit.old_info(cache))

    places = None
    for node in edit.old.nodes:
        args = node.args
        if node.name == _ADVANCE:
            places, _ = edit.locate(edit.old.inputs[1].value, given, 1)
            continue
        if node.name in _RECURRENT:
            _require(places)
            args = args[0], 0, *args[2:], places
        elif node.name == _UPDATE:
            args = *args[:2], edit.call("add", (first, args[2]), _NUMBER)
        elif node.name in _ATTENTIONS:
            args = args[0], *map(own_part, args[1:3]), *args[3:]
        edit.method.nodes.append(replace(node, args=args))
    return trace(edit.method)


def _step(count: int, capacity: int, forward: Trace) -> Trace:
    traced = trace(_StepEdit(forward, count, capacity).method)
    (_, tokens), (_, positions), _ = traced.inputs
    (logits,) = traced.outputs
    _require(logits.shape == (tokens.shape[0], forward.outputs[0].shape[1]))
    _check_positions_stay_apart(logits, tokens, positions)
    return traced


def _require(condition: object) -> None:
    if not condition:
        raise _CannotBatch


class _Edit:
    """A copy of `forward` that has no nodes yet, and whose states hold `count` sequences."""

    def __init__(
        self, forward: Trace, count: int, capacity: int, leading_dims: tuple[int, int]
    ) -> None:
        assert forward.method is not None
        old = self.old = forward.method
        _require([item.name for item in old.inputs] == ["tokens", "input_pos"] and old.states)
        _require(len(forward.outputs) == 1 and not forward.fallbacks)
        self.caches = {state.value for state in old.states}
        self._count, self._capacity = count, capacity
        self.method = replace(old, values=[*old.values], inputs=[*old.inputs], nodes=[], states=[])
        writers = {(n.args[0], n.outputs[-1]): n.name for n in old.nodes if n.args and n.outputs}
        for state in old.states:
            info, writer = self.old_info(state.value), writers.get((state.value, state.update))
            if writer == _ADVANCE:
                continue
            _require(info.data is None)
            if writer in _RECURRENT:
                shape = (count * info.shape[0], *info.shape[1:])
            else:
                _require(state.name.startswith("cache_") and state.update == state.value)
                _require(info.shape[:2] == (1, capacity))
                shape = (*leading_dims, *info.shape[2:])
            for value in (state.value, state.update):
                self.method.values[value.id] = replace(info, shape=shape)
            self.method.states.append(replace(state, name=f"{state.name} of {count} sequences"))

    def old_info(self, value: Argument) -> TensorInfo:
        info = self.old.values[value.id] if isinstance(value, Ref) else None
        if not isinstance(info, TensorInfo):
            raise _CannotBatch
        return info

    def new(self, info: TensorInfo | NumberInfo) -> Ref:
        self.method.values.append(info)
        return Ref(len(self.method.values) - 1)

    def add(self, name: str, args: tuple[Argument, ...], *results: Ref) -> None:
        self.method.nodes.append(Node(name, args, results))

    def call(self, name: str, args: tuple[Argument, ...], info: TensorInfo | NumberInfo) -> Ref:
        self.add(name, args, result := self.new(info))
        return result

    def add_input(self, name: str, info: TensorInfo) -> Ref:
        self.method.inputs.append(Input(name, value := self.new(info)))
        return value

    def locate(self, positions: Argument, slots: Ref, rows: int) -> tuple[Ref, Ref]:
        """The places of that many rows at most, and a length that no sequence exceeds."""
        results = self.new(TensorInfo(DType.INT32, (rows, 2))), self.new(_NUMBER)
        args = positions, slots, self._count, self._capacity
        self.add("delegate.locate_tokens.default", args, *results)
        return results


class _StepEdit(_Edit):
    def __init__(self, forward: Trace, count: int, capacity: int) -> None:
        super().__init__(forward, count, capacity, (count, capacity))
        self._tokens, self._input_pos = (item.value for item in self.old.inputs)
        prompt = self.old_info(self._tokens)
        assert isinstance(self._tokens, Ref)
        symbol = (prompt.sizes or prompt.shape)[-1]
        _require(isinstance(symbol, str) and count <= prompt.shape[-1])
        self._most_tokens = prompt.shape[-1]
        self.method.symbols = {**self.old.symbols, str(symbol): Symbol(1, count, count)}
        self.method.inputs = []
        vector = TensorInfo(DType.INT64, (count,), sizes=(symbol,))
        tokens, self._positions, slots = (
            self.add_input(name, vector) for name in ("tokens", "positions", "slots")
        )
        self.add("aten.unsqueeze_copy.default", (tokens, 0), self._tokens)
        self._places, self._longest = self.locate(self._positions, slots, count)

        # What is known of the old graph's values:
        self._lengths: set[Argument] = set()  # the number of tokens
        self._starts: set[Argument] = set()
        self._ends: set[Argument] = set()  # the start plus the number of tokens
        self._counters: set[Argument] = set()  # arange(number of tokens), perhaps unsqueezed
        self._last: set[Argument] = set()  # made from the last token alone; now from them all
        self._gone: set[Argument] = {self._input_pos}  # it, and the numbers that stem from it
        for node in self.old.nodes:
            self._note(node)
            if not self._replace_reader_of_start(node) and not self._keep_every_token(node):
                self._keep(node)

    def _note(self, node: Node) -> None:
        match node.name, node.args:
            case "sym_size.int", (self._tokens, 1):
                self._lengths.update(node.outputs)
            case "aten.item.default", (self._input_pos,):
                self._starts.update(node.outputs)
            case "add", pair if self._starts & {*pair} and self._lengths & {*pair}:
                self._ends.update(node.outputs)
            case "aten.arange.default", (length, *_) if length in self._lengths:
                self._counters.update(node.outputs)
            case "aten.unsqueeze_copy.default", (x, _) if x in self._counters:
                self._counters.update(node.outputs)

    def _replace_reader_of_start(self, node: Node) -> bool:
        starts, results, places = self._starts, node.outputs, self._places
        located = places, self._longest
        match node.name, node.args:
            case "llama.update_cache.default", (rows, cache, start) if start in starts:
                self.add("delegate.update_caches.default", (rows, cache, places))
            case "llama.custom_sdpa.default", (q, k, v, start, None, 0, True, scale) if (
                start in starts
            ):
                self.add("delegate.attend_batched.default", (q, k, v, *located, scale), *results)
            case "delegate.attend.default", (q, k, v, start, *options) if start in starts:
                self.add("delegate.attend_batched.default", (q, k, v, *located, *options), *results)
            case name, (state, start, *operands) if name in _RECURRENT and start in starts:
                self.add(name, (state, 0, *operands, places), *results)
            case name, _ if name == _ADVANCE:
                pass
            case "et_vk.apply_rotary_emb_hf.default", (q, k, cos, sin, start) if start in starts:
                tables = (self._table_rows(table, -2) for table in (cos, sin))
                self.add(node.name, (q, k, *tables, 0), *results)
            case "aten.slice_copy.Tensor", (table, int(dim), start, end, 1) if (
                start in starts and end in self._ends
            ):
                self.add("aten.alias_copy.default", (self._table_rows(table, dim),), *results)
            case "aten.add.Tensor", (x, start, 1) if start in starts and x in self._counters:
                shape = tuple(1 if size == 1 else -1 for size in self.old_info(x).shape)
                self.add("aten.view_copy.default", (self._positions, shape), *results)
            case _:
                return False
        return True

    def _table_rows(self, table: Argument, dim: int) -> Ref:
        info = self.old_info(table)
        _require(info.data is not None)
        shape = [*info.shape]
        shape[dim] = self._count
        args = table, dim, self._positions
        return self.call("aten.index_select.default", args, TensorInfo(info.dtype, (*shape,)))

    def _keep_every_token(self, node: Node) -> bool:
        """Undoes the ops by which `forward` keeps only its last token."""
        match node.name, node.args:
            case "aten.slice_copy.Tensor", (x, 1, -1, end, 1) if end == INT64_MAX and self.old_info(
                x
            ).shape[:2] == (1, self._most_tokens):
                self._last.update(node.outputs)
                self._widen(node, 1)
                self.add("aten.alias_copy.default", (x,), *node.outputs)
            case "aten.select_copy.int", (x, 1, -1) if [*node.outputs] == self.old.outputs:
                self._widen(node, 0)
                self.add(node.name, (x, 0, 0), *node.outputs)
            case _:
                return False
        return True

    def _keep(self, node: Node) -> None:
        operands = _operands(node.args)
        _require(operands.isdisjoint(self.caches))
        if operands & self._gone:  # arithmetic and checks on the start; `locate_tokens` has its own
            _require(all(isinstance(self.old.values[x.id], NumberInfo) for x in node.outputs))
            self._gone.update(node.outputs)
            return
        if operands & self._last:
            self._last.update(node.outputs)
            self._widen(node, 1)
        self.method.nodes.append(node)

    def _widen(self, node: Node, dim: int) -> None:
        """Declares that the results have a row for each token, where they had one for the last."""
        for result in node.outputs:
            info = self.old_info(result)
            _require(info.shape[: dim + 1] == (1,) * (dim + 1) and len(info.shape) > dim + 1)
            shape = (*info.shape[:dim], self._count, *info.shape[dim + 1 :])
            self.method.values[result.id] = replace(info, shape=shape, sizes=None)


def _operands(argument: Argument) -> set[Argument]:
    if isinstance(argument, tuple):
        return set().union(*map(_operands, argument))
    return {argument} if isinstance(argument, Ref) else set()


def _check_positions_stay_apart(logits: Tensor, tokens: Tensor, positions: Tensor) -> None:
    """Export's check saw only consecutive positions, so it would pass a model that works them all
    out from the first. Here, what is made of positions alone must be made of each on its own."""
    count, of_tokens, of_positions = tokens.shape[0], {tokens}, {positions}
    for x in in_order([logits], ()):
        if of_tokens.intersection(x.args):
            of_tokens.add(x)
        elif of_positions.intersection(x.args):
            of_positions.add(x)
            step, source = x.primitive, x.args[0]
            _require(exact_quotient(x.numel, count) is not None and not isinstance(step, Kernel))
            _require(not (isinstance(step, Restride) and isinstance(source.shape[step.dim], Expr)))
            _require(not (isinstance(step, Take) and source in of_positions))
