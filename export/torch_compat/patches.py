"""The one context in which torch is patched.

Torch's tracer keeps its state in globals, so the context holds a lock and exports take turns. A
patch acts only on the thread that holds the lock; other threads get torch's own behaviour.
"""

import contextlib
import functools
import pkgutil
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from delegate.schema.errors import UnsupportedError

_LOCK = threading.RLock()


class Patch(NamedTuple):
    owner: str  # a module, class or dict, as "package.module:Class"
    name: Any  # the attribute, or the dict's key
    replace: Callable[[Any], Any]  # from the original to its replacement
    all_threads: bool = False  # for a replacement that changes no other thread's results


@contextlib.contextmanager
def patched(patches: Iterable[Patch] = ()) -> Iterator[None]:
    """Holds the lock with these patches applied. It can be nested."""
    with _LOCK, contextlib.ExitStack() as undo:
        for patch in patches:
            _apply(patch, undo)
        yield


def _apply(patch: Patch, undo: contextlib.ExitStack) -> None:
    try:
        owner = pkgutil.resolve_name(patch.owner)
        original = owner[patch.name] if isinstance(owner, dict) else getattr(owner, patch.name)
    except (ImportError, AttributeError, KeyError):
        raise UnsupportedError(
            f"export patches {patch.name} in {patch.owner.replace(':', '.')}, which torch "
            f"{torch.__version__} does not have: upgrade delegate, or use an older torch"
        ) from None
    assign = owner.__setitem__ if isinstance(owner, dict) else functools.partial(setattr, owner)
    replacement = patch.replace(original)
    if not patch.all_threads:
        replacement = _for_this_thread(replacement, original, undo)
    assign(patch.name, replacement)
    undo.callback(assign, patch.name, original)


def _for_this_thread(replacement: Any, original: Any, undo: contextlib.ExitStack) -> Any:
    """A function or class attribute that is the original elsewhere, and after `undo`."""
    threads = {threading.get_ident()}
    undo.callback(threads.clear)

    def current() -> Any:
        return replacement if threading.get_ident() in threads else original

    if not callable(original):
        return _ClassAttribute(current)
    return functools.wraps(original)(lambda *args, **kwargs: current()(*args, **kwargs))


class _ClassAttribute:
    def __init__(self, current: Callable[[], Any]) -> None:
        self._current = current

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._current()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides torch's warnings about its own internals."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        warnings.filterwarnings("ignore", r"The tensor attributes? \S*_flat_weights")
        yield
