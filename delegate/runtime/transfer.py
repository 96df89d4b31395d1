"""One submit, from host arrays to host arrays, through staging buffers that are kept."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from delegate.runtime import host_copy
from delegate.runtime.backends.interface import (
    Buffer,
    Command,
    Copy,
    Fence,
    Gpu,
    Recording,
    Staging,
)
from delegate.runtime.memory import Allocation
from delegate.runtime.resize import Run, unrolled

_ALIGNMENT = 64
_COMMANDS_PER_PART = 128
_PARTS_IN_FLIGHT = 8
_MOST_AHEAD = 4096  # commands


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


@dataclass
class RoundTrip:
    up: StagingLayout
    commands: list[Command]
    down: StagingLayout
    runs: list[Run]

    @property
    def length(self) -> int:
        return len(self.commands) + sum(length * (times - 1) for length, times in self.runs)

    def submit(self, gpu: Gpu, before: Sequence[Copy], after: Sequence[Copy]) -> None:
        """Submits the commands. Loops go in parts, so the GPU runs one while the next is
        recorded."""
        if not self.runs:
            gpu.submit(gpu.record(before, self.commands, after))
            return
        commands, fences = unrolled(self.commands, self.runs), deque[Fence | None]()
        while len(part := list(islice(commands, _COMMANDS_PER_PART))) == _COMMANDS_PER_PART:
            gpu.submit(gpu.record(before, part, []))
            fences.append(gpu.fence())
            before = []
            if len(fences) > _PARTS_IN_FLIGHT:
                gpu.wait(fences.popleft())
        gpu.submit(gpu.record(before, part, after))

    def time(self, gpu: Gpu) -> list[float]:
        return gpu.time([[command] for command in unrolled(self.commands, self.runs)])


class Transfer:
    def __init__(self, gpu: Gpu, up_bytes: int, down_bytes: int) -> None:
        self._gpu = gpu
        self._planned = up_bytes, down_bytes
        self._staging: tuple[Staging, Staging] | None = None
        self._ahead: tuple[RoundTrip, Recording] | None = None
        self._last: RoundTrip | None = None

    def forget(self) -> None:
        """Drops what was recorded ahead; call this before destroying a buffer that it uses."""
        self._ahead = self._last = None

    def close(self) -> None:
        self._ahead = self._last = self._staging = None

    def run(
        self,
        trip: RoundTrip,
        arrays: Sequence[np.ndarray[Any, Any]],
        results: Sequence[np.ndarray[Any, Any]],
        timer: Callable[[list[float]], None] | None = None,
    ) -> None:
        """Uploads `arrays`, runs the commands, and fills `results`."""
        gpu = self._gpu
        # The kept buffers are put back only on success, since an interrupt may leave one mapped.
        staging, ahead, self._staging, self._ahead = self._staging, self._ahead, None, None
        if (
            not staging
            or trip.up.nbytes > staging[0].buffer.nbytes
            or trip.down.nbytes > staging[1].buffer.nbytes
        ):
            if max(trip.up.nbytes, trip.down.nbytes) > gpu.largest_buffer:
                self._run_in_pieces(trip, arrays, results, timer)
                return
            staging, ahead = self._allocate(trip), None
        up, down = staging
        fill(up, trip.up, arrays)
        if timer is not None:
            before, after = copies(trip, up, down)
            gpu.submit(gpu.record(before, [], []))
            timer(trip.time(gpu))
            gpu.submit(gpu.record([], [], after))
        elif ahead and (ahead[0] is trip or ahead[0] == trip):
            gpu.submit(ahead[1])
        else:
            trip.submit(gpu, *copies(trip, up, down))
        down.request()
        up.request()
        # Record the next call's commands while the GPU works. A loop is recorded whole only if the
        # same call has just repeated, and it is not very long.
        ahead, is_repeated, self._last = None, self._last is trip, trip
        if gpu.can_discard and (not trip.runs or (is_repeated and trip.length <= _MOST_AHEAD)):
            before, after = copies(trip, up, down)
            commands = [*unrolled(trip.commands, trip.runs)] if trip.runs else trip.commands
            ahead = trip, gpu.record(before, commands, after)
        for result in results:
            host_copy.touch_pages(result)
        mapped = down.view()
        for result, offset in zip(results, trip.down.offsets):
            host_copy.copy(result, np.ndarray(result.shape, result.dtype, mapped, offset), down)
        down.release()
        self._staging, self._ahead = staging, ahead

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
            timer(trip.time(gpu))
        else:
            trip.submit(gpu, [], [])
        for buffer, offset, size in trip.down.pieces:
            image[offset : offset + size] = gpu.read(buffer, 0, size)
        for result, offset in zip(results, trip.down.offsets):
            result[...] = np.ndarray(result.shape, result.dtype, image, offset)

    def _allocate(self, trip: RoundTrip) -> tuple[Staging, Staging]:
        def capacity(planned: int, needed: int) -> int:
            size = planned if needed <= planned else needed * 3 // 2
            return min(size // _ALIGNMENT * _ALIGNMENT + _ALIGNMENT, self._gpu.largest_buffer)

        up_bytes = capacity(self._planned[0], trip.up.nbytes)
        down_bytes = capacity(self._planned[1], trip.down.nbytes)
        self._planned = up_bytes - _ALIGNMENT, down_bytes - _ALIGNMENT
        up, down = self._gpu.staging(up_bytes, True), self._gpu.staging(down_bytes, False)
        up.request()
        return up, down


def fill(
    up: Staging,
    layout: StagingLayout,
    arrays: Sequence[np.ndarray[Any, Any]],
    last_use: Fence | None = None,
) -> None:
    mapped = up.view(last_use)
    for array, offset in zip(arrays, layout.offsets):
        host_copy.copy(np.ndarray(array.shape, array.dtype, mapped, offset), array, up)
    up.release()


def copies(trip: RoundTrip, up: Staging, down: Staging) -> tuple[list[Copy], list[Copy]]:
    before = [(up.buffer, offset, buffer, 0, size) for buffer, offset, size in trip.up.pieces]
    after = [(buffer, 0, down.buffer, offset, size) for buffer, offset, size in trip.down.pieces]
    return before, after
