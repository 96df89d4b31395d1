"""The fast host path: recording and mapping through webgpu.h, which both libraries expose by cffi.

That is three times as fast as their Python classes. It relies on `_internal`, each object's C
handle, and so on the pinned versions.
"""

from __future__ import annotations

import ctypes
import os
import time
import weakref
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from delegate.runtime.backends.interface import LOST, Adapter, Staging
from delegate.runtime.backends.python_api import PythonGpu, PythonStaging
from delegate.schema.errors import DeviceError

_SPIN_SECONDS = 0.005  # waking from a blocking wait would cost a short call a third more
_LONGEST_WAIT_SECONDS = 300  # a software adapter compiles its shaders within a wait
_hung: list[CGpu] = []  # never freed, since that would wait for them


def is_wanted() -> bool:
    return os.environ.get("DELEGATE_HOST") != "public"


class CApi:
    """One library's webgpu.h."""

    def __init__(self, ffi: Any, lib: Any, callback_mode: int) -> None:
        self.ffi, self.lib = ffi, lib
        self._callback_mode = callback_mode
        self.free_signals: deque[Signal] = deque()  # never freed: the library may call back late
        # These three calls only record their arguments. ctypes can call them with the GIL held,
        # which cffi always drops, and that saves a third of a dispatch's time.
        names = ("SetPipeline", "SetBindGroup", "DispatchWorkgroups")
        pointers = (ffi.addressof(lib, f"wgpuComputePassEncoder{name}") for name in names)
        self._pass_functions = [ctypes.PYFUNCTYPE(None)(self.address(p)) for p in pointers]
        # The finalizer of command buffers is a partial: that runs no Python code, in which a Ctrl-C
        # would be lost, and `abandon` can redirect it.
        self._release = partial(lib.wgpuCommandBufferRelease)

    def address(self, pointer: Any) -> int:
        return int(self.ffi.cast("uintptr_t", pointer))

    def argument(self, pointer: Any) -> object:
        """The pointer as ctypes passes it, so that no call has to convert it again."""
        return ctypes.c_void_p.from_param(self.address(pointer))

    def abandon(self) -> None:
        """Command buffers are no longer released."""
        self._release.__setstate__((id, (), {}, None))  # type: ignore[attr-defined]

    def record(
        self,
        device: Any,
        before: Sequence[Any],
        commands: Sequence[Any],
        after: Sequence[Any],
        finish: Callable[[Any, Any], Any],
    ) -> Any:
        """A command buffer. Every mistake in the commands surfaces in `finish`."""
        lib, null = self.lib, self.ffi.NULL
        encoder = lib.wgpuDeviceCreateCommandEncoder(device._internal, null)
        try:
            self._copy(encoder, before)
            if commands:
                compute = lib.wgpuCommandEncoderBeginComputePass(encoder, null)
                use, bind, dispatch = self._pass_functions
                into = self.argument(compute)
                for pipeline, group, x, y in commands:
                    use(into, pipeline.address)
                    bind(into, 0, group.address, None, None)  # no dynamic offsets
                    dispatch(into, x, y, 1)
                lib.wgpuComputePassEncoderEnd(compute)
                lib.wgpuComputePassEncoderRelease(compute)
            self._copy(encoder, after)
            return self.ffi.gc(finish(encoder, null), self._release)
        finally:
            lib.wgpuCommandEncoderRelease(encoder)

    def _copy(self, encoder: Any, copies: Sequence[Any]) -> None:
        copy = self.lib.wgpuCommandEncoderCopyBufferToBuffer
        for source, start, target, offset, size in copies:
            copy(encoder, source.native._internal, start, target.native._internal, offset, size)

    def signal_for(self, owner: object) -> Signal:
        """An idle signal, which returns to the free list when `owner` is gone."""
        signal = self.idle_signal()
        weakref.finalize(owner, self.free_signals.append, signal).atexit = False
        return signal

    def idle_signal(self) -> Signal:
        signal = None
        with suppress(IndexError):
            signal = self.free_signals.popleft()
        if signal is None or not signal.status:
            self.free_signals.extend([signal] if signal else [])
            signal = Signal(self.ffi, self.lib, self._callback_mode)
        return signal


