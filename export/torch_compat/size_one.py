"""Finds the dims for which a model does something else at size 1.

Tracing takes every dynamic size to be 2 or more, and records nothing about `if n == 1`. Nor does it
squeeze such a dim. Mostly the result is the same, so the graph is tried against the model to tell.
"""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from delegate.export.names import aten
from delegate.export.torch_compat.patches import Patch, patched

NEVER_ONE = "delegate_never_one"  # where a graph module's `meta` holds what was found

# These branch on size 1 all the time, and only for speed.
_TRUSTED_PACKAGES = ("torch", "transformers", "delegate")


@contextlib.contextmanager
def watch_branches() -> Iterator[list[torch.SymBool]]:
    """Collects the conditions on sizes that the model's own code branches on."""
    conditions: list[torch.SymBool] = []
    decide = torch.SymBool.__bool__

    # As a property this has returned before torch decides, and notes who asked.
    def record(condition: torch.SymBool) -> Callable[[], bool]:
        module = sys._getframe(1).f_globals.get("__name__", "")
        if module.partition(".")[0] not in _TRUSTED_PACKAGES:
            conditions.append(condition)
        return functools.partial(decide, condition)

    with patched([Patch("torch:SymBool", "__bool__", lambda _: property(record), True)]):
        yield conditions


def symbols_wrong_at_one(
    program: ExportedProgram,
    model: torch.nn.Module | None = None,
    conditions: Sequence[torch.SymBool] = (),
) -> set[sympy.Symbol]:
    branching = {
        symbol
        for condition in conditions
        for symbol in condition.node.expr.free_symbols
        if condition.node.hint is not None
        and condition.node.expr.subs(symbol, 1) != sympy.sympify(condition.node.hint)
    }
    squeezed = {
        symbol
        for _, sizes in _squeezes(program.graph)
        for size in sizes.values()
        if isinstance(size, torch.SymInt) and size.node.hint is not None
        for symbol in size.node.expr.free_symbols
    }
    return {
        symbol
        for symbol in branching | squeezed
        if not _agrees_at_one(model, program, symbol, same_rank=symbol not in squeezed)
    }


def _squeezes(graph: fx.Graph) -> Iterator[tuple[Any, dict[int, Any]]]:
    """Each squeeze, with the sizes of the dims that it looks at."""
    for node in graph.nodes:
        if getattr(node.target, "overloadpacket", None) in (aten.squeeze, aten.squeeze_):
            shape = node.args[0].meta["val"].shape
            dims = pytree.tree_leaves(node.args[1:]) if node.args[1:] else range(len(shape))
            yield node, {dim: shape[dim] for dim in dims if shape}


def _as_traced(program: ExportedProgram) -> torch.nn.Module:
    """The graph as we run it: a squeeze leaves the dims that vary."""
    module: Any = program.module(check_guards=False)
    for node, sizes in _squeezes(module.graph):
        ones = [dim for dim, size in sizes.items() if statically_known_true(size == 1)]
        node.target, node.args = node.target.overloadpacket.dims, (node.args[0], ones)
    module.recompile()
    return module


def _agrees_at_one(
    model: torch.nn.Module | None, program: ExportedProgram, symbol: sympy.Symbol, same_rank: bool
) -> bool:
    names = program.graph_signature.user_inputs
    traced = {
        node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")
    }
    leaves, spec = pytree.tree_flatten(program.example_inputs)

    def run(module: torch.nn.Module) -> list[Any]:
        shrunk = [_shrink(leaf, traced.get(str(name)), symbol) for leaf, name in zip(leaves, names)]
        args, kwargs = pytree.tree_unflatten(shrunk, spec)
        shared: dict[int, Any] = {id(weight): weight for weight in module.parameters()}
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            results = pytree.tree_leaves(copy.deepcopy(module, shared)(*args, **kwargs))
        return results if same_rank else pytree.tree_map_only(torch.Tensor, torch.squeeze, results)

    try:
        expected = run(program.module(check_guards=False) if model is None else model)
        found = run(_as_traced(program))
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4, equal_nan=True)
    except Exception:  # a model that raises at size 1 is right to have that size refused
        return False
    return True


def _shrink(example: Any, traced: Any, symbol: sympy.Symbol) -> Any:
    """An input as it is when the symbol is 1. Floats are redrawn, as zeros hide differences."""

    def size_at_one(size: Any, given: Any) -> Any:
        depends = isinstance(size, torch.SymInt) and size.node.expr.has(symbol)
        return int(size.node.expr.subs(symbol, 1)) if depends else given

    if not isinstance(example, torch.Tensor):
        return size_at_one(traced, example)
    part = example[tuple(map(slice, map(size_at_one, traced.shape, example.shape)))].clone()
    if part.is_floating_point():
        part += torch.rand(part.shape, generator=torch.Generator().manual_seed(0)).to(part) / 4
    return part
