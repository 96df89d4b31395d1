"""Runs one segment of a plan: resizes it, and takes its tensors to the GPU and back."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from delegate.compiler.ir.expressions import Load, Storage
from delegate.compiler.ir.host import count_iterations
from delegate.compiler.ir.plan import Segment
from delegate.ops.ir.evaluation import evaluator
from delegate.runtime.backends.interface import Copy, OutOfMemory
from delegate.runtime.io_binding import IoBinding
from delegate.runtime.linker import FAILURE_BYTES, ParameterImage, error_for
from delegate.runtime.pacing import Pacer
from delegate.runtime.profile import Profile, describe
from delegate.runtime.resize import Resizer, Sizes, unrolled
from delegate.runtime.shared import Shared
from delegate.runtime.tensors import GpuTensor
from delegate.runtime.transfer import RoundTrip, StagingLayout, Transfer, download_layout
from delegate.runtime.workload import Submitter, Workload
from delegate.runtime.workspace import Workspace
from delegate.schema.errors import DeviceError, InputError

_KEPT_SHAPES = 64
_MOST_PLANNED_STAGING = 256 << 20
_PARAMETER_ROOM = 1 << 16
_LARGEST_READBACK = 1 << 12  # bytes; a smaller output that stays on the GPU is also read back


class _Placement(NamedTuple):
    """Which of a stage's tensors do not pass through the host."""

    given: tuple[int, ...] = ()  # positions among the uploads
    kept: tuple[int, ...] = ()  # positions among the results
    waits: bool = True


_ON_HOST = _Placement()


class _Resized(NamedTuple):
    sizes: Sizes
    placement: _Placement
    trip: RoundTrip
    image: ParameterImage
    parameters: np.ndarray[Any, Any]
    can_fail: bool
    generation: int
    readbacks: dict[int, int]  # for each kept result that is read back, its offset in the download


