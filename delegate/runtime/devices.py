"""Opens devices, and describes them to the compiler. A process shares one for each adapter."""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

from delegate.ops.ir.caps import Caps
from delegate.runtime import adapters, forks, tunings
from delegate.runtime.backends.interface import Adapter, Gpu
from delegate.runtime.capabilities import WANTED_FEATURES, capabilities, matrix_shape
from delegate.schema.errors import DeviceError

Choice: TypeAlias = Any  # None, an adapter's index or name part, a library's device or a `Device`

_PORTABLE_LIMITS = {
    "max-buffer-size": 256 << 20,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-storage-buffers-per-shader-stage": 8,
    "max-uniform-buffer-binding-size": 65536,
    "max-compute-workgroup-storage-size": 16384,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroups-per-dimension": 65535,
    "min-storage-buffer-offset-alignment": 256,
    "min-uniform-buffer-offset-alignment": 256,
}
_NEEDED_LIMITS = {
    **{name: n for name, n in _PORTABLE_LIMITS.items() if name.startswith("max-")},
    "max-buffer-size": 1 << 20,  # larger tensors are split
    "max-storage-buffer-binding-size": 1 << 20,
}

_lock = threading.Lock()


@dataclass(frozen=True)
class Device:
    gpu: Gpu
    name: str
    caps: Caps
    peak_flops: float


_opened: dict[tuple[int, str, bool], Gpu] = {}  # by adapter, DELEGATE_BACKEND and portability
_in_use: weakref.WeakValueDictionary[int, Gpu] = weakref.WeakValueDictionary()  # by native device


def open_device(choice: Choice = None) -> Device:
    """Opens or reuses a device, by default on the fastest GPU. A lost one of ours is replaced."""
    if isinstance(choice, Device):
        return choice
    if choice is not None and not isinstance(choice, str | Integral):
        return _borrow(choice)
    if choice is None:
        choice = os.environ.get("DELEGATE_ADAPTER") or None
    portable = adapters.setting("DELEGATE_LIMITS", "native", "portable") == "portable"
    library = adapters.setting("DELEGATE_BACKEND", "", "wgpu", "dawn")
    forks.check_process()
    with _lock:
        index = adapters.choose_adapter(choice)
        if choice is None and (adapter := adapters.adapters()[index]).kind == "CPU":
            adapters.warn_of_software(adapter.name)
        key = index, library, portable
        if key not in _opened or _opened[key].is_lost():
            _opened[key] = _open(*key)
        return _described(_opened[key], portable)


def device_of(buffer: object) -> Device | None:
    """The device that owns a wgpu or wgpudawn buffer. None for any other object."""
    owners = (adapters.backend(name).device_of(buffer) for name in adapters.imported_libraries())
    return next((_borrow(owner) for owner in owners if owner is not None), None)


@atexit.register
def _drain() -> None:
    """Waits for every device, or a pending mapping would call back into a finalized interpreter."""
    if not forks.is_child():
        for gpu in list(_in_use.values()):
            with suppress(DeviceError):
                gpu.wait()


def _open(index: int, library: str, portable: bool) -> Gpu:
    def opened(library: str, adapter: Adapter) -> Gpu:
        features, limits = ((), _PORTABLE_LIMITS) if portable else (WANTED_FEATURES, {})
        return _accepted(adapters.backend(library).open(adapter, features, limits))

    if library == "dawn":
        return opened("dawn", adapters.on_dawn(index))
    if not library and not portable:
        with suppress(DeviceError):
            if matrix_shape(adapter := adapters.on_dawn(index)):
                return opened("dawn", adapter)
    return opened("wgpu", adapters.adapters()[index])


def _borrow(native: object) -> Device:
    forks.check_process()
    with _lock:
        found = _in_use.get(id(native))
        for library in () if found else adapters.imported_libraries():
            if gpu := adapters.backend(library).borrow(native):
                found = _accepted(gpu)
    if found is None:
        raise DeviceError(
            "device must be an adapter's index, part of its name or a wgpu.GPUDevice, "
            f"not {type(native).__name__}"
        )
    if found.is_lost():
        raise DeviceError("the device was lost; request a new one from its adapter")
    return _described(found, portable=False)


def _accepted(gpu: Gpu) -> Gpu:
    adapter, limits = gpu.adapter, gpu.limits
    if adapter.api.startswith("OpenGL"):
        raise DeviceError("the device uses OpenGL; it must use Vulkan, Metal or Direct3D 12")
    for limit, needed in _NEEDED_LIMITS.items():
        if limits[limit] < needed:
            raise DeviceError(f"the device's {limit} is {limits[limit]}, and {needed} is needed")
    _in_use[id(gpu.native)] = gpu
    return gpu


def _described(gpu: Gpu, portable: bool) -> Device:
    tuning = tunings.of(gpu)
    return Device(gpu, gpu.adapter.name, capabilities(gpu, portable, tuning), tuning.peak_flops)