class Signal:
    """Where the library reports how a mapping, or the work in a queue, ended.

    The callback runs no Python code: a Ctrl-C during the wait would be raised in there, and be lost
    with the report. It takes only the first argument, as C's calling conventions allow.
    """

    def __init__(self, ffi: Any, lib: Any, mode: int) -> None:
        self.status: list[int] = [lib.WGPUMapAsyncStatus_Aborted]  # empty while it is awaited
        self._callback = ffi.callback("void(WGPUMapAsyncStatus)", self.status.append)
        self._pointer = ffi.new("WGPUBufferMapCallbackInfo *")
        self.info = self._pointer[0]
        self.info.mode = mode
        self.info.callback = ffi.cast("WGPUBufferMapCallback", self._callback)
        self._queue_pointer = ffi.new("WGPUQueueWorkDoneCallbackInfo *")
        self.queue_info = self._queue_pointer[0]
        self.queue_info.mode = mode
        self.queue_info.callback = ffi.cast("WGPUQueueWorkDoneCallback", self._callback)


class CGpu(PythonGpu):
    """Maps through the C API, unless DELEGATE_HOST=public. A backend records and submits."""

    api: CApi

    def __init__(self, device: Any, adapter: Adapter, raw: bool) -> None:
        super().__init__(device, adapter)
        self.raw = raw
        self.is_hung = False
        # A software adapter needs the core that spinning would take.
        self._spin_seconds = 0 if adapter.kind == "CPU" else _SPIN_SECONDS

    @abstractmethod
    def poll(self, future: Any, signal: Signal, waited: float) -> None:
        """Lets the library call back. If a wait has lasted `waited` > 0, it may block briefly."""

    def wait_for(self, future: Any, signal: Signal) -> None:
        start, waited = time.perf_counter(), 0.0
        while not signal.status:
            if waited > _LONGEST_WAIT_SECONDS and not self.is_hung:
                self.is_hung = True
                _hung.append(self)
            if self.is_hung:
                raise DeviceError(
                    f"the GPU did not answer for {_LONGEST_WAIT_SECONDS} s, so {LOST}"
                )
            waited = time.perf_counter() - start
            self.poll(future, signal, waited if waited > self._spin_seconds else 0)

    def wait(self) -> None:
        signal = self.api.idle_signal()
        try:
            del signal.status[:]
            done = self.api.lib.wgpuQueueOnSubmittedWorkDone(
                self._queue._internal, signal.queue_info
            )
            self.wait_for(done, signal)
        finally:
            self.api.free_signals.append(signal)

    def _address(self, native: Any) -> object:
        return self.api.argument(native._internal)

    def staging(self, nbytes: int, upload: bool) -> Staging:
        return (MappedStaging if self.raw else PythonStaging)(self, nbytes, upload)


class MappedStaging(PythonStaging):
    _gpu: CGpu

    def __init__(self, gpu: CGpu, nbytes: int, upload: bool) -> None:
        super().__init__(gpu, nbytes, upload)
        lib = self._lib = gpu.api.lib
        self._mode = 2 if upload else 1  # WGPUMapMode_Write or WGPUMapMode_Read
        self._locate = lib.wgpuBufferGetMappedRange if upload else lib.wgpuBufferGetConstMappedRange
        self._handle, self._future = self._native._internal, None
        self._signal = signal = gpu.api.signal_for(self)
        self._status, self._callback = signal.status, signal.info

    def request(self) -> None:
        start, nbytes = self._lib.wgpuBufferMapAsync, self.buffer.nbytes
        del self._status[:]  # not `clear()`: a call would let Ctrl-C land between these three lines
        self.requested, self._future = True, None
        self._future = start(self._handle, self._mode, 0, nbytes, self._callback)

    def view(self) -> memoryview:
        gpu, nbytes = self._gpu, self.buffer.nbytes
        if not self._status:
            gpu.wait_for(self._future, self._signal)
        if self._status[0] != self._lib.WGPUMapAsyncStatus_Success:
            raise gpu.failure("map a buffer", f"status {self._status[0]}")
        gpu.check()
        if not (start := self._locate(self._handle, 0, nbytes)):
            raise gpu.failure("map a buffer", "its memory is gone")
        return memoryview(gpu.api.ffi.buffer(start, nbytes))

    def release(self) -> None:
        self.requested = False
        self._lib.wgpuBufferUnmap(self._handle)
