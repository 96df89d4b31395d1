"""Chooses an adapter, and describes it to the compiler. A process shares one device for each."""

from __future__ import annotations

import atexit
import os
import threading
import warnings
import weakref
from dataclasses import dataclass
from functools import cache
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias

from delegate.ops.ir.kernel import Caps
from delegate.schema.errors import DeviceError

if TYPE_CHECKING:
    from delegate.runtime.backends.wgpu import Gpu, WgpuDevice

Choice: TypeAlias = "str | int | WgpuDevice | None"

_NO_ADAPTER = """found no usable GPU adapter.
  Linux: install your GPU's Vulkan driver and the loader. On Debian and Ubuntu,
    `apt install libvulkan1 mesa-vulkan-drivers` covers AMD, Intel and a software fallback;
    NVIDIA's comes with its proprietary driver.
  macOS: Metal is built in from macOS 10.13 on; a virtual machine needs GPU acceleration enabled.
  Windows: install the current driver from your GPU's maker; it needs Direct3D 12 or Vulkan."""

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
_WANTED_FEATURES = ("shader-f16", "timestamp-query")
_FASTEST_FIRST = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")
_LARGEST_PART = 1 << 31

# WebGPU does not say how many cores a GPU has. These estimates only steer the choice of tiles.
_CORES_BY_TYPE = {"DiscreteGPU": 48, "CPU": 4}
_CORES_BY_NAME = {"H100": 132, "H200": 132, "A100": 108, "B200": 148, "4090": 128, "5090": 170}
_LLVMPIPE_LOOP_BUDGET = 65535

_lock = threading.Lock()
_forked = threading.Event()  # set in a child of a process that had used a GPU


@dataclass(frozen=True)
class Device:
    gpu: Gpu
    name: str
    caps: Caps


_opened: dict[tuple[int, bool], Device] = {}  # by adapter, and whether with portable limits
_in_use: weakref.WeakValueDictionary[int, Device] = weakref.WeakValueDictionary()


def open_device(choice: Choice = None) -> Device:
    """`choice` is an adapter's index or part of its name, or a wgpu device; by default, the
    fastest real GPU. A device of ours that was lost is replaced."""
    if choice is not None and not isinstance(choice, str | Integral):
        return _borrow(choice)
    if choice is None:
        choice = os.environ.get("DELEGATE_ADAPTER") or None
    limits = os.environ.get("DELEGATE_LIMITS") or "native"
    if limits not in ("native", "portable"):
        raise DeviceError(f"DELEGATE_LIMITS must be 'portable' or 'native', not {limits!r}")
    check_process()
    with _lock:
        index = _choose(choice)
        if choice is None and _adapters()[index].info["adapter_type"] == "CPU":
            _warn_of_software(_adapters()[index].info["device"])
        key = index, limits == "portable"
        if key not in _opened or _opened[key].gpu.is_lost():
            _opened[key] = _open(*key)
        return _opened[key]


def check_process() -> None:
    if _forked.is_set():
        raise DeviceError(
            "the GPU was opened before this process was forked, and using it here would hang; "
            "start processes with the 'spawn' method"
        )


@atexit.register
def _drain() -> None:
    """A mapping that is still pending would call back into an interpreter that is gone."""
    if not _forked.is_set():
        for device in list(_in_use.values()):
            device.gpu.poll(wait=True)


def _after_fork() -> None:
    if _in_use or _adapters.cache_info().currsize or _lock.locked():
        _forked.set()
    if _in_use:
        from delegate.runtime.backends.wgpu import abandon_objects

        abandon_objects()


if hasattr(os, "register_at_fork"):  # cheaper than asking for the process's id on every call
    os.register_at_fork(after_in_child=_after_fork)


@cache
def _adapters() -> list[Any]:
    from delegate.runtime.backends import wgpu

    return wgpu.adapters()


@cache
def _warn_of_software(name: str) -> None:
    message = f"no GPU was found, so this runs slowly on the software adapter {name!r}"
    warnings.warn(message, RuntimeWarning, stacklevel=5)


def _choose(choice: Choice) -> int:
    infos = [adapter.info for adapter in _adapters()]
    if not infos:
        raise DeviceError(_NO_ADAPTER)
    if choice is None:
        matches = list(range(len(infos)))
    elif str(choice).isdecimal() and int(choice) < len(infos):
        matches = [int(choice)]
    elif isinstance(choice, str) and not (choice.isdecimal() and len(choice) < 3):
        matches = [i for i, info in enumerate(infos) if choice.lower() in info["device"].lower()]
    else:
        matches = []
    if not matches:
        listed = ", ".join(f"{i}: {info['device']}" for i, info in enumerate(infos))
        raise DeviceError(f"no adapter matches {choice!r}; there are {listed}")
    return min(matches, key=lambda i: _FASTEST_FIRST.index(infos[i]["adapter_type"]))


def _open(index: int, portable: bool) -> Device:
    from delegate.runtime.backends.wgpu import request_device

    adapter = _adapters()[index]
    features = [] if portable else [f for f in _WANTED_FEATURES if f in adapter.features]
    device = request_device(adapter, features, _PORTABLE_LIMITS if portable else {})
    return _described(device, borrowed=False, portable=portable)


def _borrow(device: WgpuDevice) -> Device:
    from delegate.runtime.backends.wgpu import is_device

    if not is_device(device):
        raise DeviceError(
            "device must be an adapter's index, part of its name or a wgpu.GPUDevice, "
            f"not {type(device).__name__}"
        )
    if device.adapter.info["backend_type"].startswith("OpenGL"):
        raise DeviceError("the device uses OpenGL; it must use Vulkan, Metal or Direct3D 12")
    check_process()
    with _lock:
        found = _in_use.get(id(device)) or _described(device, borrowed=True, portable=False)
    if found.gpu.is_lost():
        raise DeviceError("the device was lost; request a new one from its adapter")
    return found


def _described(device: WgpuDevice, borrowed: bool, portable: bool) -> Device:
    from delegate.runtime.backends.wgpu import Gpu

    name, kind = device.adapter.info["device"], device.adapter.info["adapter_type"]
    limits = device.limits
    for limit, needed in _NEEDED_LIMITS.items():
        if limits[limit] < needed:
            raise DeviceError(f"the device's {limit} is {limits[limit]}, and {needed} is needed")
    part = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], _LARGEST_PART)
    known = (cores for model, cores in _CORES_BY_NAME.items() if model in name)
    caps = Caps(
        cores=next(known, _CORES_BY_TYPE.get(kind, Caps.cores)),
        workgroup_bytes=limits["max-compute-workgroup-storage-size"],
        storage_bindings=min(
            limits["max-storage-buffers-per-shader-stage"],
            limits["max-bindings-per-bind-group"] - 1,  # the parameters take one
        ),
        binding_bytes=1 << (part.bit_length() - 1),
        f16="shader-f16" in device.features,
        int8_dots=not portable and device.adapter.info["backend_type"] in ("Vulkan", "D3D12"),
        loop_budget=_LLVMPIPE_LOOP_BUDGET if "llvmpipe" in name else None,
    )
    described = _in_use[id(device)] = Device(Gpu(device, borrowed), name, caps)
    return described
