"""What the runtime needs of a WebGPU library. No other package touches a library's objects.

A `native` object is the library's own. It passes through the runtime only on its way from or to
the application, which may share a device and buffers with us.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NewType, Protocol, TypeAlias

import numpy as np

from delegate.ops.ir.caps import MatrixShape
from delegate.schema.content import Bytes
from delegate.schema.errors import DeviceError

Pipeline = NewType("Pipeline", object)
BindGroup = NewType("BindGroup", object)
Recording = NewType("Recording", object)  # commands that can be submitted once

STORAGE = "STORAGE|COPY_SRC|COPY_DST"
LOST = "the device was lost; load the program again"


@dataclass(frozen=True)
class Adapter:
    name: str
    kind: str  # "DiscreteGPU", "IntegratedGPU", "VirtualGPU", "CPU" or "Unknown"
    api: str  # "Vulkan", "Metal", "D3D12" or "OpenGL"
    driver: str
    features: frozenset[str]
    limits: Mapping[str, int]
    least_subgroup: int  # no subgroup has fewer threads
    matrices: tuple[MatrixShape, ...]
    native: object

    @property
    def has_fxc(self) -> bool:
        """Whether FXC compiles the shaders. Direct3D's other compiler, DXC, brings float16."""
        return self.api == "D3D12" and "shader-f16" not in self.features


class Buffer(Protocol):
    nbytes: int
    native: object

    def destroy(self) -> None: ...


Copy: TypeAlias = tuple[Buffer, int, Buffer, int, int]  # source, offset, target, offset, bytes


class Source(NamedTuple):
    code: str
    bindings: tuple[str, ...]  # each "storage", "read-only-storage" or "uniform"


class ShaderError(DeviceError):
    source: Source


class OutOfMemory(DeviceError):
    """A buffer was refused, and the device is still usable."""


class Command(NamedTuple):
    pipeline: Pipeline
    group: BindGroup
    x: int
    y: int


class Staging(Protocol):
    """A buffer that the host maps, kept from call to call: `request`, `view`, then `release`."""

    buffer: Buffer
    requested: bool

    def request(self) -> None:
        """Starts mapping the buffer, which takes until the submits that use it are done."""

    def view(self) -> memoryview:
        """Waits for the mapping, and not for later submits."""

    def release(self) -> None: ...

    def read(self, nbytes: int) -> bytearray:
        """Requests, copies the first bytes and releases. It can be repeated after an interrupt."""


class Lender(Staging, Protocol):
    """A staging buffer whose memory can be handed out as results."""

    @property
    def is_lent(self) -> bool:
        """The GPU must not write to it meanwhile."""

    def lend(self) -> np.ndarray[Any, Any]:
        """Its bytes, which are lent for as long as this array or a view of it lives."""


class Gpu(Protocol):
    """A device and its queue. Threads may share it. Every failure is a `DeviceError`."""

    library: str  # the backend: "wgpu" or "dawn"
    adapter: Adapter
    native: object
    features: frozenset[str]
    limits: Mapping[str, int]
    largest_buffer: int
    objects_created: int  # buffers, bind groups and pipelines; a steady call adds none

    @property
    def can_discard(self) -> bool:
        """Whether a recording that is never submitted is freed, so that calls can record ahead."""

    def is_lost(self) -> bool: ...

    def check(self) -> None:
        """Raises if the device is lost. It is cheap enough for every call."""

    def buffer(self, nbytes: int, usage: str = STORAGE) -> Buffer: ...

    def borrow(self, native: object) -> Buffer:
        """Wraps the application's buffer on this device."""

    def why_unusable(self, buffer: Buffer, usage: str) -> str | None:
        """Why a buffer that the application holds cannot be part of a submit, if it cannot."""

    def staging(self, nbytes: int, upload: bool) -> Staging: ...

    def lender(self, nbytes: int) -> Lender | None:
        """A download buffer of that size or more, if the device has such. It is slow to make."""

    def write(self, buffer: Buffer, data: Bytes, offset: int = 0) -> None:
        """Queues an upload."""

    def read(self, buffer: Buffer, offset: int = 0, nbytes: int | None = None) -> bytearray:
        """Waits for all that was queued. `offset` and `nbytes` are multiples of 4."""

    def pipelines(self, sources: Sequence[Source]) -> list[Pipeline]:
        """Compiles those that are not cached, in parallel. It may raise `ShaderError`."""

    def bind(self, pipeline: Pipeline, ranges: Sequence[tuple[Buffer, int, int]]) -> BindGroup:
        """`ranges` has a buffer, an offset and a size for each binding."""

    def record(
        self,
        before: Sequence[Copy],
        commands: Sequence[Command],
        after: Sequence[Copy],
        is_queued: bool = False,
    ) -> Recording:
        """The recording is valid while every buffer that it uses exists. If it `is_queued` behind
        other work, nothing is gained by letting the GPU start on it early."""

    def submit(self, recording: Recording) -> None: ...

    def wait(self) -> None:
        """Blocks until all that was submitted is done. Like every wait, it heeds Ctrl-C, and gives
        the device up as lost in the end."""

    def finish(self) -> None:
        """Waits for all submits and uploads, and frees the memory that they held."""

    def time(self, passes: Sequence[Sequence[Command]]) -> list[float]:
        """Runs each list of commands as a pass, and returns their GPU times in seconds."""


class Backend(Protocol):
    """A module that wraps one library. Importing it imports the library, which takes a while."""

    def adapters(self) -> list[Adapter]: ...

    def open(self, adapter: Adapter, features: Sequence[str], limits: Mapping[str, int]) -> Gpu:
        """A new device, with those of `features` that the adapter has."""

    def borrow(self, native: object) -> Gpu | None:
        """Wraps the application's device. None if `native` is no device of this library."""

    def device_of(self, native: object) -> object | None:
        """The native device of a native buffer. None if that is no buffer of this library."""

    def abandon(self) -> None:
        """Stops releasing objects. A forked child must not free what its parent still uses."""
