"""Tensors that stay on the GPU between calls."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NoReturn, final

import numpy as np

from delegate.runtime import devices, forks
from delegate.runtime.backends.interface import Buffer
from delegate.runtime.futures import Future
from delegate.schema.dtypes import DType
from delegate.schema.errors import InputError, UnsupportedError

_USAGE = "STORAGE|VERTEX|COPY_SRC|COPY_DST"
_LARGEST_CACHED = 16 << 20
_CACHED_SIZES = 16
_CACHED_PER_SIZE = 8


@final
class GpuTensor:
    """A dense, row-major tensor in a WebGPU buffer, which a program takes or fills on the GPU.

    `run(..., on_gpu=True)` and `Program.to_gpu` make these. The constructor wraps a buffer of the
    caller's, from byte `offset` on.
    """

    # The free list that takes the buffer back; None if the caller has it.
    _free_list: list[Buffer] | None = None
    _causes: tuple[Future, ...] = ()  # the calls whose failure would make these values wrong
    _future: Future | None = None  # of the call that made it, unless that call waited
    _readback: int | None = None  # where the future has a copy of the values

    def __init__(self, buffer: Any, shape: Sequence[int], dtype: Any, offset: int = 0) -> None:
        device = devices.device_of(buffer)
        if device is None:
            raise InputError(f"buffer must be a wgpu.GPUBuffer, not {type(buffer).__name__}")
        try:
            sizes, offset = tuple(map(operator.index, shape)), operator.index(offset)
        except TypeError:
            raise InputError(f"shape and offset must be integers: {shape!r}, {offset!r}") from None
        if min((offset, *sizes)) < 0 or offset % 4:
            raise InputError(
                f"sizes must not be negative, and the offset must be a multiple of 4: "
                f"{sizes}, {offset}"
            )
        self._place(device, device.gpu.borrow(buffer), offset, sizes, dtype_of(dtype))
        if offset + self._padded_bytes > self._buffer.nbytes:
            raise InputError(
                f"{self!r} at offset {offset} needs a buffer of {offset + self._padded_bytes:,} "
                f"bytes, but this one has {self._buffer.nbytes:,}"
            )

    def _place(
        self,
        device: devices.Device,
        buffer: Buffer,
        offset: int,
        shape: tuple[int, ...],
        dtype: DType,
    ) -> None:
        self._device, self._buffer, self._offset = device, buffer, offset
        self._shape, self._dtype = shape, dtype
        self._nbytes = math.prod(shape) * dtype.bits // 8
        self._padded_bytes = self._nbytes + -self._nbytes % 4  # wgpu copies whole words

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype.numpy

    @property
    def buffer(self) -> Any:
        """The backend's buffer. Work submitted to the device from now on sees the values."""
        self._free_list = self._readback = None
        return self._buffer.native

    def wait(self) -> None:
        """Waits for the call that made the tensor, and raises if it, or one that fed it, failed."""
        self._check_causes()
        if self._read_future() is None:
            self._device.gpu.wait()

    def numpy(self) -> np.ndarray[Any, Any]:
        """Waits as `wait` does, and copies the values into a new array."""
        self._check_causes()
        readback, count = self._readback, math.prod(self._shape)
        if not count:
            return np.empty(self._shape, self.dtype)
        if readback is not None and (content := self._read_future()) is not None:
            return np.frombuffer(content, self.dtype, count, readback).reshape(self._shape).copy()
        self._check_buffer("COPY_SRC", "the tensor")
        content = self._device.gpu.read(self._buffer, self._offset, self._padded_bytes)
        if self._future is not None:
            self._future.is_awaited = True
        return np.frombuffer(content, self.dtype, count).reshape(self._shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError("a GpuTensor becomes an array only by a copy")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a GpuTensor cannot be pickled or copied; use its numpy()")

    def __repr__(self) -> str:
        return f"<delegate.GpuTensor {self._dtype}{list(self._shape)}>"

    def __del__(self) -> None:
        if self._free_list is not None and len(self._free_list) < _CACHED_PER_SIZE:
            self._free_list.append(self._buffer)

    def _read_future(self) -> bytearray | None:
        if self._future is None:
            return None
        content = self._future.read()
        self._future.check()
        return content

    def _check_causes(self) -> None:
        forks.check_process()
        self._device.gpu.check()
        for future in self._causes:
            future.check()

    def _check_buffer(self, usage: str, label: str) -> None:
        if self._free_list is None and (why := self._device.gpu.why_unusable(self._buffer, usage)):
            raise InputError(f"the buffer of {label} {why}")


def dtype_of(given: Any) -> DType:
    """From a numpy or torch dtype, or its name."""
    name = str(given).removeprefix("torch.")
    try:
        if name != DType.BFLOAT16.value and given is not None:
            plain = np.dtype(given if isinstance(given, type) else name)
            name = plain.name if plain.isnative else name
        if name != DType.UINT4.value:
            return DType(name)
    except (TypeError, ValueError):
        pass
    raise InputError(f"a tensor on the GPU cannot have the dtype {given!s:.80}")


class BufferCache:
    """Makes tensors in the buffers of dead ones, so that a steady call allocates nothing.

    A buffer can be reused while queued work still uses it, because the queue runs in order.
    """

    def __init__(self) -> None:
        self._by_size: dict[int, list[Buffer]] = {}

    def tensor(self, device: devices.Device, shape: tuple[int, ...], dtype: DType) -> GpuTensor:
        size = max(16, -(-math.prod(shape) * dtype.bits // 128) * 16)
        if size > device.gpu.largest_buffer:
            raise UnsupportedError(
                f"a GpuTensor of {dtype}{list(shape)} takes {size:,} bytes, and a buffer of this "
                f"device holds {device.gpu.largest_buffer:,}"
            )
        if size not in self._by_size and len(self._by_size) >= _CACHED_SIZES:
            del self._by_size[next(iter(self._by_size))]
        free_list = self._by_size.setdefault(size, []) if size <= _LARGEST_CACHED else []
        tensor = GpuTensor.__new__(GpuTensor)
        buffer = free_list.pop() if free_list else device.gpu.buffer(size, _USAGE)
        tensor._place(device, buffer, 0, shape, dtype)
        tensor._free_list = free_list
        return tensor

    def filled(self, device: devices.Device, array: np.ndarray[Any, Any]) -> GpuTensor:
        dtype = dtype_of(array.dtype.name)
        tensor = self.tensor(device, array.shape, dtype)
        flat = np.ascontiguousarray(array, dtype.numpy).reshape(-1)
        device.gpu.write(tensor._buffer, flat.view(np.uint8).data)
        return tensor

    def close(self) -> None:
        while self._by_size:
            self._by_size.popitem()[1].clear()
