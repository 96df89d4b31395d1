"""A `Gpu` on the Python classes of wgpu-py, whose API wgpu and wgpudawn both have."""

from __future__ import annotations

import gc
import os
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from delegate.ops.ir.caps import MatrixShape
from delegate.runtime.backends.interface import (
    LOST,
    STORAGE,
    Adapter,
    BindGroup,
    Buffer,
    Command,
    Copy,
    Lender,
    OutOfMemory,
    Pipeline,
    Recording,
    ShaderError,
    Source,
    Staging,
)
from delegate.runtime.threads import can_start_threads
from delegate.schema.content import Bytes, read
from delegate.schema.errors import DeviceError

_KEPT_PIPELINES = 4096
_UPLOAD_CHUNK = 16 << 20  # more in flight makes the allocator take a second block for staging
_PASSES_PER_SUBMIT = 1024  # Metal loses the device at about 1,364
_USAGES = {"COPY_SRC": 4, "COPY_DST": 8}


@dataclass(slots=True, eq=False)
class Handle:
    """A pipeline or a bind group. Every call reads hundreds, and slots are the fastest to read."""

    native: Any
    address: object  # its C pointer, for `CApi.record`
    layout: Any = None  # of a pipeline's bind group


class NativeBuffer:
    __slots__ = ("native", "nbytes")

    def __init__(self, native: Any) -> None:
        self.native = native
        self.nbytes: int = native.size

    def destroy(self) -> None:
        self.native.destroy()


def described(native: Any, least_subgroup: int, matrices: Sequence[MatrixShape] = ()) -> Adapter:
    info = native.info
    return Adapter(
        info["device"],
        info["adapter_type"],
        info["backend_type"],
        info["description"],
        frozenset(native.features),
        dict(native.limits),
        least_subgroup,
        tuple(matrices),
        native,
    )


