"""One call, from host arrays to host arrays, through staging buffers that are kept."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from delegate.runtime import host_copy
from delegate.runtime.backends.interface import (
    Buffer,
    Copy,
    Gpu,
    Lender,
    OutOfMemory,
    Recording,
    Staging,
)
from delegate.runtime.memory import Allocation
from delegate.runtime.pacing import SUBMIT_SECONDS
from delegate.runtime.stamps import DROPPED, Stamps, has_arrived
from delegate.runtime.workload import Workload
from delegate.schema.errors import DeviceError

_ALIGNMENT = 64
_MOST_AHEAD = 4096  # commands
_LEAST_LENT_BYTES = 256 << 10  # a smaller result is copied, so that keeping it holds no buffer
# A loop has three in use: for the last call's results, for this call's, and recorded ahead.
_MOST_LENDERS, _MOST_LENDER_BYTES = 4, 128 << 20


@dataclass
class StagingLayout:
    """Where the tensors of one direction lie in its staging buffer."""

    nbytes: int = 0
    offsets: list[int] = field(default_factory=list)
    pieces: list[tuple[Buffer, int, int]] = field(default_factory=list)  # with offset and size

    def add(self, memory: Allocation, nbytes: int) -> None:
        self.pieces += [(b, self.nbytes + start, size) for b, start, size in memory.pieces(nbytes)]
        self._advance(nbytes)

    def add_buffer(self, buffer: Buffer, nbytes: int) -> None:
        self.pieces += [(buffer, self.nbytes, nbytes)] if nbytes else []
        self._advance(nbytes)

    def _advance(self, nbytes: int) -> None:
        self.offsets.append(self.nbytes)
        self.nbytes += -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def download_layout() -> StagingLayout:
    """It starts with room for the call's stamp."""
    return StagingLayout(_ALIGNMENT)


@dataclass
class RoundTrip:
    up: StagingLayout
    workload: Workload
    down: StagingLayout


class _Buffers(NamedTuple):
    up: Staging
    down: Staging
    lenders: tuple[Lender, ...] = ()  # further download buffers, in which results can stay
    next_lender: Lender | None = None  # takes the place of `down` in the next call

    def fits(self, trip: RoundTrip) -> bool:
        up, down = self.up.buffer, self.down.buffer
        return trip.up.nbytes <= up.nbytes and trip.down.nbytes <= down.nbytes

    def lender_for(self, trip: RoundTrip) -> Lender | None:
        lender = self.next_lender
        return lender if lender and trip.down.nbytes <= lender.buffer.nbytes else None


