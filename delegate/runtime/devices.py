"""Chooses an adapter, and describes it to the compiler. A process shares one device for each."""

from __future__ import annotations

import os
import threading
import warnings
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from delegate.ops.core.kernel import Caps
from delegate.schema.errors import DeviceError

if TYPE_CHECKING:
    from delegate.runtime.gpu import Gpu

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
_WANTED_FEATURES = ("shader-f16", "timestamp-query")
_FASTEST_FIRST = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")
_LARGEST_PART = 1 << 31

# WebGPU does not say how many cores a GPU has. These estimates only steer the choice of tiles.
_CORES_BY_TYPE = {"DiscreteGPU": 48, "CPU": 4}
_CORES_BY_NAME = {"H100": 132, "H200": 132, "A100": 108, "B200": 148, "4090": 128, "5090": 170}
_LLVMPIPE_LOOP_BUDGET = 65535

_lock = threading.Lock()


@dataclass(frozen=True)
class Device:
    gpu: Gpu
    name: str
    caps: Caps


def open_device(choice: str | int | None = None) -> Device:
    """`choice` is an adapter's index or part of its name; by default, the fastest real GPU."""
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
        return _open(index, limits == "portable")


def check_process() -> None:
    if os.getpid() != _owner():
        raise DeviceError(
            "the GPU was opened before this process was forked, and using it here would hang; "
            "start processes with the 'spawn' method"
        )


@cache
def _owner() -> int:
    return os.getpid()


@cache
def _adapters() -> list[Any]:
    from delegate.runtime import gpu  # importing wgpu takes a while

    return gpu.adapters()


@cache
def _warn_of_software(name: str) -> None:
    message = f"no GPU was found, so this runs slowly on the software adapter {name!r}"
    warnings.warn(message, RuntimeWarning, stacklevel=5)


def _choose(choice: str | int | None) -> int:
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


@cache
def _open(index: int, portable: bool) -> Device:
    from delegate.runtime.gpu import Gpu

    adapter = _adapters()[index]
    name, kind = adapter.info["device"], adapter.info["adapter_type"]
    features = [] if portable else [f for f in _WANTED_FEATURES if f in adapter.features]
    gpu = Gpu(adapter, features, _PORTABLE_LIMITS if portable else {})
    limits = gpu.limits
    part = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], _LARGEST_PART)
    known = (cores for model, cores in _CORES_BY_NAME.items() if model in name)
    caps = Caps(
        cores=next(known, _CORES_BY_TYPE.get(kind, Caps.cores)),
        workgroup_bytes=limits["max-compute-workgroup-storage-size"],
        storage_bindings=limits["max-storage-buffers-per-shader-stage"],
        binding_bytes=1 << (part.bit_length() - 1),
        f16="shader-f16" in features,
        loop_budget=_LLVMPIPE_LOOP_BUDGET if "llvmpipe" in name else None,
    )
    return Device(gpu, name, caps)
