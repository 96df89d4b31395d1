"""The one module that touches wgpu.

Recording, submitting and mapping go through wgpu's C API, which is three times as fast as its
Python classes. DELEGATE_HOST=public selects the Python classes instead.
"""

from __future__ import annotations

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import _api, extras

from delegate.runtime.cffi_types import shortcut_type_parsing
from delegate.schema.errors import DeviceError

Buffer: TypeAlias = Any
Adapter: TypeAlias = Any
Recording: TypeAlias = Any
Copy: TypeAlias = tuple[Buffer, int, Buffer, int, int]  # source, offset, target, offset, bytes

_KEPT_PIPELINES = 4096
_UPLOAD_CHUNK = 64 << 20
_QUERIES_PER_SET = 4096
_HANDLE_BYTES = 17  # of a command buffer: a pointer, an id and a flag
_SPIN_SECONDS = 0.005  # waking from a blocking wait would cost a short call a third more
_ffi, _lib, _checked_lib = _api.ffi, _api.lib, _api.libf
shortcut_type_parsing(_ffi)


class Source(NamedTuple):
    code: str
    bindings: tuple[str, ...]  # each "storage", "read-only-storage" or "uniform"


class Pipeline(NamedTuple):
    handle: Any
    layout: Any


class Command(NamedTuple):
    pipeline: Any
    group: Any
    x: int
    y: int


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


@contextmanager
def _reported(action: str) -> Iterator[None]:
    try:
        yield
    except (wgpu.GPUError, RuntimeError) as error:
        raise DeviceError(f"could not {action}: {str(error).strip()}") from None


