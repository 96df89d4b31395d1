"""The one module that touches wgpu.

Recording, submitting and mapping go through wgpu's C API, which is three times as fast as its
Python classes. DELEGATE_HOST=public selects the Python classes instead.

wgpu-native aborts the process on a submit to a lost device, or of a destroyed or mapped buffer, and
on a look into a mapping of a lost device. So these are ruled out before each such call.
"""

from __future__ import annotations

import ctypes
import gc
import os
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import _api, extras

from delegate.runtime.backends.cffi_types import shortcut_type_parsing
from delegate.schema.errors import DeviceError

Buffer: TypeAlias = Any
Adapter: TypeAlias = Any
WgpuDevice: TypeAlias = Any
Recording: TypeAlias = Any
Submission: TypeAlias = int | None  # None stands for all that was submitted
Copy: TypeAlias = tuple[Buffer, int, Buffer, int, int]  # source, offset, target, offset, bytes

_KEPT_PIPELINES = 4096
_UPLOAD_CHUNK = 16 << 20  # more in flight makes the allocator take a second block for staging
_QUERIES_PER_SET = 4096
_HANDLE_BYTES = 17  # of a command buffer: a pointer, an id and a flag
_SPIN_SECONDS = 0.005  # waking from a blocking wait would cost a short call a third more
_RAW_VERSION = (0, 33)  # the C API changes between releases
_LOST = "the device was lost; load the program again"
_ffi, _lib, _checked_lib = _api.ffi, _api.lib, _api.libf
shortcut_type_parsing(_ffi)


class Source(NamedTuple):
    code: str
    bindings: tuple[str, ...]  # each "storage", "read-only-storage" or "uniform"


class ShaderError(DeviceError):
    source: Source


class Handle(NamedTuple):
    """One of wgpu's objects, with its address for the C API."""

    owner: Any
    address: ctypes.c_void_p


class Pipeline(NamedTuple):
    handle: Handle
    layout: Any


class Command(NamedTuple):
    pipeline: Handle
    group: Handle
    x: int
    y: int


def _address(pointer: Any) -> int:
    return int(_ffi.cast("uintptr_t", pointer))


def _handle(owner: Any) -> Handle:
    return Handle(owner, ctypes.c_void_p(_address(owner._internal)))


@cache
def _pass_functions() -> list[Any]:
    """These only note their arguments. Called with the interpreter's lock kept, which cffi always
    gives up, a dispatch takes a third less."""
    names = ("SetPipeline", "SetBindGroup", "DispatchWorkgroups")
    functions = (getattr(_lib, f"wgpuComputePassEncoder{name}") for name in names)
    return [ctypes.PYFUNCTYPE(None)(_address(function)) for function in functions]


def adapters() -> list[Adapter]:
    # Mesa's device selection prints an error without this, as in most containers.
    if not os.environ.get("XDG_RUNTIME_DIR"):
        os.environ.setdefault("NODEVICE_SELECT", "1")
    # Else wgpu quietly falls back to OpenGL. This fails if the application made the instance.
    with suppress(RuntimeError):
        extras.set_instance_extras(backends=["Primary"], flags=["DiscardHalLabels"])
    try:
        found = wgpu.gpu.enumerate_adapters_sync()
    except RuntimeError:
        return []
    return [adapter for adapter in found if not adapter.info["backend_type"].startswith("OpenGL")]


def request_device(adapter: Adapter, features: list[str], limits: dict[str, int]) -> WgpuDevice:
    try:
        return adapter.request_device_sync(required_features=features, required_limits=limits)
    except (wgpu.GPUError, RuntimeError) as error:
        raise DeviceError(f"could not open the device: {str(error).strip()}") from None


def abandon_objects() -> None:
    """In a forked child, which would crash, or harm its parent, by releasing what it inherited."""
    _api.libf = None  # wgpu's objects take that for the end of the interpreter


def is_device(value: object) -> bool:
    return isinstance(value, _api.GPUDevice)


def device_of(buffer: object) -> WgpuDevice | None:
    """None unless this is a wgpu buffer."""
    return buffer._device if isinstance(buffer, _api.GPUBuffer) else None