class PythonGpu(ABC):
    """All of `Gpu` that a library's public API can do. A backend adds the rest."""

    library: str
    can_discard = False
    _is_thread_safe = True
    _errors: tuple[type[Exception], ...]  # what the library raises

    def __init__(self, device: Any, adapter: Adapter) -> None:
        self.native, self.adapter, self._queue = device, adapter, device.queue
        self.features = frozenset[str](device.features)
        self.limits: Mapping[str, int] = dict(device.limits)
        self.largest_buffer = self.limits["max-buffer-size"] // 256 * 256
        self.objects_created = 0
        self._pipelines: OrderedDict[Source, Pipeline] = OrderedDict()
        self._layouts: dict[tuple[str, ...], tuple[Any, Any]] = {}
        self._lock = threading.Lock()
        self._unflushed = 0

    @abstractmethod
    def is_lost(self) -> bool: ...

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def _is_destroyed(self, native: Any) -> bool: ...

    @abstractmethod
    def _seconds_per_tick(self) -> float: ...

    def _address(self, native: Any) -> object:
        return None

    def _adapted(self, code: str) -> str:
        """The WGSL with whatever this library's compiler needs changed."""
        return code

    def check(self) -> None:
        if self.is_lost():
            raise DeviceError(LOST)

    def failure(self, action: str, error: object) -> DeviceError:
        lost = f"\n{LOST}" if self.is_lost() else ""
        return DeviceError(f"could not {action}: {str(error).strip()}{lost}")

    @contextmanager
    def reported(self, action: str) -> Iterator[None]:
        """Turns the library's errors into `DeviceError`s."""
        try:
            yield
        except self._errors as error:
            raise self.failure(action, error) from None

    def buffer(self, nbytes: int, usage: str = STORAGE) -> Buffer:
        self.objects_created += 1
        with suppress(DeviceError):
            return self._allocate(nbytes, usage)
        gc.collect()  # programs that were dropped without `close` may hold memory
        self.finish()
        try:
            return self._allocate(nbytes, usage)
        except DeviceError as error:
            self.check()
            raise OutOfMemory(error) from None

    def _allocate(self, nbytes: int, usage: str) -> Buffer:
        with self.reported(f"allocate {nbytes:,} bytes of GPU memory"):
            return NativeBuffer(self.native.create_buffer(size=nbytes, usage=usage))

    def borrow(self, native: object) -> Buffer:
        return NativeBuffer(native)

    def why_unusable(self, buffer: Buffer, usage: str) -> str | None:
        native: Any = buffer.native
        if not native.usage & _USAGES[usage]:
            return f"lacks the usage {usage}"
        if native.map_state != "unmapped":
            return "is mapped"
        return "was destroyed" if self._is_destroyed(native) else None

    def staging(self, nbytes: int, upload: bool) -> Staging:
        return PythonStaging(self, nbytes, upload)

    def lender(self, nbytes: int) -> Lender | None:
        return None

    def write(self, buffer: Buffer, data: Bytes, offset: int = 0) -> None:
        for start in range(0, len(data), _UPLOAD_CHUNK):
            chunk = read(data[start : start + _UPLOAD_CHUNK])
            if len(chunk) % 4:
                chunk = memoryview(bytes(chunk) + bytes(-len(chunk) % 4))
            with self.reported("upload data"):
                self._queue.write_buffer(buffer.native, offset + start, chunk)
            self._unflushed += len(chunk)
            if self._unflushed >= _UPLOAD_CHUNK:  # the device is lost if staging memory runs out
                self.finish()

    def read(self, buffer: Buffer, offset: int = 0, nbytes: int | None = None) -> bytearray:
        nbytes = buffer.nbytes - offset if nbytes is None else nbytes
        staging = self.staging(nbytes, upload=False)
        self.submit(self.record([(buffer, offset, staging.buffer, 0, nbytes)], [], []))
        return staging.read(nbytes)

    def finish(self) -> None:
        self.check()
        self._unflushed = 0
        with self.reported("submit uploads"):
            self._queue.submit([])
        self.wait()

    def pipelines(self, sources: Sequence[Source]) -> list[Pipeline]:
        with self._lock:
            missing = [source for source in dict.fromkeys(sources) if source not in self._pipelines]
            for source in missing:
                self._lay_out(source.bindings)
            self._pipelines.update(zip(missing, self._compile_all(missing)))
            self.objects_created += len(missing)
            for source in sources:
                self._pipelines.move_to_end(source)
            found = [self._pipelines[source] for source in sources]
            while len(self._pipelines) > _KEPT_PIPELINES:
                self._pipelines.popitem(last=False)
            return found

    def _lay_out(self, bindings: tuple[str, ...]) -> None:
        if bindings not in self._layouts:
            entries = [
                {"binding": number, "visibility": "COMPUTE", "buffer": {"type": kind}}
                for number, kind in enumerate(bindings)
            ]
            with self.reported("lay out a shader's bindings"):
                group = self.native.create_bind_group_layout(entries=entries)
                whole = self.native.create_pipeline_layout(bind_group_layouts=[group])
            self._layouts[bindings] = group, whole

    def _compile_all(self, sources: list[Source]) -> list[Pipeline]:
        if len(sources) < 2 or not self._is_thread_safe or not can_start_threads():
            return [self._compile(source) for source in sources]
        pool = ThreadPoolExecutor(min(len(sources), os.cpu_count() or 1))
        try:  # drivers compile with the interpreter unlocked
            return list(pool.map(self._compile, sources))
        finally:
            pool.shutdown(cancel_futures=True)

    def _compile(self, source: Source) -> Pipeline:
        (group, whole), code = self._layouts[source.bindings], self._adapted(source.code)
        try:
            with self.reported("compile a shader"):
                stage = {"module": self.native.create_shader_module(code=code)}
                native = self.native.create_compute_pipeline(layout=whole, compute=stage)
        except DeviceError as error:
            failure = ShaderError(error)
            failure.source = source
            raise failure from None
        return Pipeline(Handle(native, self._address(native), group))

    def bind(self, pipeline: Pipeline, ranges: Sequence[tuple[Buffer, int, int]]) -> BindGroup:
        self.objects_created += 1
        entries = [
            {"binding": number, "resource": {"buffer": buffer.native, "offset": at, "size": size}}
            for number, (buffer, at, size) in enumerate(ranges)
        ]
        with self.reported("bind buffers"):
            native = self.native.create_bind_group(layout=_handle(pipeline).layout, entries=entries)
        return BindGroup(Handle(native, self._address(native)))

    def record(
        self,
        before: Sequence[Copy],
        commands: Sequence[Command],
        after: Sequence[Copy],
        is_queued: bool = False,
    ) -> Recording:
        with self.reported("record commands"):
            encoder = self.native.create_command_encoder()
            _encode_copies(encoder, before)
            _encode_pass(encoder, commands, None)
            _encode_copies(encoder, after)
            return Recording(encoder.finish())

    def submit(self, recording: Recording) -> None:
        self.check()
        with self.reported("submit commands"):
            self._queue.submit([recording])

    def time(self, passes: Sequence[Sequence[Command]]) -> list[float]:
        if "timestamp-query" not in self.features:
            raise DeviceError("profiling needs timestamp queries, which this device lacks")
        seconds: list[float] = []
        for start in range(0, len(passes), _PASSES_PER_SUBMIT):
            ticks = self._timed(passes[start : start + _PASSES_PER_SUBMIT])
            pairs = np.frombuffer(self.read(ticks), np.int64).reshape(-1, 2)
            seconds += ((pairs[:, 1] - pairs[:, 0]) * self._seconds_per_tick()).tolist()
        return seconds

    def _timed(self, passes: Sequence[Sequence[Command]]) -> Buffer:
        """Submits the passes. The buffer will hold the ticks at which each starts and ends."""
        ticks = self.buffer(16 * len(passes), "QUERY_RESOLVE|COPY_SRC")
        with self.reported("time commands"):
            queries = self.native.create_query_set(type="timestamp", count=2 * len(passes))
            encoder = self.native.create_command_encoder()
            for position, commands in enumerate(passes):
                stamps = {
                    "query_set": queries,
                    "beginning_of_pass_write_index": 2 * position,
                    "end_of_pass_write_index": 2 * position + 1,
                }
                _encode_pass(encoder, commands, stamps)
            encoder.resolve_query_set(queries, 0, 2 * len(passes), ticks.native, 0)
            recording = encoder.finish()
        PythonGpu.submit(self, recording)
        return ticks