class Stage:
    def __init__(
        self,
        segment: Segment,
        uploads: list[Storage],
        workspace: Workspace,
        shared: Shared,
        advice: str,
    ) -> None:
        """`uploads` include those that earlier stages deferred. `advice` ends error messages."""
        self.segment, self.uploads = segment, uploads
        self._workspace, self._linker = workspace, workspace.linker
        self._shared, self._advice = shared, advice
        self._downloads = downloads_of(segment)
        written = [s for dispatch in segment.dispatches for s in dispatch.writes]
        self.writes_state = any(storage.role == "state" for storage in written)
        sized = list(dict.fromkeys(uploads + workspace.distinct_needs(written)))
        self._resizer = Resizer(shared.device, segment, sized)
        device, pacer = shared.device, Pacer(shared.device.peak_flops, segment.dispatches)
        self._submitter = Submitter(device, self._linker, shared.stamps, pacer, self.writes_state)
        self.transfer: Transfer | None = None  # None if there is nothing to do on the GPU
        if segment.dispatches or any(self._downloads):
            up, down = (self._planned_bytes(group) for group in (uploads, self._downloads))
            self.transfer = workspace.transfer(up + _PARAMETER_ROOM, down + FAILURE_BYTES)
        self.recent: dict[tuple[str, _Placement], _Resized] = {}
        self._last: _Resized | None = None  # the last resize that was computed in full

    def close(self) -> None:
        self.recent.clear()
        self._last = None

    def run(
        self,
        symbols: list[Any],
        arrays: dict[Storage | None, Any],
        profile: Profile | None,
        io: IoBinding | None,
    ) -> list[Any]:
        uploads = [*map(arrays.__getitem__, self.uploads)]
        placement = _ON_HOST if io is None else _placement(self, uploads, io)
        key = repr(symbols), placement  # repr tells -0.0 from 0.0
        resized = self.recent.get(key)
        if resized is None or resized.generation != self._linker.generation:
            if len(self.recent) >= _KEPT_SHAPES:
                del self.recent[next(iter(self.recent))]
            resized = self.recent[key] = self._resize_within_memory(symbols, placement)
        results = list(resized.sizes.results)
        wanted, positions = [], []
        for position, (value, load) in enumerate(self.segment.results):
            if not self._downloads[position]:
                if load is not None:
                    shape = results[position]
                    results[position] = _part_of(arrays[load.storage], load, shape, symbols)
            elif position not in placement.kept:
                wanted.append(np.empty(results[position], value.dtype.numpy))
                positions.append(position)
        if self.transfer is None:
            return results
        uploads.append(resized.parameters)
        sizes, timer = resized.sizes, None
        if sizes.iterations:
            count_iterations(sizes.iterations)
        if profile:
            timer = partial(describe, profile, [*unrolled(sizes.dispatches, sizes.runs)], symbols)
        if io is None:
            self._round_trip(self.transfer, resized, uploads, wanted, timer)
        else:
            trip = partial(self._round_trip, self.transfer, resized, wanted=wanted, timer=timer)
            self._run_with_gpu_tensors(resized, placement, uploads, results, io, trip)
        for position, array in zip(positions, wanted):
            results[position] = array
        return results

    def _round_trip(
        self,
        transfer: Transfer,
        resized: _Resized,
        uploads: list[Any],
        wanted: list[Any],
        timer: Callable[[list[float]], None] | None,
    ) -> None:
        if not resized.can_fail:
            transfer.run(resized.trip, uploads, wanted, timer)
            return
        wanted.append(np.empty(FAILURE_BYTES, np.uint8))
        with self._flag_cleared_on_error():
            transfer.run(resized.trip, uploads, wanted, timer)
            failure = self._linker.failure_in(wanted.pop(), 0, self._advice)
            if failure is not None:
                raise error_for(failure)

    @contextmanager
    def _flag_cleared_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # after an interrupt too, the flag may be set
            with suppress(DeviceError):
                self._linker.clear_failure()
            raise

    def _run_with_gpu_tensors(
        self,
        resized: _Resized,
        placement: _Placement,
        uploads: list[Any],
        results: list[Any],
        io: IoBinding,
        round_trip: Callable[[list[Any]], None],
    ) -> None:
        shared, gpu, trip = self._shared, self._shared.device.gpu, resized.trip
        before: list[Copy] = []
        after: list[Copy] = []
        for position in placement.given:
            before += io.copies_in(uploads[position], self._workspace[self.uploads[position]])
        for position, storage in enumerate(self._downloads):
            if storage and position in placement.kept:
                memory = self._workspace[storage]
                after += io.copies_out(position, results[position], memory, shared.buffer_cache)
        uploads = [x for position, x in enumerate(uploads) if position not in placement.given]
        if placement.waits:
            if before:
                gpu.submit(gpu.record(before, [], []))
            try:
                round_trip(uploads)
            except InputError:  # bad inputs are the likelier cause
                io.check_causes(self._advice)
                raise
            io.check_causes(self._advice)
            if placement.kept:
                gpu.submit(gpu.record([], [], after))
                io.deliver(results, None, {})
            return
        explain = None
        if resized.can_fail:
            after.append(self._linker.clearing)
            flag = trip.down.offsets[-1]
            explain = partial(self._linker.failure_in, offset=flag, advice=self._advice)
        with self._flag_cleared_on_error():
            future = shared.in_flight.submit(trip, uploads, before, after, explain)
        io.causes = shared.in_flight.watch(future, io.causes, self._advice)
        io.deliver(results, future, resized.readbacks)

    def _resize_within_memory(self, symbols: list[Any], placement: _Placement) -> _Resized:
        try:
            return self._resize(symbols, placement)
        except OutOfMemory:
            if self.segment is not self._workspace.first_segment:  # the pool holds its operands
                raise
        self._workspace.shrink()
        return self._resize(symbols, placement)

    def _resize(self, symbols: list[Any], placement: _Placement) -> _Resized:
        sizes, linker, last = self._resizer(symbols), self._linker, self._last
        is_current = last and (last.placement, last.generation) == (placement, linker.generation)
        if last and is_current and last.sizes is sizes:
            if not last.trip.workload.is_brief:  # attention's time grows with the position
                last = last._replace(
                    trip=replace(last.trip, workload=self._workload(sizes, symbols))
                )
            return last._replace(parameters=last.image(symbols))
        nbytes = {
            s: -(-n * s.dtype.bits // 8) for s, n in zip(self._resizer.storages, sizes.counts)
        }
        self._workspace.make_room(nbytes)
        linker.compile(sizes.dispatches)
        image = linker.parameter_image(sizes.dispatches)
        parameters = image(symbols)
        can_fail = linker.can_fail(sizes.dispatches)
        up, down, readbacks = StagingLayout(), download_layout(), {}
        for position, upload in enumerate(self.uploads):
            if position not in placement.given:
                up.add(self._workspace[upload], nbytes[upload])
        up.add_buffer(linker.parameters, len(parameters))
        for position, storage in enumerate(self._downloads):
            if storage is None:
                continue
            dtype = self.segment.results[position][0].dtype
            size = math.prod(sizes.results[position]) * dtype.numpy.itemsize
            if position in placement.kept:
                if placement.waits or size > _LARGEST_READBACK:
                    continue
                readbacks[position] = down.nbytes
            down.add(self._workspace[storage], size)
        if can_fail:
            down.add_buffer(linker.failure, FAILURE_BYTES)
        trip = RoundTrip(up, self._workload(sizes, symbols), down)
        if self.transfer and placement.waits:  # now, while a lack of memory can still be mended
            with self._workspace.pool.needs_reported(nbytes):
                self.transfer.reserve(trip)
        self._last = _Resized(
            sizes, placement, trip, image, parameters, can_fail, linker.generation, readbacks
        )
        return self._last

    def _workload(self, sizes: Sizes, symbols: list[Any]) -> Workload:
        return Workload(self._submitter, sizes.dispatches, sizes.groups, sizes.runs, symbols)

    def _planned_bytes(self, storages: Sequence[Storage | None]) -> int:
        evaluate = evaluator([storage.nbytes + 64 for storage in storages if storage])
        total: int = sum(evaluate(self._workspace.planning_values))
        return total if total <= _MOST_PLANNED_STAGING else 0


def _placement(stage: Stage, uploads: list[Any], io: IoBinding) -> _Placement:
    given = tuple(i for i, upload in enumerate(uploads) if type(upload) is GpuTensor)
    if stage.segment.host is not None:
        return _Placement(given)
    from_host = sum(upload.nbytes for upload in uploads if type(upload) is not GpuTensor)
    return _Placement(given, io.kept, io.waits or from_host > io.most_queued_bytes)


def downloads_of(segment: Segment) -> list[Storage | None]:
    """Each result's storage; None if the host has it, as when it reads part of an input."""
    found = [load.storage if load else None for _, load in segment.results]
    return [None if s and s.role == "input" and segment.host else s for s in found]


def _part_of(array: Any, load: Load, shape: tuple[int, ...], symbols: list[Any]) -> Any:
    array = np.asarray(array)  # it may be on the GPU
    if array.size == math.prod(shape) == 1:  # the fast path for a decoding position
        return array.reshape(shape).copy()
    numbers = [load.layout.offset, *(runs[0][1] if runs else 0 for runs in load.layout.dims)]
    offset, *strides = evaluator(numbers)(symbols)
    flat = np.ascontiguousarray(array).reshape(-1)[offset:]
    strides = [stride * flat.itemsize for stride in strides]
    return np.lib.stride_tricks.as_strided(flat, shape, strides, writeable=False).copy()
