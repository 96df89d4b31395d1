"""Works through a list of inputs: the host prepares the next part while the GPU runs this one."""

import contextlib
import importlib.util
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from delegate.pipelines.base import library
from delegate.schema.errors import InputError

T = TypeVar("T")
U = TypeVar("U")

_QUIET_SECONDS = 1  # a call that ends sooner shows no bar, unless one is asked for


def listed(inputs: Any, expected: str) -> list[Any]:
    """`expected` names one input, as in "a text"."""
    if isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes | Mapping | set):
        with contextlib.suppress(TypeError):  # as for an array with no dims
            items = list(inputs)
            if not items:
                raise InputError(f"the list is empty: expected {expected}, or a list of them")
            return items
    raise InputError(f"expected {expected}, or a list of them, found {type(inputs).__name__}")


def checked_count(name: str, value: Any, most: int = sys.maxsize) -> int:
    with contextlib.suppress(TypeError):
        if 1 <= operator.index(value) <= most and not isinstance(value, bool):
            return operator.index(value)
    limits = "of 1 or more" if most == sys.maxsize else f"from 1 to {most}"
    raise InputError(f"{name}: expected an integer {limits}, found {value!r:.40}")


def prefetched(prepare: Callable[[T], U], parts: Sequence[T]) -> Iterator[U]:
    """`map`, with each next result made on a thread while the caller uses this one."""
    if len(parts) == 1:
        yield prepare(parts[0])
        return
    with ThreadPoolExecutor(1) as thread:
        ahead = thread.submit(prepare, parts[0])
        for part in parts[1:]:
            ready, ahead = ahead, thread.submit(prepare, part)
            yield ready.result()
        yield ahead.result()


@contextlib.contextmanager
def progress_bar(total: int, unit: str, shown: bool | None) -> Iterator[Callable[[int], object]]:
    """Yields a function that counts finished inputs. By default a terminal shows the bar."""
    delay = 0 if shown else _QUIET_SECONDS
    if shown is None and total > 1 and sys.stderr is not None:
        shown = sys.stderr.isatty() and importlib.util.find_spec("tqdm") is not None
    if not shown:
        yield lambda count: None
        return
    with library("tqdm", "text").tqdm(total=total, unit=unit, leave=False, delay=delay) as bar:
        yield bar.update
