"""Lists the adapters, and chooses one and the backend that drives it."""

import importlib
import os
import sys
import warnings
from functools import cache
from typing import Any, cast

from delegate.runtime import forks
from delegate.runtime.backends.interface import Adapter, Backend
from delegate.schema.errors import DeviceError

_NO_ADAPTER = """found no usable GPU adapter.
  Linux: install your GPU's Vulkan driver and the loader. On Debian and Ubuntu,
    `apt install libvulkan1 mesa-vulkan-drivers` covers AMD, Intel and a software fallback;
    NVIDIA's comes with its proprietary driver.
  macOS: Metal is built in from macOS 10.13 on; a virtual machine needs GPU acceleration enabled.
  Windows: install the current driver from your GPU's maker; it needs Direct3D 12 or Vulkan."""

_FASTEST_FIRST = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")
_PACKAGES = {"wgpu": "wgpu", "dawn": "wgpudawn"}  # the package that each backend wraps


def setting(variable: str, *choices: str) -> str:
    """The value of an environment variable, which is the first choice by default."""
    value = os.environ.get(variable) or choices[0]
    if value not in choices:
        listed = " or ".join(map(repr, filter(None, choices)))
        raise DeviceError(f"{variable} must be {listed}, not {value!r}")
    return value


def backend(library: str) -> Backend:
    module = cast(Backend, importlib.import_module(f"delegate.runtime.backends.{library}"))
    forks.on_fork(module.abandon)
    return module


def imported_libraries() -> list[str]:
    """The backends whose library is imported. Only these can own an application's objects."""
    return [library for library, package in _PACKAGES.items() if sys.modules.get(package)]


@cache
def adapters() -> list[Adapter]:
    """wgpu's list of adapters. It defines their indices, whichever backend drives them."""
    return backend("wgpu").adapters()


def choose_adapter(choice: Any) -> int:
    """The index of the adapter with that index or name part; for None, of the fastest one."""
    found = adapters()
    if not found:
        raise DeviceError(_NO_ADAPTER)
    if choice is None:
        matches = list(range(len(found)))
    elif str(choice).isdecimal() and int(choice) < len(found):
        matches = [int(choice)]
    elif isinstance(choice, str) and not (choice.isdecimal() and len(choice) < 3):
        matches = [i for i, adapter in enumerate(found) if choice.lower() in adapter.name.lower()]
    else:
        matches = []
    if not matches:
        listed = ", ".join(f"{i}: {adapter.name}" for i, adapter in enumerate(found))
        raise DeviceError(f"no adapter matches {choice!r}; there are {listed}")
    return min(matches, key=lambda i: _FASTEST_FIRST.index(found[i].kind))


@cache
def warn_of_software(name: str) -> None:
    message = f"no GPU was found, so this runs slowly on the software adapter {name!r}"
    warnings.warn(message, RuntimeWarning, stacklevel=5)


def on_dawn(index: int) -> Adapter:
    """The same GPU in Dawn's list. Both lists have GPUs of one model in the driver's order."""
    wanted = adapters()[index]
    try:
        # Not cached: each of Dawn's adapters can open only one device.
        found = [adapter for adapter in backend("dawn").adapters() if _is_alike(adapter, wanted)]
    except Exception as error:  # a broken install can fail in any way, and wgpu then serves
        raise DeviceError(f"Dawn cannot start ({error}); it comes with the extra 'dawn'") from error
    alike = [i for i, adapter in enumerate(adapters()) if _is_alike(adapter, wanted)]
    if len(found) != len(alike):
        raise DeviceError(f"Dawn does not offer {wanted.name} through {wanted.api}")
    return found[alike.index(index)]


def _is_alike(one: Adapter, other: Adapter) -> bool:
    return (one.api, one.name) == (other.api, other.name)
