"""Download buffers in this process's own memory, which Dawn pins and imports.

Unlike a driver's mapping, that memory outlives the device, so results can stay in it uncopied.
"""

from __future__ import annotations

import mmap
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from delegate.runtime.backends.c_api import CGpu
from delegate.runtime.backends.interface import Adapter, Buffer
from delegate.runtime.backends.python_api import PythonStaging
from delegate.schema.errors import DeviceError

Importer: TypeAlias = Callable[[memoryview], Buffer]

FEATURE = "host-mapped-pointer"
_TRIED_DRIVERS = ("NVIDIA", "llvmpipe")
_HUGE_PAGE = 2 << 20
_SMALL_ALIGNMENT = 64 << 10  # the largest size of an ordinary page

_every: weakref.WeakSet[_Pages] = weakref.WeakSet()


def suits(adapter: Adapter) -> bool:
    is_tried = any(driver in adapter.name for driver in _TRIED_DRIVERS)
    return sys.platform == "linux" and is_tried and FEATURE in adapter.features


def works(gpu: CGpu, imported: Importer) -> bool:
    """A sandbox may forbid pinning. Dawn then gives the device up."""
    with suppress(DeviceError):
        source, target = gpu.buffer(4), PinnedStaging(gpu, 4, imported)
        gpu.write(source, memoryview(b"pins"))
        gpu.submit(gpu.record([(source, 0, target.buffer, 0, 4)], [], []))
        return target.read(4) == b"pins"
    return False


class PinnedStaging(PythonStaging):
    """Always mapped, so a request only asks when the submits so far are done."""

    _gpu: CGpu

    def __init__(self, gpu: CGpu, nbytes: int, imported: Importer) -> None:
        self._gpu, self.requested = gpu, False
        self._pages, self._memory = _aligned(nbytes)
        self.buffer = imported(self._memory)
        self._signal, self._future = gpu.api.signal_for(self), None

    def request(self) -> None:
        queue, signal = self._gpu.native.queue._internal, self._signal
        del signal.status[:]  # not `clear()`: a call would let Ctrl-C land between these lines
        self.requested, self._future = True, None
        self._future = self._gpu.api.lib.wgpuQueueOnSubmittedWorkDone(queue, signal.queue_info)

    def view(self) -> memoryview:
        gpu, status = self._gpu, self._signal.status
        if not status:
            gpu.wait_for(self._future, self._signal)
        if status[0] != gpu.api.lib.WGPUQueueWorkDoneStatus_Success:
            raise gpu.failure("wait for a buffer", f"status {status[0]}")
        gpu.check()
        return self._memory

    def release(self) -> None:
        self.requested = False

    def lend(self) -> np.ndarray[Any, Any]:
        content = np.frombuffer(self._memory, np.uint8)
        self._pages.loan = weakref.ref(content)
        return content

    @property
    def is_lent(self) -> bool:
        return self._pages.is_lent


class _Pages(mmap.mmap):
    """Results keep these alive, but not the buffer or the device."""

    loan: weakref.ref[np.ndarray[Any, Any]] | None = None
    is_inherited = False  # by a forked child

    @property
    def is_lent(self) -> bool:
        return self.is_inherited or (self.loan is not None and self.loan() is not None)


def _aligned(nbytes: int) -> tuple[_Pages, memoryview]:
    """A forked child does not get these pages, as copy-on-write would part them from the GPU's."""
    assert sys.platform == "linux"
    unit = _HUGE_PAGE if nbytes >= _HUGE_PAGE // 4 else _SMALL_ALIGNMENT
    nbytes += -nbytes % unit
    try:
        memory = _Pages(-1, nbytes + unit, mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_DONTFORK)
    except OSError as error:
        raise DeviceError(f"could not allocate {nbytes:,} bytes of host memory: {error}") from None
    with suppress(OSError):  # the kernel may have no huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    _every.add(memory)
    start = -np.frombuffer(memory, np.uint8).ctypes.data % unit
    return memory, memoryview(memory)[start : start + nbytes]


def _before_fork() -> None:
    """A child gets the results that are alive, and so the GPU never writes to their pages again."""
    assert sys.platform == "linux"
    for pages in list(_every):
        if pages.is_lent:
            pages.is_inherited = True
            pages.madvise(mmap.MADV_DOFORK)


if sys.platform == "linux":
    os.register_at_fork(before=_before_fork)
