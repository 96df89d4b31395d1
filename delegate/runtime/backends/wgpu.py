"""The backend on wgpu, which the base install has.

wgpu-native aborts the process on a submit to a lost device, or of a destroyed or mapped buffer, and
on a look into a mapping of a lost device. So these are ruled out before each such call.
"""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import wgpu
from wgpu.backends.wgpu_native import _api, extras

from delegate.runtime.backends import c_api, fxc
from delegate.runtime.backends.cffi_types import shortcut_type_parsing
from delegate.runtime.backends.interface import Adapter, Command, Copy, Gpu, Recording
from delegate.runtime.backends.python_api import described
from delegate.schema.errors import DeviceError

_HANDLE_BYTES = 17  # of a command buffer: a pointer, an id and a flag
# PCI ids of NVIDIA and AMD, whose subgroups have at least 32 threads.
_SUBGROUPS_OF_32 = (0x10DE, 0x1002)
_LONGEST_SLEEP_SECONDS = 0.005
_RAW_VERSION = (0, 33)  # the C API changes between releases
_ffi, _lib, _checked_lib = _api.ffi, _api.lib, _api.libf  # the last raises what the C API reports
shortcut_type_parsing(_ffi)
_C_API = c_api.CApi(_ffi, _lib, _lib.WGPUCallbackMode_AllowSpontaneous)


def adapters() -> list[Adapter]:
    # Mesa's device selection prints an error without this, as in most containers.
    if not os.environ.get("XDG_RUNTIME_DIR"):
        os.environ.setdefault("NODEVICE_SELECT", "1")
    # Else wgpu quietly falls back to OpenGL. This fails if the application made the instance.
    with suppress(RuntimeError):
        extras.set_instance_extras(backends=["Primary"], flags=["DiscardHalLabels"])
    try:
        found = map(_described, wgpu.gpu.enumerate_adapters_sync())
    except RuntimeError:
        return []
    return [adapter for adapter in found if not adapter.api.startswith("OpenGL")]


def _described(native: Any) -> Adapter:
    """wgpu-native does not pass the subgroup sizes on. WebGPU promises 4, and some makers more."""
    is_wide = native.info["vendor_id"] in _SUBGROUPS_OF_32 or native.info["device"].startswith(
        "Apple"
    )
    return described(native, 32 if is_wide else 4)


def open(adapter: Adapter, features: Sequence[str], limits: Mapping[str, int]) -> Gpu:
    native: Any = adapter.native
    wanted = [feature for feature in features if feature in adapter.features]
    try:
        device = native.request_device_sync(required_features=wanted, required_limits=dict(limits))
    except (wgpu.GPUError, RuntimeError) as error:
        raise DeviceError(f"could not open the device: {str(error).strip()}") from None
    return WgpuGpu(device, adapter, borrowed=False)


def borrow(native: object) -> Gpu | None:
    if not isinstance(native, _api.GPUDevice):
        return None
    return WgpuGpu(native, _described(native.adapter), borrowed=True)


def device_of(native: object) -> object | None:
    return native._device if isinstance(native, _api.GPUBuffer) else None  # no public way to ask


def abandon() -> None:
    _api.libf = None  # wgpu's objects take that for the end of the interpreter
    _C_API.abandon()


class WgpuGpu(c_api.CGpu):
    library, api = "wgpu", _C_API
    _errors = (wgpu.GPUError, RuntimeError)

    def __init__(self, device: Any, adapter: Adapter, borrowed: bool) -> None:
        """The application has a `borrowed` device too, and may lose it at any time."""
        is_known = tuple(wgpu.version_info[:2]) == _RAW_VERSION
        super().__init__(device, adapter, is_known and c_api.is_wanted())
        self._may_be_lost = borrowed
        # The share by which sleeping may lengthen a wait. Polling slows a software adapter down.
        self._oversleep = 1 / 32 if adapter.kind == "CPU" else 1 / 256
        try:
            self._probe = device.create_buffer(size=4, usage="COPY_DST")
        except wgpu.GPUError as error:
            raise DeviceError(f"could not use the device: {str(error).strip()}") from None
        self._submitted_flag: int | None = None
        self._submitted_flag = self._find_submitted_flag() if self.raw else None
        self.can_discard = self._submitted_flag is not None

    def is_lost(self) -> bool:
        """wgpu reveals a lost device only by refusing calls, so this tries a write of 0 bytes."""
        queue, probe = self._queue._internal, self._probe._internal
        try:
            _checked_lib.wgpuQueueWriteBuffer(queue, probe, 0, probe, 0)
        except wgpu.GPUError:
            self._may_be_lost = True
            return True
        return self.is_hung

    def check(self) -> None:
        """Our own device is lost only by an error that we saw, or by `destroy`, which also stops
        its poller; so a steady call need not ask."""
        if self._may_be_lost or self.is_hung or self.native._poller is None:
            super().check()

    def _adapted(self, code: str) -> str:
        return fxc.adapted(code) if self.adapter.has_fxc else code

    def _is_destroyed(self, native: Any) -> bool:
        try:  # only unmapping reports a destroyed buffer, whatever its usage
            _checked_lib.wgpuBufferUnmap(native._internal)
        except wgpu.GPUError as error:
            self.check()
            return "not mapped" not in str(error)
        return False

    def _seconds_per_tick(self) -> float:
        """Unlike WebGPU, wgpu does not convert timestamps to nanoseconds."""
        return float(_lib.wgpuQueueGetTimestampPeriod(self._queue._internal)) * 1e-9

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

    def record(
        self,
        before: Sequence[Copy],
        commands: Sequence[Command],
        after: Sequence[Copy],
        is_queued: bool = False,
    ) -> Recording:
        if not self.raw:
            return super().record(before, commands, after)
        finish = _checked_lib.wgpuCommandEncoderFinish
        try:
            finished = self.api.record(self.native, before, commands, after, finish)
        except wgpu.GPUError as error:
            raise self.failure("record commands", error) from None
        if self._submitted_flag is not None:
            _ffi.cast("uint8_t *", finished)[self._submitted_flag] = 1
        return Recording(finished)

    def submit(self, recording: Recording) -> None:
        if not self.raw:
            super().submit(recording)
            return
        self.check()
        _lib.wgpuQueueSubmit(self._queue._internal, 1, [recording])

    def poll(self, future: Any, signal: c_api.Signal, waited: float) -> None:
        """wgpu's blocking poll has no time limit and ignores Ctrl-C, so this sleeps instead."""
        _lib.wgpuDevicePoll(self.native._internal, False, _ffi.NULL)
        if waited and not signal.status:
            time.sleep(min(waited * self._oversleep, _LONGEST_SLEEP_SECONDS))
