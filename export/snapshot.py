"""Finds and undoes what running a module changes in it.

A deep copy would not do: closures and hooks would still refer to the original, and some attributes,
such as locks, cannot be copied.
"""

import collections
import contextlib
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from delegate.export.memory import storage_bytes, storage_key
from delegate.schema.errors import UnsupportedError

BACKUP_BYTES = 2**25  # the most that is copied of the tensors that no graph is known to write
_DEEPEST = 6  # how many containers and objects are followed from a module
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_ABSENT = object()

Namespace = MutableMapping[Any, Any]


class Change(NamedTuple):
    path: str  # as in "self.encoder.cache"
    undo: Callable[[], Any]
    old: Any  # the value that was replaced, or the one that was written to
    slot: tuple[Namespace, Any] | None = None  # the dict and key, if it is an assignment


class _Saved(NamedTuple):
    path: str
    tensor: Tensor
    view: Tensor  # keeps the storage, shape and strides that the tensor had
    version: int


class _Slots(MutableMapping[str, Any]):
    """What `vars` is for other objects."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._members = {
            name: member
            for base in type(owner).__mro__
            if vars(base).get("__slots__")
            for name, member in vars(base).items()
            if isinstance(member, types.MemberDescriptorType)
        }

    def __getitem__(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return self._members[name].__get__(self._owner)
        raise KeyError(name)

    def __setitem__(self, name: str, value: Any) -> None:
        self._members[name].__set__(self._owner, value)

    def __delitem__(self, name: str) -> None:
        self._members[name].__delete__(self._owner)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._members if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Snapshot:
    """The attributes of a module and of its submodules, and the values of their tensors."""

    def __init__(
        self,
        model: torch.nn.Module | None,
        others: Mapping[str, Tensor] | None = None,
        written: Iterable[Tensor] = (),
    ) -> None:
        """`others` are watched too, by name. Those in `written` are backed up at any size."""
        self._dicts: list[tuple[Callable[[Any], str], Namespace, dict[Any, Any]]] = []
        self._collections: list[tuple[str, Any, list[Any]]] = []
        self._arrays: list[tuple[str, Any, Any]] = []
        self._tensors: list[_Saved] = []
        self._seen: set[int] = set()
        self._visit("self", model, 0)
        known = {id(saved.tensor) for saved in self._tensors}
        for name, tensor in (others or {}).items():
            if id(tensor) not in known:
                self._visit(name, tensor, 0)
        self._sharers = collections.Counter(storage_key(saved.view) for saved in self._tensors)
        self._backups: dict[Any, tuple[Tensor, Tensor]] = {}
        self._back_up({storage_key(tensor) for tensor in written})

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *exception: object) -> None:
        self.restore()

    def is_shared(self, tensor: Tensor) -> bool:
        """Whether several attributes hold this tensor, or views of its storage."""
        return self._sharers[storage_key(tensor)] > 1

    def changes(self) -> list[Change]:
        return [*self._assignments(), *self._edits(), *self._writes()]

    def restore(self) -> None:
        for change in self.changes():
            change.undo()
        for _, current, saved in self._dicts:
            if list(current) != list(saved):  # the order of buffers and modules matters
                current.clear()
                current.update(saved)

    def _visit(self, path: str, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            if _has_plain_storage(value):
                self._tensors.append(_Saved(path, value, value.data, _version(value)))
            return
        depth = 0 if isinstance(value, torch.nn.Module) else depth + 1
        if isinstance(value, str | int | float | None) or depth > _DEEPEST:
            return
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, dict):
            self._visit_dict(lambda key: f"{path}[{key!r}]", value, depth)
        elif isinstance(value, list | tuple | set | collections.deque):
            if not isinstance(value, tuple):
                self._collections.append((path, value, list(value)))
            for index, item in enumerate(value):
                self._visit(f"{path}[{index}]", item, depth)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes <= BACKUP_BYTES:
                self._arrays.append((path, value, value.copy()))
        elif _is_model_data(value):
            if hasattr(type(value), "__slots__"):
                self._visit_dict(lambda key: f"{path}.{key}", _Slots(value), depth)
            attributes = getattr(value, "__dict__", {})
            for registry in filter(attributes.__contains__, _REGISTRIES):
                if isinstance(attributes[registry], dict):
                    self._seen.add(id(attributes[registry]))
                    self._visit_dict(lambda key: f"{path}.{key}", attributes[registry], depth)
            self._visit_dict(lambda key: f"{path}.{key}", attributes, depth)

    def _visit_dict(self, name: Callable[[Any], str], items: Namespace, depth: int) -> None:
        self._dicts.append((name, items, dict(items)))
        for key, item in items.items():
            self._visit(name(key), item, depth)

    def _back_up(self, written: set[Any]) -> None:
        def priority(saved: _Saved) -> tuple[bool, int]:
            return isinstance(saved.tensor, torch.nn.Parameter), saved.view.nbytes

        left = BACKUP_BYTES
        for saved in sorted(self._tensors, key=priority):
            key, storage = storage_key(saved.view), saved.view.untyped_storage()
            if key not in self._backups and (key in written or storage.nbytes() <= left):
                left -= 0 if key in written else storage.nbytes()
                content = storage_bytes(saved.view)
                self._backups[key] = content, content.clone()

    def _assignments(self) -> Iterator[Change]:
        for name, current, saved in self._dicts:
            for key in [*saved, *(key for key in current if key not in saved)]:
                old, new = saved.get(key, _ABSENT), current.get(key, _ABSENT)
                is_scalar = type(old) is type(new) and type(old) in (int, float, str)
                if old is not new and not (is_scalar and old == new):
                    undo = functools.partial(_assign, current, key, old)
                    yield Change(name(key), undo, old, (current, key))

    def _edits(self) -> Iterator[Change]:
        for path, current, items in self._collections:
            if len(current) != len(items) or not all(map(operator.is_, current, items)):
                yield Change(path, functools.partial(_refill, current, items), current)
        for path, array, saved in self._arrays:
            if array.tobytes() != saved.tobytes():
                yield Change(path, functools.partial(np.copyto, array, saved), array)

    def _writes(self) -> Iterator[Change]:
        written = {key for key, pair in self._backups.items() if not _are_equal(*pair)}
        for path, tensor, view, version in self._tensors:
            key = storage_key(view)
            if _place(tensor) != _place(view):
                yield Change(path, functools.partial(setattr, tensor, "data", view), view)
            if key in written:
                yield Change(path, functools.partial(Tensor.copy_, *self._backups[key]), view)
            elif key not in self._backups and _version(tensor) != version:
                raise UnsupportedError(
                    f"the model wrote to {path} in a way that tracing does not record. That tensor "
                    "was too large to back up, so it has changed"
                )


def _has_plain_storage(x: Tensor) -> bool:
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided
    return is_plain and not (x.is_meta or x.is_nested)


def _is_model_data(value: Any) -> bool:
    """False for code, and for the standard library's loggers, queues, threads and files."""
    if isinstance(value, torch.nn.Module | types.SimpleNamespace):
        return True
    package = str(type(value).__module__).partition(".")[0]
    if package in sys.stdlib_module_names or package == "torch" or isinstance(value, type):
        return False
    return isinstance(getattr(value, "__dict__", None), dict) or hasattr(type(value), "__slots__")


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def _place(x: Tensor) -> tuple[Any, ...]:
    return storage_key(x), x.storage_offset(), x.shape, x.stride(), x.dtype


def _are_equal(a: Tensor, b: Tensor) -> bool:
    """Compares bytes eight at a time where it can, which is that much faster."""
    return torch.equal(*(x if len(x) % 8 or not len(x) else x.view(torch.int64) for x in (a, b)))


def _assign(items: Namespace, key: Any, value: Any) -> None:
    if value is _ABSENT:
        del items[key]
    else:
        items[key] = value


def _refill(collection: Any, items: list[Any]) -> None:
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(items)
