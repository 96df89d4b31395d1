"""Copies between arrays and mapped buffers. One core copies far slower than the bus carries."""

from __future__ import annotations

import mmap
import os
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from typing import Any

import numpy as np

from delegate.runtime.threads import can_start_threads

_MOST_HELPERS = min(5, (os.cpu_count() or 1) - 1)
_BYTES_PER_THREAD = 1 << 20
_LEAST_CHUNK_BYTES = 256 << 10
_LEAST_TOUCHED_BYTES = 128 << 10  # smaller arrays come from pages that the allocator keeps


def copy(target: np.ndarray[Any, Any], source: np.ndarray[Any, Any], mapping: object) -> None:
    """`mapping` owns the memory of one of them."""
    helpers = min(source.nbytes // _BYTES_PER_THREAD - 1, _MOST_HELPERS)
    if helpers > 0 and source.flags.c_contiguous and can_start_threads():
        _SharedCopy(target.reshape(-1), source.reshape(-1), mapping).run(helpers)
    else:
        target[...] = source


def touch_pages(array: np.ndarray[Any, Any]) -> None:
    """Takes a new array's page faults now, while the GPU works, and not in the copy after it."""
    if array.nbytes >= _LEAST_TOUCHED_BYTES:
        array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE] = 0


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_HELPERS, "delegate-copy")


class _SharedCopy:
    """Waking a thread can take as long as copying half a megabyte. So each thread wakes only the
    next one, and takes chunks that shrink towards the end: one that comes late delays nothing."""

    def __init__(self, target: Any, source: Any, mapping: object) -> None:
        self._target, self._source = target, source
        self._mapping = mapping  # an interrupted call may drop it while helpers still copy
        self._chunks: deque[slice] = deque()
        self._done: SimpleQueue[None] = SimpleQueue()

    def run(self, helpers: int) -> None:
        start, size, least = 0, self._source.size, _LEAST_CHUNK_BYTES // self._source.itemsize
        while start < size:
            end = start + max(least, (size - start) // (helpers + 2))
            self._chunks.append(slice(start, end))
            start = end
        count = len(self._chunks)
        self._work(helpers)
        for _ in range(count):
            self._done.get()

    def _work(self, helpers: int) -> None:
        if helpers and self._chunks:
            with suppress(RuntimeError):  # Python has begun to exit, or has no thread to spare
                _pool().submit(self._work, helpers - 1)
        with suppress(IndexError):
            while True:
                chunk = self._chunks.popleft()
                self._target[chunk] = self._source[chunk]
                self._done.put(None)
