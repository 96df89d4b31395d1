"""`scan`, `map` and `associative_scan` as counted `while_loop`s, which stay on the GPU."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.utils import _maybe_compile_and_run_fn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from delegate.export.torch_compat.patches import Patch, patched
from delegate.schema.errors import UnsupportedError

higher_order = torch.ops.higher_order
Body = Callable[..., Any]

_SIZE_BITS = 31
# Dynamo admits only pointwise functions to `associative_scan`, since Inductor needs that.
_ANY_COMBINATION = Patch("torch._inductor.utils", "is_pointwise_use", lambda _: lambda *_: True)


def _dense(x: Tensor) -> Tensor:
    """A copy, as `while_loop` wants its carried tensors: with equal strides, and no aliases."""
    return x.clone(memory_format=torch.contiguous_format)


def _scan(
    body: Body, first: Sequence[Tensor], xs: Sequence[Tensor], others: Sequence[Any]
) -> Sequence[Tensor]:
    """Applies `body(*state, *items, *others)` along dim 0. It returns the next state and then its
    outputs, and this returns the last state and then the stacked outputs."""
    samples = [x.new_empty(x.shape[1:]) for x in xs]  # only for the outputs' shapes
    outputs = pytree.tree_leaves(body(*first, *samples, *others))[len(first) :]
    states, carried = len(first), len(first) + len(outputs)

    def unfinished(index: Tensor, *rest: Any) -> Tensor:
        return index[0] < rest[carried].shape[0]

    def advance(index: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        items = [x.index_select(0, index)[0] for x in rest[carried : carried + len(xs)]]
        results = pytree.tree_leaves(body(*rest[:states], *items, *rest[carried + len(xs) :]))
        stacks = (
            stack.index_put([index], y.unsqueeze(0))
            for stack, y in zip(rest[states:carried], results[states:])
        )
        return index + 1, *map(_dense, results[:states]), *stacks

    start = xs[0].new_zeros(1, dtype=torch.int64)
    stacks = [y.new_zeros(xs[0].shape[0], *y.shape) for y in outputs]
    state = (start, *map(_dense, first), *stacks)
    return higher_order.while_loop(unfinished, advance, state, (*xs, *others))[1:]


def _map(body: Body, xs: Sequence[Tensor], others: Sequence[Any]) -> Sequence[Tensor]:
    return _scan(body, (), xs, others)


def _associative_scan(
    combine: Body, xs: Sequence[Tensor], others: Sequence[Any]
) -> Sequence[Tensor]:
    """Hillis and Steele's scan: step k combines every element with the one 2^k before it."""
    length, count = xs[0].shape[0], len(xs)
    steps = sum(  # log2, rounded up, in the arithmetic that sizes have
        torch.sym_min((length - 1) // 2**k, 1)
        for k in range(_SIZE_BITS)
        if not statically_known_true(length <= 2**k)
    )

    def unfinished(step: Tensor, distance: Tensor, *rest: Any) -> Tensor:
        return step < rest[count]

    def advance(step: Tensor, distance: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        later = rest[:count]
        places = torch.arange(later[0].shape[0], device=step.device) - distance
        earlier = [x.index_select(0, places.clamp(min=0)) for x in later]
        combined = torch.vmap(lambda *pair: combine(*pair, *rest[count + 1 :]))(*earlier, *later)
        results = (
            _dense(torch.where((places >= 0).view(-1, *[1] * (old.dim() - 1)), new, old))
            for new, old in zip(pytree.tree_leaves(combined), later)
        )
        return step + 1, distance * 2, *results

    zero = xs[0].new_zeros((), dtype=torch.int64)
    state = (zero, zero + 1, *map(_dense, xs))
    fixed = (zero.new_full((), steps), *others)
    return higher_order.while_loop(unfinished, advance, state, fixed)[2:]


def _at_any_length(unrolled: Body) -> Body:
    def choose(batched: Any, xs: Sequence[Tensor], *rest: Any, **named: Any) -> Any:
        if not isinstance(xs[0].shape[0], torch.SymInt) or not hasattr(batched, "keywords"):
            return unrolled(batched, xs, *rest, **named)
        # Torch cannot trace a loop that has `vmap` in it, so take the function from under that.
        function = inspect.getclosurevars(batched.keywords["combine_fn"]).nonlocals["func"]
        combine = functools.partial(batched, combine_fn=function)
        with patched([_ANY_COMBINATION]):
            results = _maybe_compile_and_run_fn(_call_associative_scan, combine, xs)
        return pytree.tree_leaves(results)

    return choose


def _call_associative_scan(combine: Body, xs: Sequence[Tensor]) -> Any:
    return higher_order.associative_scan(combine, xs, additional_inputs=())


def _nested_as_its_body(call: Body) -> Body:
    def nested(op: Any, body: Body, *rest: Any, **named: Any) -> Any:
        def flat(*operands: Any) -> list[Any]:
            leaves, specs[0] = pytree.tree_flatten(body(*operands))
            return leaves

        specs: dict[int, pytree.TreeSpec] = {}
        results = call(op, flat, *rest, **named)
        if not specs:  # an associative scan of one element never calls its body
            flat(*rest[0], *rest[0], *rest[1])
        return pytree.tree_unflatten(results, specs[0])

    return nested


def _calling(loop: Body) -> Callable[[Body], Body]:
    def call(op: Any, *operands: Any, mutated_arg_indices: str = "") -> tuple[Tensor, ...]:
        if mutated_arg_indices:
            raise UnsupportedError(f"the body of {op} writes to a tensor from outside it")
        return tuple(loop(*operands))

    return lambda _: call


_OPS: dict[str, Body] = {
    "torch._higher_order_ops.scan:ScanOp": _scan,
    "torch._higher_order_ops.map:MapImpl": _map,
    "torch._higher_order_ops.associative_scan:AssociativeScanOp": _associative_scan,
}

# With combine_mode="generic", torch unrolls the scan, which fixes its length. This keeps the op.
GENERIC_SCAN = Patch(
    "torch._higher_order_ops.associative_scan:",
    "generic_associative_scan",
    _at_any_length,
    all_threads=True,  # Dynamo may trace it, and cannot trace a test of the thread
)
# For tracing a captured graph again: where it calls one of these ops, the new graph has the loop.
AS_WHILE_LOOPS = [Patch(op, "__call__", _calling(loop)) for op, loop in _OPS.items()]
# For running a model with compilation turned off: only Dynamo restores their results' nesting.
WITHOUT_DYNAMO = [Patch(op, "__call__", _nested_as_its_body) for op in _OPS]
