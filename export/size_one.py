"""Finds the dims for which a model does something else at size 1.

Tracing takes every dynamic size to be 2 or more, and records nothing about `if n == 1`. Most such
branches are shortcuts with the same result, so the graph is tried against the model to tell.
"""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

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

    torch.SymBool.__bool__ = property(record)  # type: ignore[method-assign, assignment]
    try:
        yield conditions
    finally:
        torch.SymBool.__bool__ = decide  # type: ignore[method-assign]


def symbols_wrong_at_one(
    model: torch.nn.Module, program: ExportedProgram, conditions: list[torch.SymBool]
) -> set[sympy.Symbol]:
    suspects = {
        symbol
        for condition in conditions
        for symbol in condition.node.expr.free_symbols
        if condition.node.hint is not None
        and condition.node.expr.subs(symbol, 1) != sympy.sympify(condition.node.hint)
    }
    return {symbol for symbol in suspects if not _agrees_at_one(model, program, symbol)}


def _agrees_at_one(model: torch.nn.Module, program: ExportedProgram, symbol: sympy.Symbol) -> bool:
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
            return pytree.tree_leaves(copy.deepcopy(module, shared)(*args, **kwargs))

    try:
        expected, found = run(model), run(program.module(check_guards=False))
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