class Gpu:
    def __init__(self, adapter: Adapter, features: list[str], limits: dict[str, int]) -> None:
        with _reported("open the device"):
            self._device = adapter.request_device_sync(
                required_features=features, required_limits=limits
            )
        self._queue = self._device.queue
        self._pipelines: OrderedDict[Source, Pipeline] = OrderedDict()
        self._layouts: dict[tuple[str, ...], tuple[Any, Any]] = {}
        self._lock = threading.Lock()
        self._unflushed = 0
        self.features: set[str] = set(self._device.features)
        self.limits: dict[str, int] = dict(self._device.limits)
        self.raw = os.environ.get("DELEGATE_HOST") != "public"
        # A software adapter needs the core for itself.
        self.spin_seconds = 0 if adapter.info["adapter_type"] == "CPU" else _SPIN_SECONDS
        self.objects_created = 0  # buffers, bind groups and pipelines
        self._submitted_flag: int | None = None
        self._submitted_flag = self._find_submitted_flag() if self.raw else None

    @property
    def can_discard(self) -> bool:
        """Whether a recording that is never submitted gets freed."""
        return self._submitted_flag is not None

    def _find_submitted_flag(self) -> int | None:
        """wgpu-native 29 frees a command buffer only if it was submitted, which it notes in one
        byte of the handle. This watches which byte that is, so that `_release` can set it."""
        recording = self.record([], [], [])
        before = bytes(_ffi.buffer(_ffi.cast("char *", recording), _HANDLE_BYTES))
        self.submit(recording)
        after = bytes(_ffi.buffer(_ffi.cast("char *", recording), _HANDLE_BYTES))
        changed = [i for i in range(_HANDLE_BYTES) if before[i] != after[i]]
        is_flag = len(changed) == 1 and (before[changed[0]], after[changed[0]]) == (0, 1)
        return changed[0] if is_flag else None

    def buffer(self, nbytes: int, usage: str = "STORAGE|COPY_SRC|COPY_DST") -> Buffer:
        self.objects_created += 1
        with _reported(f"allocate {nbytes:,} bytes of GPU memory"):
            return self._device.create_buffer(size=nbytes, usage=usage)

    def write(self, buffer: Buffer, data: memoryview) -> None:
        """Queues an upload. Waits now and then: the device is lost if staging memory runs out."""
        for start in range(0, len(data), _UPLOAD_CHUNK):
            chunk = data[start : start + _UPLOAD_CHUNK]
            if len(chunk) % 4:
                chunk = memoryview(bytes(chunk) + bytes(-len(chunk) % 4))
            with _reported("upload data"):
                self._queue.write_buffer(buffer, start, chunk)
            self._unflushed += len(chunk)
            if self._unflushed >= _UPLOAD_CHUNK:
                self.finish()

    def read(self, buffer: Buffer) -> memoryview:
        with _reported("read a buffer"):
            return memoryview(self._queue.read_buffer(buffer))

    def finish(self) -> None:
        """Waits for all that was queued."""
        self._unflushed = 0
        self._queue.submit([])
        self.poll(wait=True)

    def poll(self, wait: bool) -> None:
        _lib.wgpuDevicePoll(self._device._internal, wait, _ffi.NULL)

    def pipelines(self, sources: Sequence[Source]) -> list[Pipeline]:
        with self._lock:
            missing = [source for source in dict.fromkeys(sources) if source not in self._pipelines]
            for source in missing:
                self._layout(source.bindings)
            if missing:  # drivers compile with the interpreter unlocked
                with ThreadPoolExecutor(min(len(missing), os.cpu_count() or 1)) as pool:
                    self._pipelines.update(zip(missing, pool.map(self._compile, missing)))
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
            with _reported("lay out a shader's bindings"):
                group = self._device.create_bind_group_layout(entries=entries)
                whole = self._device.create_pipeline_layout(bind_group_layouts=[group])
            self._layouts[bindings] = group, whole
        return self._layouts[bindings]

    def _compile(self, source: Source) -> Pipeline:
        group, whole = self._layouts[source.bindings]
        with _reported("compile a shader"):
            stage = {"module": self._device.create_shader_module(code=source.code)}
            return Pipeline(
                self._device.create_compute_pipeline(layout=whole, compute=stage), group
            )

    def bind(self, pipeline: Pipeline, ranges: Sequence[tuple[Buffer, int, int]]) -> Any:
        self.objects_created += 1
        entries = [
            {"binding": number, "resource": {"buffer": buffer, "offset": offset, "size": size}}
            for number, (buffer, offset, size) in enumerate(ranges)
        ]
        with _reported("bind buffers"):
            return self._device.create_bind_group(layout=pipeline.layout, entries=entries)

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
            use, bind = (
                lib.wgpuComputePassEncoderSetPipeline,
                lib.wgpuComputePassEncoderSetBindGroup,
            )
            dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
            for pipeline, group, x, y in commands:
                use(compute, pipeline._internal)
                bind(compute, 0, group._internal, 0, null)
                dispatch(compute, x, y, 1)
            lib.wgpuComputePassEncoderEnd(compute)
            lib.wgpuComputePassEncoderRelease(compute)
            for source, start, target, offset, size in after:
                copy(encoder, source._internal, start, target._internal, offset, size)
            # Every mistake above surfaces here, and submitting it would abort the process.
            finished = _checked_lib.wgpuCommandEncoderFinish(encoder, null)
        except wgpu.GPUError as error:
            raise DeviceError(f"could not record commands: {error}") from None
        finally:
            lib.wgpuCommandEncoderRelease(encoder)
        return _ffi.gc(finished, partial(_release, self._submitted_flag))

    def _record_publicly(
        self, before: Sequence[Copy], commands: Sequence[Command], after: Sequence[Copy]
    ) -> Recording:
        with _reported("record commands"):
            encoder = self._device.create_command_encoder()
            for copy in before:
                encoder.copy_buffer_to_buffer(*copy)
            _encode_pass(encoder, commands, None)
            for copy in after:
                encoder.copy_buffer_to_buffer(*copy)
            return encoder.finish()

    def submit(self, recording: Recording) -> None:
        if self.raw:
            _lib.wgpuQueueSubmit(self._queue._internal, 1, [recording])
        else:
            self._queue.submit([recording])

    def time(self, passes: Sequence[Sequence[Command]]) -> list[float]:
        """Runs each list of commands as a pass, and returns their GPU times in seconds."""
        if "timestamp-query" not in self.features:
            raise DeviceError("profiling needs timestamp queries, which this device lacks")
        period = _lib.wgpuQueueGetTimestampPeriod(self._queue._internal) * 1e-9
        seconds: list[float] = []
        for start in range(0, len(passes), _QUERIES_PER_SET // 2):
            chunk = passes[start : start + _QUERIES_PER_SET // 2]
            with _reported("time commands"):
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
                self._queue.submit([encoder.finish()])
            pairs = np.frombuffer(self.read(ticks), np.int64).reshape(-1, 2)
            seconds += ((pairs[:, 1] - pairs[:, 0]) * period).tolist()
        return seconds


def _release(submitted_flag: int | None, handle: Any) -> None:
    if submitted_flag is not None:
        _ffi.cast("uint8_t *", handle)[submitted_flag] = 1
    _lib.wgpuCommandBufferRelease(handle)


def _encode_pass(encoder: Any, commands: Sequence[Command], timestamps: Any) -> None:
    compute = encoder.begin_compute_pass(timestamp_writes=timestamps)
    for pipeline, group, x, y in commands:
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, group)
        compute.dispatch_workgroups(x, y)
    compute.end()


class Staging:
    """A buffer that the host maps, kept from call to call: `request`, `view`, then `release`."""

    def __init__(self, gpu: Gpu, nbytes: int, upload: bool) -> None:
        self.nbytes = nbytes
        self.buffer = gpu.buffer(nbytes, "MAP_WRITE|COPY_SRC" if upload else "MAP_READ|COPY_DST")
        self._gpu = gpu
        self._upload = upload
        self._promise: Any = None
        self._status: list[int] = []
        self._handle = _ffi.new_handle(self._status)
        self._callback = _ffi.new("WGPUBufferMapCallbackInfo *")
        self._callback.mode = _lib.WGPUCallbackMode_AllowProcessEvents
        self._callback.callback, self._callback.userdata1 = _on_mapped, self._handle

    def request(self) -> None:
        """Starts mapping the buffer, which takes until the work submitted so far is done."""
        mode = wgpu.MapMode.WRITE if self._upload else wgpu.MapMode.READ
        if not self._gpu.raw:
            self._promise = self.buffer.map_async(mode)
            return
        self._status.clear()
        _awaited.add(self._handle)
        _lib.wgpuBufferMapAsync(self.buffer._internal, mode, 0, self.nbytes, self._callback[0])

    def view(self) -> Any:
        """Waits for the mapping, and returns its bytes."""
        if not self._gpu.raw:
            with _reported("map a buffer"):
                self._promise.sync_wait()
            self._bytes = bytearray(self.nbytes if self._upload else self.buffer.read_mapped())
            return self._bytes
        if not self._status:
            patience = time.perf_counter() + self._gpu.spin_seconds
            while not self._status:
                self._gpu.poll(wait=time.perf_counter() >= patience)
        if self._status[0] != _lib.WGPUMapAsyncStatus_Success:
            raise DeviceError("could not map a buffer; the device may have been lost")
        locate = (
            _lib.wgpuBufferGetMappedRange if self._upload else _lib.wgpuBufferGetConstMappedRange
        )
        return _ffi.buffer(locate(self.buffer._internal, 0, self.nbytes), self.nbytes)

    def release(self) -> None:
        if self._gpu.raw:
            _lib.wgpuBufferUnmap(self.buffer._internal)
            return
        if self._upload:
            self.buffer.write_mapped(self._bytes)
        self.buffer.unmap()


_awaited: set[Any] = set()  # wgpu may call back after a `Staging` is gone


@_ffi.callback("WGPUBufferMapCallback")
def _on_mapped(status: int, message: Any, handle: Any, unused: Any) -> None:
    _ffi.from_handle(handle).append(status)
    _awaited.discard(handle)
