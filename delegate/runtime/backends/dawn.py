"""The backend on Dawn, through wgpudawn: the extra `dawn`. Only Dawn offers subgroup matrices."""

from __future__ import annotations

import ctypes
import os
import re
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

import wgpudawn
from wgpudawn.backends.dawn import _api, extras

from delegate.ops.ir.caps import MatrixShape
from delegate.runtime.backends import c_api, pinned
from delegate.runtime.backends.interface import (
    Adapter,
    Buffer,
    Command,
    Copy,
    Gpu,
    Lender,
    Recording,
)
from delegate.runtime.backends.python_api import NativeBuffer, described
from delegate.schema.errors import DeviceError

_THREAD_SAFETY = "implicit-device-synchronization"
_ADAPTER_TOGGLES = (
    "allow_unsafe_apis",  # subgroup matrices are experimental
    "use_vulkan_memory_model",  # and need this
    "vulkan_enable_f16_on_nvidia",
)
_DEVICE_TOGGLES = (
    "disable_workgroup_init",  # no kernel reads workgroup memory that it has not written
    "enable_integer_range_analysis_in_robustness",  # drops only the clamps that are redundant
)
# Dawn translates commands when they are submitted. In parts, the GPU starts on the first while
# the later ones are translated. Each part costs the GPU a pause, so there are few.
_LEAST_PART, _PART_GROWTH = 12, 4
_WAIT_NANOSECONDS = 100_000_000  # Ctrl-C is handled between waits
_DAWN_LOG_ENTRY = re.compile(rb"^(?:Warning|Error|Info): .*\n(?:[ \t].*\n|\r?\n)*", re.MULTILINE)

_ffi, _lib = _api.ffi, _api.lib
_C_API = c_api.CApi(_ffi, _lib, _lib.WGPUCallbackMode_AllowProcessEvents)

_imported: dict[int, memoryview] = {}  # host memory by its address, until Dawn is done with it
_dispose = _ffi.callback("void(uintptr_t)", _imported.__delitem__)  # runs no Python code
# Never freed: Dawn may call back at exit, and a forked child must not unmap what it did not get.
ctypes.pythonapi.Py_IncRef(ctypes.py_object((_imported, _dispose)))


class _Errors(threading.local):
    """wgpudawn keeps one list of errors for all threads, so one thread could take another's, which
    would carry on as if its call had worked. Dawn reports on the calling thread, so while a thread
    is in one of our calls, its errors come here instead."""

    messages: list[str] | None = None


def _handle_error(kind: str, message: str) -> None:
    if _errors.messages is None:
        _handle_others(kind, message)
    else:
        _errors.messages.append(message)


_errors = _Errors()
_handle_others, _api.error_handler.handle_error = _api.error_handler.handle_error, _handle_error


@contextmanager
def _without_dawns_log() -> Iterator[None]:
    """Dawn writes warnings straight to stderr as it looks at adapters. Other text is passed on."""
    try:
        stderr = os.dup(2)
    except OSError:  # there is no stderr
        yield
        return
    with tempfile.TemporaryFile() as captured:
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            captured.seek(0)
            with suppress(OSError):  # as on a full disk; a log must not stop the work
                os.write(2, _DAWN_LOG_ENTRY.sub(b"", captured.read()))


def adapters() -> list[Adapter]:
    with suppress(RuntimeError):  # the application made the instance, with toggles of its own
        extras.set_instance_extras(backends=["Primary"], enable_toggles=_ADAPTER_TOGGLES)
    with _without_dawns_log():
        found = _api.gpu._enumerate_all_adapters()  # the public list merges GPUs of one model
    return [_described(native) for native in found]


def _least_subgroup(native: Any) -> int:
    """The Python classes misspell this field, and so always report their default."""
    info = _ffi.new("WGPUAdapterInfo *")
    _lib.wgpuAdapterGetInfo(native._internal, info)
    least: int = info.subgroupMinSize
    _lib.wgpuAdapterInfoFreeMembers(info[0])
    return least


def _described(native: Any) -> Adapter:
    configs = extras.get_adapter_properties(native).get("subgroup_matrix_configs", ())
    matrices = [
        MatrixShape(
            c["m"],
            c["n"],
            c["k"],
            c["component_type"],
            (c["min_subgroup_size"], c["max_subgroup_size"]),
        )
        for c in configs
        if c["result_component_type"] == "f32"
    ]
    return described(native, _least_subgroup(native), matrices)


def open(adapter: Adapter, features: Sequence[str], limits: Mapping[str, int]) -> Gpu:
    if features and c_api.is_wanted() and pinned.suits(adapter):
        gpu = _opened(adapter, [*features, pinned.FEATURE], limits)
        gpu.pins = pinned.works(gpu, gpu.imported)
        if not gpu.is_lost():
            return gpu
    return _opened(adapter, features, limits)


def _opened(adapter: Adapter, features: Sequence[str], limits: Mapping[str, int]) -> DawnGpu:
    wanted = [feature for feature in (*features, _THREAD_SAFETY) if feature in adapter.features]
    try:
        with _without_dawns_log():
            device = extras.request_device_sync(
                adapter.native,
                required_features=wanted,
                required_limits=dict(limits),
                enable_toggles=_DEVICE_TOGGLES,
                disable_toggles=["timestamp_quantization", "enable_spirv_validation"],
            )
    except (wgpudawn.GPUError, RuntimeError) as error:
        raise DeviceError(f"could not open the device: {str(error).strip()}") from None
    return DawnGpu(device, adapter)


