"""Detects work that the driver dropped, by a last write that does not arrive.

When Metal's watchdog ends a command buffer, wgpu may carry on as if it had run.
"""

from __future__ import annotations

import itertools
import struct
from typing import Any

import numpy as np

from delegate.runtime.backends.interface import Buffer, Copy, Gpu
from delegate.schema.errors import DeviceError

STAMP_BYTES = 4
DROPPED = "the driver dropped some of the GPU's work, as it does when that runs too long"
_STAMPS, _RELAY_SLOTS = 4096, 64


class Stamps:
    """Each call ends by copying a number of its own to the start of a buffer that the host reads.

    A call of several submits relays it from each to the next, so it is lost if any is dropped.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._next = itertools.cycle(range(1, _STAMPS))
        self._table = gpu.buffer(STAMP_BYTES * _STAMPS)
        gpu.write(self._table, np.arange(_STAMPS, dtype="<u4").data.cast("B"))
        # Two buffers, since a copy cannot stay within one.
        self._relays = [gpu.buffer(STAMP_BYTES * _RELAY_SLOTS) for _ in range(2)]
        self.landing = gpu.buffer(STAMP_BYTES)  # for calls that read nothing else back

    def new(self) -> int:
        return next(self._next)

    def passed_on(self, stamp: int, submit: int, target: Buffer | None) -> list[Copy]:
        """The copies that end a call's `submit`-th submit. Only the last has a `target`."""
        source = self._slot(submit - 1) if submit else (self._table, STAMP_BYTES * stamp)
        copies = [(*source, *((target, 0) if target else self._slot(submit)), STAMP_BYTES)]
        if submit:  # slots are reused, so the stamp must not stay behind
            copies.append((self._table, 0, *source, STAMP_BYTES))
        return copies

    def check_landed(self, stamp: int) -> None:
        if not has_arrived(stamp, self._gpu.read(self.landing)):
            raise DeviceError(DROPPED)

    def close(self) -> None:
        for buffer in (self._table, *self._relays, self.landing):
            buffer.destroy()

    def _slot(self, submit: int) -> tuple[Buffer, int]:
        return self._relays[submit % 2], STAMP_BYTES * (submit // 2 % _RELAY_SLOTS)


def has_arrived(stamp: int, content: Any) -> bool:
    return bool(struct.unpack_from("<I", content)[0] == stamp)