class Gpu:
    def __init__(self, device: WgpuDevice, borrowed: bool) -> None:
        """An application has a `borrowed` device too, and may lose it at any time."""
        self._device = device
        self._queue = self._device.queue
        self._pipelines: OrderedDict[Source, Pipeline] = OrderedDict()
        self._layouts: dict[tuple[str, ...], tuple[Any, Any]] = {}
        self._lock = threading.Lock()
        self._unflushed = 0
        self.features: set[str] = set(self._device.features)
        self.limits: dict[str, int] = dict(self._device.limits)
        self.largest_buffer = self.limits["max-buffer-size"] // 256 * 256
        is_known = tuple(wgpu.version_info[:2]) == _RAW_VERSION
        self.raw = is_known and os.environ.get("DELEGATE_HOST") != "public"
        self.is_software = device.adapter.info["adapter_type"] == "CPU"
        self.spin_seconds = 0 if self.is_software else _SPIN_SECONDS  # it needs the core itself
        self.objects_created = 0  # buffers, bind groups and pipelines
        self._suspect = borrowed
        try:
            self._probe = device.create_buffer(size=4, usage="COPY_DST")
        except wgpu.GPUError as error:
            raise DeviceError(f"could not use the device: {str(error).strip()}") from None
        self._submitted_flag: int | None = None
        self._submitted_flag = self._find_submitted_flag() if self.raw else None

    @property
    def can_discard(self) -> bool:
        """Whether a recording that is never submitted gets freed."""
        return self._submitted_flag is not None

    def is_lost(self) -> bool:
        """wgpu tells of a loss only by refusing calls, so this asks it to write nothing."""
        queue, probe = self._queue._internal, self._probe._internal
        try:
            _checked_lib.wgpuQueueWriteBuffer(queue, probe, 0, probe, 0)
        except wgpu.GPUError:
            self._suspect = True
            return True
        return False

    def check(self) -> None:
        """Our own device is lost only by an error that we saw, or by `destroy`, which also stops
        its poller; so a steady call need not ask."""
        if (self._suspect or self._device._poller is None) and self.is_lost():
            raise DeviceError(_LOST)

    def _failure(self, action: str, error: object) -> DeviceError:
        lost = f"\n{_LOST}" if self.is_lost() else ""
        return DeviceError(f"could not {action}: {str(error).strip()}{lost}")

    @contextmanager
    def _reported(self, action: str) -> Iterator[None]:
        try:
            yield
        except (wgpu.GPUError, RuntimeError) as error:
            raise self._failure(action, error) from None

    def flaw_of(self, buffer: Buffer, usage: str) -> str | None:
        """Why a buffer that an application holds cannot be part of a submit, if it cannot."""
        if not buffer.usage & wgpu.BufferUsage[usage]:
            return f"lacks the usage {usage}"
        if buffer.map_state != "unmapped":
            return "is mapped"
        try:  # the one call that tells, whatever the usage
            _checked_lib.wgpuBufferUnmap(buffer._internal)
        except wgpu.GPUError as error:
            self.check()
            if "not mapped" not in str(error):
                return "was destroyed"
        return None

    def _find_submitted_flag(self) -> int | None:
        """wgpu-native 29 frees a command buffer only if it was submitted, which it notes in one
        byte of the handle. This watches which byte that is, so that `record` can set it."""
        recording = self.record([], [], [])
        before = bytes(_ffi.buffer(_ffi.cast("char *", recording), _HANDLE_BYTES))
        self.submit(recording)
        after = bytes(_ffi.buffer(_ffi.cast("char *", recording), _HANDLE_BYTES))
        changed = [i for i in range(_HANDLE_BYTES) if before[i] != after[i]]
        is_flag = len(changed) == 1 and (before[changed[0]], after[changed[0]]) == (0, 1)
        return changed[0] if is_flag else None

    def buffer(self, nbytes: int, usage: str = "STORAGE|COPY_SRC|COPY_DST") -> Buffer:
        self.objects_created += 1
        with suppress(DeviceError):
            return self._allocate(nbytes, usage)
        gc.collect()  # programs that were dropped without `close` may hold memory
        self.finish()
        return self._allocate(nbytes, usage)

    def _allocate(self, nbytes: int, usage: str) -> Buffer:
        with self._reported(f"allocate {nbytes:,} bytes of GPU memory"):
            return self._device.create_buffer(size=nbytes, usage=usage)

    def write(self, buffer: Buffer, data: memoryview) -> None:
        """Queues an upload. Waits now and then: the device is lost if staging memory runs out."""
        for start in range(0, len(data), _UPLOAD_CHUNK):
            chunk = data[start : start + _UPLOAD_CHUNK]
            if len(chunk) % 4:
                chunk = memoryview(bytes(chunk) + bytes(-len(chunk) % 4))
            with self._reported("upload data"):
                self._queue.write_buffer(buffer, start, chunk)
            self._unflushed += len(chunk)
            if self._unflushed >= _UPLOAD_CHUNK:
                self.finish()

    def read(self, buffer: Buffer, offset: int = 0, nbytes: int | None = None) -> bytearray:
        """Waits for all that was queued. `offset` and `nbytes` are multiples of 4."""
        nbytes = buffer.size - offset if nbytes is None else nbytes
        staging = Staging(self, nbytes, upload=False)
        self.submit(self.record([(buffer, offset, staging.buffer, 0, nbytes)], [], []))
        return staging.read(nbytes)

    def finish(self) -> None:
        """Waits for all that was queued."""
        self.check()
        self._unflushed = 0
        self._queue.submit([])
        self.poll(wait=True)

    def poll(self, wait: bool, submission: Submission = None) -> None:
        is_whole = submission is None or not wait
        index = _ffi.NULL if is_whole else _ffi.new("WGPUSubmissionIndex *", submission)
        _lib.wgpuDevicePoll(self._device._internal, wait, index)

    def pipelines(self, sources: Sequence[Source]) -> list[Pipeline]:
        with self._lock:
            missing = [source for source in dict.fromkeys(sources) if source not in self._pipelines]
            for source in missing:
                self._layout(source.bindings)
            self._pipelines.update(zip(missing, self._compile_all(missing)))
            self.objects_created += len(missing)
            for source in sources:
                self._pipelines.move_to_end(source)
            found = [self._pipelines[source] for source in sources]
            while len(self._pipelines) > _KEPT_PIPELINES:
                self._pipelines.popitem(last=False)
            return found

    def _layout(self, bindings: tuple[str, ...]) -> tuple[Any, Any]:
        if bindings not in self._layouts:
            entries = [
                {"binding": number, "visibility": "COMPUTE", "buffer": {"type": kind}}
                for number, kind in enumerate(bindings)
            ]
            with self._reported("lay out a shader's bindings"):
                group = self._device.create_bind_group_layout(entries=entries)
                whole = self._device.create_pipeline_layout(bind_group_layouts=[group])
            self._layouts[bindings] = group, whole
        return self._layouts[bindings]

    def _compile_all(self, sources: list[Source]) -> list[Pipeline]:
        if len(sources) < 2 or not can_start_threads():
            return [self._compile(source) for source in sources]
        pool = ThreadPoolExecutor(min(len(sources), os.cpu_count() or 1))
        try:  # drivers compile with the interpreter unlocked
            return list(pool.map(self._compile, sources))
        finally:
            pool.shutdown(cancel_futures=True)

    def _compile(self, source: Source) -> Pipeline:
        group, whole = self._layouts[source.bindings]
        try:
            stage = {"module": self._device.create_shader_module(code=source.code)}
            handle = self._device.create_compute_pipeline(layout=whole, compute=stage)
        except wgpu.GPUError as error:
            failure = ShaderError(self._failure("compile a shader", error))
            failure.source = source
            raise failure from None
        return Pipeline(_handle(handle), group)

    def bind(self, pipeline: Pipeline, ranges: Sequence[tuple[Buffer, int, int]]) -> Handle:
        self.objects_created += 1
        entries = [
            {"binding": number, "resource": {"buffer": buffer, "offset": offset, "size": size}}
            for number, (buffer, offset, size) in enumerate(ranges)
        ]
        with self._reported("bind buffers"):
            return _handle(self._device.create_bind_group(layout=pipeline.layout, entries=entries))

    def record(
        self, before: Sequence[Copy], commands: Sequence[Command], after: Sequence[Copy]
    ) -> Recording:
        """Commands that can be submitted once, while every buffer that they use still exists."""
        if not self.raw:
            return self._record_publicly(before, commands, after)
        lib, null = _lib, _ffi.NULL
        encoder = lib.wgpuDeviceCreateCommandEncoder(self._device._internal, null)
        copy = lib.wgpuCommandEncoderCopyBufferToBuffer
        try:
            for source, start, target, offset, size in before:
                copy(encoder, source._internal, start, target._internal, offset, size)
            compute = lib.wgpuCommandEncoderBeginComputePass(encoder, null)
            (use, bind, dispatch), into = _pass_functions(), ctypes.c_void_p(_address(compute))
            for (_, pipeline), (_, group), x, y in commands:
                use(into, pipeline)
                bind(into, 0, group, None, None)  # no dynamic offsets
                dispatch(into, x, y, 1)
            lib.wgpuComputePassEncoderEnd(compute)
            lib.wgpuComputePassEncoderRelease(compute)
            for source, start, target, offset, size in after:
                copy(encoder, source._internal, start, target._internal, offset, size)
            # Every mistake above surfaces here, and submitting it would abort the process.
            finished = _checked_lib.wgpuCommandEncoderFinish(encoder, null)
        except wgpu.GPUError as error:
            raise self._failure("record commands", error) from None
        finally:
            lib.wgpuCommandEncoderRelease(encoder)
        if self._submitted_flag is not None:
            _ffi.cast("uint8_t *", finished)[self._submitted_flag] = 1
        return _ffi.gc(finished, lib.wgpuCommandBufferRelease)

    def _record_publicly(
        self, before: Sequence[Copy], commands: Sequence[Command], after: Sequence[Copy]
    ) -> Recording:
        with self._reported("record commands"):
            encoder = self._device.create_command_encoder()
            for copy in before:
                encoder.copy_buffer_to_buffer(*copy)
            _encode_pass(encoder, commands, None)
            for copy in after:
                encoder.copy_buffer_to_buffer(*copy)
            return encoder.finish()

    def submit(self, recording: Recording) -> Submission:
        self.check()
        if self.raw:
            submission: int = _lib.wgpuQueueSubmitForIndex(self._queue._internal, 1, [recording])
            return submission
        self._queue.submit([recording])
        return None

    def time(self, passes: Sequence[Sequence[Command]]) -> list[float]:
        """Runs each list of commands as a pass, and returns their GPU times in seconds."""
        if "timestamp-query" not in self.features:
            raise DeviceError("profiling needs timestamp queries, which this device lacks")
        period = _lib.wgpuQueueGetTimestampPeriod(self._queue._internal) * 1e-9
        seconds: list[float] = []
        for start in range(0, len(passes), _QUERIES_PER_SET // 2):
            chunk = passes[start : start + _QUERIES_PER_SET // 2]
            with self._reported("time commands"):
                queries = self._device.create_query_set(type="timestamp", count=2 * len(chunk))
                ticks = self.buffer(16 * len(chunk), "QUERY_RESOLVE|COPY_SRC")
                encoder = self._device.create_command_encoder()
                for position, commands in enumerate(chunk):
                    stamps = {
                        "query_set": queries,
                        "beginning_of_pass_write_index": 2 * position,
                        "end_of_pass_write_index": 2 * position + 1,
                    }
                    _encode_pass(encoder, commands, stamps)
                encoder.resolve_query_set(queries, 0, 2 * len(chunk), ticks, 0)
                recording = encoder.finish()
                self.check()
                self._queue.submit([recording])
            pairs = np.frombuffer(self.read(ticks), np.int64).reshape(-1, 2)
            seconds += ((pairs[:, 1] - pairs[:, 0]) * period).tolist()
        return seconds


def can_start_threads() -> bool:
    """Once the main thread has ended, pools refuse work, though other threads may go on serving."""
    return threading.main_thread().is_alive() and not getattr(threading, "_SHUTTING_DOWN", False)


def _encode_pass(encoder: Any, commands: Sequence[Command], timestamps: Any) -> None:
    compute = encoder.begin_compute_pass(timestamp_writes=timestamps)
    for pipeline, group, x, y in commands:
        compute.set_pipeline(pipeline.owner)
        compute.set_bind_group(0, group.owner)
        compute.dispatch_workgroups(x, y)
    compute.end()


class _Signal:
    """Where wgpu reports how a mapping ended.

    The callback runs no Python code: a Ctrl-C during the wait would be raised in there, and be lost
    with the report. It takes only the first argument, as C's calling conventions allow.
    """

    def __init__(self) -> None:
        self.status: list[int] = [_lib.WGPUMapAsyncStatus_Aborted]  # empty while it is awaited
        self._callback = _ffi.callback("void(WGPUMapAsyncStatus)", self.status.append)
        self._pointer = _ffi.new("WGPUBufferMapCallbackInfo *")
        self.info = self._pointer[0]
        self.info.mode = _lib.WGPUCallbackMode_AllowSpontaneous
        self.info.callback = _ffi.cast("WGPUBufferMapCallback", self._callback)


_spare_signals: deque[_Signal] = deque()  # never freed: wgpu may call after a `Staging` is gone


def _unused_signal() -> _Signal:
    with suppress(IndexError):
        signal = _spare_signals.popleft()
        if signal.status:
            return signal
        _spare_signals.append(signal)
    return _Signal()


class Staging:
    """A buffer that the host maps, kept from call to call: `request`, `view`, then `release`."""

    def __init__(self, gpu: Gpu, nbytes: int, upload: bool) -> None:
        self.nbytes = nbytes
        self.buffer = gpu.buffer(nbytes, "MAP_WRITE|COPY_SRC" if upload else "MAP_READ|COPY_DST")
        self.requested = False
        self._gpu = gpu
        self._upload = upload
        self._mode = wgpu.MapMode.WRITE if upload else wgpu.MapMode.READ
        self._promise: Any = None
        signal = _unused_signal()
        self._status, self._callback = signal.status, signal.info
        weakref.finalize(self, _spare_signals.append, signal).atexit = False

    def request(self) -> None:
        """Starts mapping the buffer, which takes until the submits that use it are done."""
        if not self._gpu.raw:
            self._gpu.check()
            with self._gpu._reported("map a buffer"):
                self._promise, self.requested = self.buffer.map_async(self._mode), True
            return
        del self._status[:]  # unlike a call, this gives Ctrl-C no chance to part these three lines
        self.requested = True
        _lib.wgpuBufferMapAsync(self.buffer._internal, self._mode, 0, self.nbytes, self._callback)

    def view(self, submission: Submission = None) -> Any:
        """Waits for the mapping, and returns its bytes. `submission` was the last to use them."""
        gpu = self._gpu
        if not gpu.raw:
            with gpu._reported("map a buffer"):
                self._promise.sync_wait()
            gpu.check()
            self._bytes = bytearray(self.nbytes if self._upload else self.buffer.read_mapped())
            return self._bytes
        if not self._status:
            patience = time.perf_counter() + gpu.spin_seconds
            while not self._status:
                gpu.poll(time.perf_counter() >= patience, submission)
        if self._status[0] != _lib.WGPUMapAsyncStatus_Success:
            raise gpu._failure("map a buffer", f"status {self._status[0]}")
        gpu.check()
        locate = (
            _lib.wgpuBufferGetMappedRange if self._upload else _lib.wgpuBufferGetConstMappedRange
        )
        return _ffi.buffer(locate(self.buffer._internal, 0, self.nbytes), self.nbytes)

    def release(self) -> None:
        self.requested = False
        if self._gpu.raw:
            _lib.wgpuBufferUnmap(self.buffer._internal)
            return
        if self._upload:
            self.buffer.write_mapped(self._bytes)
        self.buffer.unmap()

    def read(self, nbytes: int, submission: Submission = None) -> bytearray:
        """A copy of the first bytes. After an interrupt, it may be called again."""
        if not self.requested:
            self.request()
        content = bytearray(memoryview(self.view(submission))[:nbytes])
        self.release()
        return content