def borrow(native: object) -> Gpu | None:
    if not isinstance(native, _api.GPUDevice):
        return None
    return DawnGpu(native, _described(native.adapter))


def device_of(native: object) -> object | None:
    return native._device if isinstance(native, _api.GPUBuffer) else None  # no public way to ask


def abandon() -> None:
    _api.libf = None  # wgpudawn's objects take that for the end of the interpreter
    _C_API.abandon()


class DawnGpu(c_api.CGpu):
    """A lost device ignores every call without an error, so `check` always asks."""

    library, api = "dawn", _C_API
    can_discard = True
    pins = False  # whether it can import host memory
    _errors = (wgpudawn.GPUError, RuntimeError)

    def __init__(self, device: Any, adapter: Adapter) -> None:
        super().__init__(device, adapter, c_api.is_wanted())
        self._is_thread_safe = _THREAD_SAFETY in self.features  # the application's may not be
        self._instance = _api.get_wgpu_instance()
        self._lost = _lib.wgpuDeviceGetLostFuture(device._internal)
        self._probe = self.buffer(4)

    def _is_done(self, future: Any, nanoseconds: int = 0) -> bool:
        waited = _ffi.new("WGPUFutureWaitInfo *", (future, 0))
        _lib.wgpuInstanceWaitAny(self._instance, 1, waited, nanoseconds)
        return bool(waited.completed)

    def is_lost(self) -> bool:
        return self.is_hung or self._is_done(self._lost)

    @contextmanager
    def reported(self, action: str) -> Iterator[None]:
        messages = _errors.messages = []
        try:
            with super().reported(action):
                yield
        finally:
            _errors.messages = None
        if messages:
            raise self.failure(action, messages[0])

    def _is_destroyed(self, native: Any) -> bool:
        """Dawn reports a destroyed buffer only on a submit, so this submits a copy of 0 bytes."""
        ends = [self.borrow(native), self._probe]
        source, target = ends if native.usage & wgpudawn.BufferUsage.COPY_SRC else ends[::-1]
        try:
            self.submit(self.record([(source, 0, target, 0, 0)], [], []))
        except DeviceError:
            self.check()
            return True
        return False

    def lender(self, nbytes: int) -> Lender | None:
        with suppress(DeviceError):
            if self.pins:
                self._return_host_memory()
                return pinned.PinnedStaging(self, nbytes, self.imported)
        return None

    def finish(self) -> None:
        super().finish()
        if self.pins:
            self._return_host_memory()

    def _return_host_memory(self) -> None:
        """A submit finds the imported memory that Dawn is done with. Only a tick gives it back."""
        with self.reported("unpin host memory"):
            self._queue.submit([])
            _lib.wgpuDeviceTick(self.native._internal)

    def imported(self, memory: memoryview) -> Buffer:
        """A buffer for downloads that lies in these whole pages."""
        nbytes, usage = len(memory), wgpudawn.BufferUsage.COPY_DST
        host = _ffi.new("WGPUBufferHostMappedPointer *")
        host.chain.sType = _lib.WGPUSType_BufferHostMappedPointer
        host.pointer = host.userdata = _ffi.from_buffer(memory)
        host.disposeCallback = _ffi.cast("WGPUCallback", _dispose)
        fields = {"nextInChain": _ffi.addressof(host.chain), "usage": usage, "size": nbytes}
        descriptor = _ffi.new("WGPUBufferDescriptor *", fields)
        _imported[self.api.address(host.pointer)] = memory
        self.objects_created += 1
        with self.reported(f"pin {nbytes:,} bytes of host memory"):
            handle = _lib.wgpuDeviceCreateBuffer(self.native._internal, descriptor)
            native = _api.GPUBuffer("", handle, self.native, nbytes, usage, "unmapped")
        self.check()
        return NativeBuffer(native)

    def _seconds_per_tick(self) -> float:
        return 1e-9

    def record(
        self,
        before: Sequence[Copy],
        commands: Sequence[Command],
        after: Sequence[Copy],
        is_queued: bool = False,
    ) -> Recording:
        if not self.raw:
            return super().record(before, commands, after)
        record, finish = self.api.record, _lib.wgpuCommandEncoderFinish
        parts: list[Any] = []
        with self.reported("record commands"):
            while not is_queued and (cut := len(commands) // _PART_GROWTH) >= _LEAST_PART:
                parts.append(record(self.native, (), commands[cut:], after, finish))
                commands, after = commands[:cut], ()
            return Recording([record(self.native, before, commands, after, finish), *parts[::-1]])

    def submit(self, recording: Recording) -> None:
        if not self.raw:
            super().submit(recording)
            return
        messages = _errors.messages = []  # as `reported` does, in less time
        try:
            for part in cast(list[Any], recording):
                _lib.wgpuQueueSubmit(self._queue._internal, 1, [part])
        finally:
            _errors.messages = None
        if messages:
            raise self.failure("submit commands", messages[0])
        self.check()

    def poll(self, future: Any, signal: c_api.Signal, waited: float) -> None:
        if future is None:  # an interrupt came between the request and our noting it
            self.wait()
            _lib.wgpuInstanceProcessEvents(self._instance)
        else:
            self._is_done(future, _WAIT_NANOSECONDS if waited else 0)
