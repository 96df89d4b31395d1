"""Removes the fake tensors that tracing leaves in caches outside a module.

A model may cache a table in a class attribute, a global, a closure or an `lru_cache`. Later eager
calls would return that fake tensor. Other changes out there are the caller's own, and stay.
"""

import collections
import contextlib
import functools
import gc
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree

_DEEPEST = 4  # how many functions and containers are followed from a module
_LONGEST = 1000  # a longer container is data, and is not searched for caches
_FOREIGN = {*sys.stdlib_module_names, "delegate", "numpy", "torch"}
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)  # subclasses may load lazily
_LRU_CACHE = type(functools.lru_cache(print))


@contextlib.contextmanager
def without_leaks(model: torch.nn.Module) -> Iterator[None]:
    caches = _Caches()
    for module in model.modules():
        for value in (type(module), *vars(module).values()):
            caches.visit(value, 0)
    try:
        yield
    finally:
        for clean in caches.cleaners:
            clean()


class _Caches:
    """Finds the places that the model's code names, each with a function that cleans it."""

    def __init__(self) -> None:
        self.cleaners: list[Callable[[], None]] = []
        self._depths: dict[int, int] = {}

    def visit(self, value: Any, depth: int) -> None:
        if depth >= self._depths.get(id(value), _DEEPEST + 1):
            return
        self._depths[id(value)] = depth
        for inner in self._watch(value):
            self.visit(inner, depth + 1)

    def _watch(self, value: Any) -> list[Any]:
        """Returns what `value` leads to."""
        kind = type(value)
        if kind is _LRU_CACHE:
            self.cleaners.append(functools.partial(_clear, value, value.cache_info().misses))
            return [value.__wrapped__]
        if kind in _DICTS:
            self.cleaners.append(functools.partial(_clean_dict, value, dict(value)))
            return [*value.values()] if len(value) <= _LONGEST else []
        if kind is list and len(value) <= _LONGEST:
            self.cleaners.append(functools.partial(_clean_list, value, list(value)))
            return value
        if kind in (staticmethod, classmethod, types.MethodType):
            return [value.__func__]
        if issubclass(kind, type):
            classes = [base for base in value.__mro__ if not _is_foreign(base)]
            for base in classes:
                self.cleaners.append(functools.partial(_clean_class, base, dict(vars(base))))
            return [member for base in classes for member in vars(base).values()]
        if kind is types.FunctionType and not _is_foreign(value):
            return self._watch_function(value)
        return []

    def _watch_function(self, function: types.FunctionType) -> list[Any]:
        scope = function.__globals__
        named = {name: scope[name] for name in function.__code__.co_names if name in scope}
        self.cleaners.append(functools.partial(_clean_globals, scope, named))
        found = [*named.values(), *(function.__defaults__ or ())]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                found.append(cell.cell_contents)
                self.cleaners.append(functools.partial(_clean_cell, cell, found[-1]))
        return found


def _is_foreign(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] in _FOREIGN


def _is_fake(value: Any) -> bool:
    return any(isinstance(x, FakeTensor | torch.SymInt) for x in pytree.tree_leaves(value))


def _leaked(current: Any, saved: dict[Any, Any]) -> list[Any]:
    return [key for key, x in [*current.items()] if x is not saved.get(key) and _is_fake(x)]


def _clear(function: Any, misses: int) -> None:
    # The cache shows its entries only to the garbage collector.
    if function.cache_info().misses != misses and _is_fake(gc.get_referents(function)):
        function.cache_clear()


def _clean_dict(current: dict[Any, Any], saved: dict[Any, Any]) -> None:
    for key in _leaked(current, saved):
        if key in saved:
            current[key] = saved[key]
        else:
            del current[key]


def _clean_list(current: list[Any], saved: list[Any]) -> None:
    if _leaked(dict(enumerate(current)), dict(enumerate(saved))):
        current[:] = saved


def _clean_class(owner: type, saved: dict[str, Any]) -> None:
    for name in _leaked(vars(owner), saved):
        if name in saved:
            setattr(owner, name, saved[name])
        else:
            delattr(owner, name)


def _clean_globals(scope: dict[str, Any], saved: dict[str, Any]) -> None:
    for name in _leaked({name: scope.get(name) for name in saved}, saved):
        scope[name] = saved[name]


def _clean_cell(cell: types.CellType, saved: Any) -> None:
    with contextlib.suppress(ValueError):
        if cell.cell_contents is not saved and _is_fake(cell.cell_contents):
            cell.cell_contents = saved