def _handle(opaque: Pipeline | BindGroup) -> Handle:
    return cast(Handle, opaque)


def _encode_copies(encoder: Any, copies: Sequence[Copy]) -> None:
    for source, start, target, offset, size in copies:
        encoder.copy_buffer_to_buffer(source.native, start, target.native, offset, size)


def _encode_pass(encoder: Any, commands: Sequence[Command], timestamps: Any) -> None:
    compute = encoder.begin_compute_pass(timestamp_writes=timestamps)
    for pipeline, group, x, y in commands:
        compute.set_pipeline(_handle(pipeline).native)
        compute.set_bind_group(0, _handle(group).native)
        compute.dispatch_workgroups(x, y)
    compute.end()


class PythonStaging:
    """The public API hands out no mapped memory, so the host works on a copy."""

    def __init__(self, gpu: PythonGpu, nbytes: int, upload: bool) -> None:
        self.buffer = gpu.buffer(nbytes, "MAP_WRITE|COPY_SRC" if upload else "MAP_READ|COPY_DST")
        self.requested = False
        self._gpu, self._upload = gpu, upload
        self._native: Any = self.buffer.native

    def request(self) -> None:
        self._gpu.check()
        mode = "WRITE" if self._upload else "READ"
        with self._gpu.reported("map a buffer"):
            self._promise, self.requested = self._native.map_async(mode), True

    def view(self) -> memoryview:
        self._gpu.wait()  # the promise's own wait has no time limit
        with self._gpu.reported("map a buffer"):
            self._promise.sync_wait()
        self._gpu.check()
        self._bytes = bytearray(self.buffer.nbytes if self._upload else self._native.read_mapped())
        return memoryview(self._bytes)

    def release(self) -> None:
        self.requested = False
        if self._upload:
            self._native.write_mapped(self._bytes)
        self._native.unmap()

    def read(self, nbytes: int) -> bytearray:
        if not self.requested:
            self.request()
        content = bytearray(self.view()[:nbytes])
        self.release()
        return content