class Transfer:
    def __init__(self, gpu: Gpu, stamps: Stamps, up_bytes: int, down_bytes: int) -> None:
        self._gpu, self._stamps = gpu, stamps
        self._planned = up_bytes, down_bytes + _ALIGNMENT
        self._buffers: _Buffers | None = None
        self._ahead: tuple[RoundTrip, Recording, int] | None = None  # with its stamp
        self._last: RoundTrip | None = None

    def forget(self) -> None:
        """Drops what was recorded ahead; call this before destroying a buffer that it uses."""
        self._ahead = self._last = None

    def close(self) -> None:
        self._ahead = self._last = self._buffers = None

    def reserve(self, trip: RoundTrip) -> _Buffers | None:
        """Makes the staging buffers, unless the device has none so large."""
        if not (self._buffers and self._buffers.fits(trip)):
            self._ahead = self._buffers = None
            if max(trip.up.nbytes, trip.down.nbytes) <= self._gpu.largest_buffer:
                self._buffers = self._allocate(trip)
        return self._buffers

    def run(
        self,
        trip: RoundTrip,
        arrays: Sequence[np.ndarray[Any, Any]],
        results: list[np.ndarray[Any, Any]],
        timer: Callable[[list[float]], None] | None = None,
    ) -> None:
        """Uploads `arrays`, runs the commands, and fills each of `results` or replaces it."""
        gpu, buffers = self._gpu, self.reserve(trip)
        if buffers is None:
            self._run_in_pieces(trip, arrays, results, timer)
            return
        # The kept buffers are put back only on success, since an interrupt may leave one mapped.
        ahead, self._buffers, self._ahead = self._ahead, None, None
        up, lender = buffers.up, buffers.lender_for(trip)
        down = lender or buffers.down
        fill(up, trip.up, arrays)
        workload, start = trip.workload, time.perf_counter()
        is_one_submit = workload.seconds <= SUBMIT_SECONDS
        if timer is not None:
            before, after = copies(trip, up, down)
            gpu.submit(gpu.record(before, [], []))
            timer(workload.time())
            stamp = self._stamps.new()
            gpu.submit(gpu.record([], [], after + self._stamps.passed_on(stamp, 0, down.buffer)))
        elif ahead and is_one_submit and (ahead[0] is trip or ahead[0] == trip):
            _, recording, stamp = ahead
            gpu.submit(recording)
        else:
            stamp = workload.submit(*copies(trip, up, down), down.buffer, waits=True)
        down.request()
        up.request()
        has_large = any(result.nbytes >= _LEAST_LENT_BYTES for result in results)
        lender = lender if has_large else None
        if lender or (has_large and self._last):  # pinning would not pay for a single call
            buffers = self._with_next_lender(buffers, lender, trip.down.nbytes)
        # Record the next call's commands while the GPU works. A loop is recorded whole only if the
        # same call has just repeated, and it is not very long.
        ahead, is_repeated, self._last = None, self._last is trip, trip
        is_whole = not workload.runs or (is_repeated and workload.length <= _MOST_AHEAD)
        if gpu.can_discard and is_one_submit and is_whole:
            following = buffers.lender_for(trip) or buffers.down
            ahead = trip, *workload.record(*copies(trip, up, following), following.buffer)
        for result in () if lender else results:
            host_copy.touch_pages(result)
        mapped: Any = down.view()
        if is_one_submit and timer is None:
            workload.took(time.perf_counter() - start)
        if not has_arrived(stamp, mapped):
            raise DeviceError(DROPPED)
        if lender:
            mapped = lender.lend()
        for place, (result, offset) in enumerate(zip(results, trip.down.offsets)):
            found = np.ndarray(result.shape, result.dtype, mapped, offset)
            if lender and result.nbytes >= _LEAST_LENT_BYTES:
                results[place] = found
            else:
                host_copy.copy(result, found, down)
        down.release()
        self._buffers, self._ahead = buffers, ahead

    def _with_next_lender(self, buffers: _Buffers, busy: Lender | None, nbytes: int) -> _Buffers:
        """Finds a free one, or adds one. They grow by need, since a result keeps its whole one."""
        lenders = tuple(lender for lender in buffers.lenders if lender.buffer.nbytes >= nbytes)
        free = next((one for one in lenders if one is not busy and not one.is_lent), None)
        if not free and len(lenders) < _MOST_LENDERS and nbytes <= _MOST_LENDER_BYTES:
            free = self._gpu.lender(nbytes + nbytes // 2)
            lenders += (free,) if free else ()
        return _Buffers(buffers.up, buffers.down, lenders, free)

    def _run_in_pieces(
        self,
        trip: RoundTrip,
        arrays: Sequence[np.ndarray[Any, Any]],
        results: Sequence[np.ndarray[Any, Any]],
        timer: Callable[[list[float]], None] | None,
    ) -> None:
        """The slow path, for tensors that do not fit in one staging buffer."""
        gpu, image = self._gpu, memoryview(bytearray(max(trip.up.nbytes, trip.down.nbytes)))
        for array, offset in zip(arrays, trip.up.offsets):
            np.ndarray(array.shape, array.dtype, image, offset)[...] = array
        for buffer, offset, size in trip.up.pieces:
            gpu.write(buffer, image[offset : offset + size])
        if timer is not None:
            timer(trip.workload.time())
        else:
            self._stamps.check_landed(trip.workload.submit([], [], self._stamps.landing, True))
        for buffer, offset, size in trip.down.pieces:
            image[offset : offset + size] = gpu.read(buffer, 0, size)
        for result, offset in zip(results, trip.down.offsets):
            result[...] = np.ndarray(result.shape, result.dtype, image, offset)

    def _allocate(self, trip: RoundTrip) -> _Buffers:
        try:
            return self._allocate_for(trip, *self._planned, growth=1.5)
        except OutOfMemory:
            return self._allocate_for(trip, 0, 0, growth=1)

    def _allocate_for(
        self, trip: RoundTrip, planned_up: int, planned_down: int, growth: float
    ) -> _Buffers:
        def capacity(planned: int, needed: int) -> int:
            size = planned if needed <= planned else int(needed * growth)
            return min(size // _ALIGNMENT * _ALIGNMENT + _ALIGNMENT, self._gpu.largest_buffer)

        up_bytes = capacity(planned_up, trip.up.nbytes)
        down_bytes = capacity(planned_down, trip.down.nbytes)
        up, down = self._gpu.staging(up_bytes, True), self._gpu.staging(down_bytes, False)
        self._planned = up_bytes - _ALIGNMENT, down_bytes - _ALIGNMENT
        up.request()
        return _Buffers(up, down)


def fill(up: Staging, layout: StagingLayout, arrays: Sequence[np.ndarray[Any, Any]]) -> None:
    mapped = up.view()
    for array, offset in zip(arrays, layout.offsets):
        host_copy.copy(np.ndarray(array.shape, array.dtype, mapped, offset), array, up)
    up.release()


def copies(trip: RoundTrip, up: Staging, down: Staging) -> tuple[list[Copy], list[Copy]]:
    before = [(up.buffer, offset, buffer, 0, size) for buffer, offset, size in trip.up.pieces]
    after = [(buffer, 0, down.buffer, offset, size) for buffer, offset, size in trip.down.pieces]
    return before, after
