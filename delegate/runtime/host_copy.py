"""Copies between arrays and mapped buffers. One core copies far slower than the bus carries."""

from __future__ import annotations

import ctypes
import mmap
import os
import threading
from collections import deque
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from typing import Any

import numpy as np

from delegate.runtime.threads import can_start_threads

_MOST_HELPERS = min(3, (os.cpu_count() or 1) - 1)
_BYTES_PER_THREAD = 800 << 10
_HEAD_START_BYTES = 800 << 10  # what the caller copies while the helpers wake
_LEAST_TOUCHED_BYTES = 128 << 10  # smaller arrays come from pages that the allocator keeps


def copy(target: np.ndarray[Any, Any], source: np.ndarray[Any, Any], mapping: object) -> None:
    """`mapping` owns the memory of one of them. `target` is contiguous."""
    helpers = min(source.nbytes // _BYTES_PER_THREAD - 1, _MOST_HELPERS)
    if helpers > 0 and source.flags.c_contiguous and can_start_threads():
        _SharedCopy(target, source, mapping).run(helpers)
    else:
        target[...] = source


def touch_pages(array: np.ndarray[Any, Any]) -> None:
    """Takes a new array's page faults now, while the GPU works, and not in the copy after it."""
    if array.nbytes >= _LEAST_TOUCHED_BYTES:
        array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE] = 0


class _SharedCopy:
    """Each thread takes one part, since every turn at the interpreter's lock may put it to sleep.
    The caller also takes the parts of helpers that are late."""

    def __init__(self, target: Any, source: Any, mapping: object) -> None:
        assert target.nbytes == source.nbytes and target.flags.c_contiguous
        self._owners = target, source, mapping  # an interrupted call drops them while helpers copy
        self._to, self._from, self._nbytes = target.ctypes.data, source.ctypes.data, source.nbytes
        self._parts: deque[tuple[int, int, int]] = deque()
        self._done: SimpleQueue[None] = SimpleQueue()

    def run(self, helpers: int) -> None:
        each = (self._nbytes - _HEAD_START_BYTES) // (helpers + 1)
        own = helpers * each
        self._parts.extend((self._to + at, self._from + at, each) for at in range(0, own, each))
        with suppress(RuntimeError):  # Python has begun to exit, or has no thread to spare
            for helper in range(helpers):
                _inbox(helper).put(self)
        ctypes.memmove(self._to + own, self._from + own, self._nbytes - own)
        self.take_parts()
        for _ in range(helpers):
            self._done.get()

    def take_parts(self) -> None:
        with suppress(IndexError):
            while True:
                ctypes.memmove(*self._parts.popleft())
                self._done.put(None)


@cache
def _inbox(helper: int) -> SimpleQueue[_SharedCopy]:
    """A helper's queue. A thread pool would take longer to hand over a part than to copy it."""
    inbox: SimpleQueue[_SharedCopy] = SimpleQueue()

    def serve() -> None:
        while True:
            inbox.get().take_parts()

    threading.Thread(target=serve, name=f"delegate-copy-{helper}", daemon=True).start()
    return inbox
