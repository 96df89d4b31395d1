"""Where tensors lie in memory."""

import ctypes
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

_MAX_WORK = 10_000  # for `np.shares_memory`, whose exact search is exponential at worst
_RELEASE_EVERY = 1 << 27  # bytes
_short_lived = 0  # bytes since the last release


def storage_key(x: torch.Tensor) -> StorageWeakRef:
    """Equal for the views of one storage."""
    return StorageWeakRef(x.untyped_storage())


def storage_bytes(x: torch.Tensor) -> torch.Tensor:
    """A view of the whole storage of `x`."""
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())


def release_free_memory() -> None:
    """glibc reuses little of what torch's aligned tensors have freed, and keeps it all."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def count_short_lived(nbytes: int) -> None:
    """Releases free memory now and then, so that a long run of such tensors does not pile up."""
    global _short_lived
    _short_lived += nbytes
    if _short_lived >= _RELEASE_EVERY:
        _short_lived = 0
        release_free_memory()


def is_expanded(x: torch.Tensor) -> bool:
    """Whether it repeats its elements along a dim, so that it cannot be written."""
    return any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.stride()))


def is_writable(x: torch.Tensor) -> bool:
    """A tensor that was made in inference mode is read-only outside it."""
    return not is_expanded(x) and (torch.is_inference_mode_enabled() or not x.is_inference())


def strided_copy(x: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides. `clone` keeps them only if there are no gaps or overlaps."""
    if x.layout != torch.strided or x.is_contiguous():
        return x.detach().clone()
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return x.detach().as_strided((span,), (1,)).clone().as_strided(x.shape, x.stride())


def overlap(a: Any, b: Any) -> bool:
    """Whether two arguments are tensors with an element in common."""
    if not all(isinstance(x, torch.Tensor) and x.numel() for x in (a, b)) or a.device != b.device:
        return False
    try:
        return np.shares_memory(_addresses(a), _addresses(b), _MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _addresses(x: torch.Tensor) -> np.ndarray[Any, Any]:
    """An array with the addresses of `x`, for overlap tests. It must not be read."""
    # `data_ptr` and `numpy` would end copy-on-write, by which changes to weights are noticed.
    base = torch._C._data_address(x)  # type: ignore[attr-defined]
    interface = {
        "data": (base + x.storage_offset() * x.itemsize, True),
        "typestr": f"|V{x.itemsize}",
        "shape": tuple(x.shape),
        "strides": tuple(stride * x.itemsize for stride in x.stride()),
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
