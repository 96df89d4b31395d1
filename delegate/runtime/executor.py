"""Runs one method's plan: binds the inputs, resizes, and takes each segment to the GPU and back."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from random import Random
from typing import Any, NamedTuple

import numpy as np

from delegate.compiler.ir.expressions import Load, Storage
from delegate.compiler.ir.host import Branch, HostOp, Loop, count_iterations
from delegate.compiler.ir.plan import Plan, Segment
from delegate.compiler.ir.trace import Trace
from delegate.compiler.passes.rewrite import Canonical
from delegate.compiler.pipeline import make_plan
from delegate.ops.ir.evaluation import evaluator
from delegate.ops.ir.sizes import highest
from delegate.runtime import fallback
from delegate.runtime.backends.wgpu import Copy
from delegate.runtime.constants import compute_constants
from delegate.runtime.devices import Device
from delegate.runtime.in_flight import Backlog
from delegate.runtime.inputs import Binder
from delegate.runtime.io_binding import Handover, OnGpu
from delegate.runtime.linker import FAILURE_BYTES, Linker, ParameterImage
from delegate.runtime.memory import Block, Pool, Residents
from delegate.runtime.profile import Profile, describe
from delegate.runtime.resize import Resizer, Sizes, unrolled
from delegate.runtime.tensors import GpuTensor, Spares
from delegate.runtime.transfer import Cargo, Transfer, Trip
from delegate.schema.errors import DelegateError, DeviceError, InputError

_KEPT_SHAPES = 64
_MOST_PLANNED_STAGING = 256 << 20
_PARAMETER_ROOM = 1 << 16
_LARGEST_ECHO = 1 << 12  # of an output that stays on the GPU, and is copied into the receipt too


class Shared:
    """What the methods of one program have in common."""

    def __init__(self, device: Device, custom_ops: Collection[str]) -> None:
        self.device = device
        self.custom_ops = custom_ops
        self.residents = Residents(device)
        self.constants: Canonical = {}
        self.seeds = Random()
        self.backlog = Backlog(device.gpu)
        self.spares = Spares()

    def executor(self, trace: Trace) -> Executor:
        return Executor(trace, self)

    def close(self) -> None:
        self.backlog.close()
        self.spares.close()
        self.residents.close()


class _Placement(NamedTuple):
    """Which of a stage's tensors do not pass through the host."""

    given: tuple[int, ...] = ()  # positions among the uploads
    kept: tuple[int, ...] = ()  # positions among the results
    waits: bool = True


_ON_HOST = _Placement()


class _Resized(NamedTuple):
    sizes: Sizes
    placement: _Placement
    trip: Trip
    image: ParameterImage
    parameters: np.ndarray[Any, Any]
    can_fail: bool
    generation: int
    echoes: dict[int, int]  # the position of a kept result: where it lies in the trip's download


@dataclass
class _Stage:
    """A segment, with what the executor keeps for it."""

    segment: Segment
    binder: Binder
    resizer: Resizer
    uploads: list[Storage]  # with those that earlier stages put off
    downloads: list[Storage | None]  # for each result; None if the host has it already
    transfer: Transfer | None  # None if there is nothing to do on the GPU
    host: Callable[..., Sequence[Any]] | None
    recent: dict[tuple[str, _Placement], _Resized] = field(default_factory=dict)
    last: _Resized | None = None  # the last one that was worked out in full

    @cached_property
    def writes_state(self) -> bool:
        return any(s.role == "state" for d in self.segment.dispatches for s in d.writes)


class Executor:
    def __init__(self, trace: Trace, shared: Shared) -> None:
        self._shared = shared
        self.plan: Plan = make_plan(trace, shared.device.caps, shared.constants)
        self._children: list[Executor] = []
        self._parts: dict[Storage, int] = {}
        segments = self.plan.segments
        used = {s for seg in segments for d in seg.dispatches for s in d.reads + d.writes}
        used.update(s for segment in segments for s in _downloads(segment) if s)
        lasting = [s for s in used if s.is_lasting]
        # The pool comes first: it refuses a method that cannot fit, before anything is computed.
        self.pool = Pool(shared.device, self.plan, sum(highest(s.nbytes) for s in lasting))
        compute_constants(self.plan, shared.residents, set(lasting))
        for storage in lasting:
            self._parts[storage] = len(shared.residents[storage].buffers)
        self._linker = Linker(shared.device, self._block, lambda s: self._parts.get(s, 1), True)
        self._stages = self._make_stages(used)
        self._reads_back = any(stage.transfer for stage in self._stages[:-1])
        self._advice = "; the state may have changed, so call reset()" if trace.states else ""

    def run(
        self, inputs: Sequence[Any], profile: Profile | None = None, on_gpu: OnGpu = False
    ) -> list[Any]:
        handover, backlog = None, self._shared.backlog
        if on_gpu is not False or GpuTensor in map(type, inputs):
            handover = Handover(self._shared.device, self.plan.trace, inputs, on_gpu)
        if backlog.unchecked:
            backlog.report(wait=handover is None or handover.waits or self._reads_back)
        tracing = self.plan.trace.tracing
        symbols = list(tracing.planning_values)
        if tracing.random_ops:
            symbols[0] = self._shared.seeds.getrandbits(31)
        arrays: dict[Storage | None, Any] = {}
        values = inputs
        advice = ""
        try:
            for stage in self._stages:
                arrays.update(zip(stage.segment.uploads, stage.binder.bind(values, symbols)))
                results = self._run_stage(stage, symbols, arrays, profile, handover)
                if stage.host is not None:
                    advice = self._advice if stage.writes_state else advice
                    values = stage.host(*results)
        except DelegateError as error:
            error.args = (str(error).removesuffix(advice) + advice,)
            raise
        return results

    def compile_every_route(self) -> None:
        self._linker.compile([d for segment in self.plan.segments for d in segment.dispatches])
        for child in self._children:
            child.compile_every_route()

    def close(self) -> None:
        for stage in self._stages:
            stage.recent.clear()
            stage.last = None
            if stage.transfer is not None:
                stage.transfer.close()
        for child in self._children:
            child.close()
        self._linker.close()
        self.pool.close()

    def _block(self, storage: Storage) -> Block:
        return (
            self.pool[storage] if storage in self.pool.slot_of else self._shared.residents[storage]
        )

    def _make_stages(self, used: set[Storage]) -> list[_Stage]:
        trace, device = self.plan.trace, self._shared.device
        slots, first_symbol = [(f"input '{name}'", value) for name, value in trace.inputs], 1
        stages: list[_Stage] = []
        uploads: list[Storage] = []
        for segment in self.plan.segments:
            uploads = uploads + [s for s in segment.uploads if s is not None and s in used]
            downloads = _downloads(segment)
            written = [s for dispatch in segment.dispatches for s in dispatch.writes]
            sized = list(dict.fromkeys(uploads + self._distinct_needs(written)))
            transfer = None
            if segment.dispatches or any(downloads):
                up, down = (self._planned_bytes(group) for group in (uploads, downloads))
                transfer = Transfer(device.gpu, up + _PARAMETER_ROOM, down + FAILURE_BYTES)
            binder, resizer = Binder(slots, first_symbol), Resizer(device, segment, sized)
            host = self._host_function(segment.host.call.function) if segment.host else None
            stages.append(_Stage(segment, binder, resizer, uploads, downloads, transfer, host))
            uploads = [] if transfer else uploads
            if segment.host is not None:
                call = segment.host.call
                slots = [(f"result {i} of {call.source}", r) for i, r in enumerate(call.results)]
                before = stages[-2].segment.host if len(stages) > 1 else None
                first_symbol = before.call.symbols_after if before else trace.input_symbols
        return stages

    def _distinct_needs(self, storages: list[Storage]) -> list[Storage]:
        """One storage for each demand that a resize may make of the pool."""
        part, slot_of = self._shared.device.caps.binding_bytes, self.pool.slot_of
        needs = {
            s if highest(s.nbytes) > part else (slot_of[s], s.nbytes): s
            for s in storages
            if s in slot_of
        }
        return list(needs.values())

    def _planned_bytes(self, storages: Sequence[Storage | None]) -> int:
        evaluate = evaluator([storage.nbytes + 64 for storage in storages if storage])
        total: int = sum(evaluate(self.plan.trace.tracing.planning_values))
        return total if total <= _MOST_PLANNED_STAGING else 0

    def _host_function(self, function: Any) -> Callable[..., Sequence[Any]]:
        if isinstance(function, Branch | Loop):
            children = [Executor(block, self._shared) for block in function.blocks]
            self._children += children
            return partial(function.run, [child.run for child in children])
        if not isinstance(function, HostOp):
            plain: Callable[..., Sequence[Any]] = function
            return plain
        in_torch = fallback.host_function(function.name, allowed=self._shared.custom_ops)
        return lambda *values: in_torch(function.arguments(values))

    def _run_stage(
        self,
        stage: _Stage,
        symbols: list[Any],
        arrays: dict[Storage | None, Any],
        profile: Profile | None,
        handover: Handover | None,
    ) -> list[Any]:
        uploads = [*map(arrays.__getitem__, stage.uploads)]
        placement = _ON_HOST if handover is None else _placement(stage, uploads, handover)
        key = repr(symbols), placement  # repr tells -0.0 from 0.0
        resized = stage.recent.get(key)
        if resized is None or resized.generation != self._linker.generation:
            if len(stage.recent) >= _KEPT_SHAPES:
                del stage.recent[next(iter(stage.recent))]
            resized = stage.recent[key] = self._resize(stage, symbols, placement)
        results = list(resized.sizes.results)
        wanted = []
        for position, (value, load) in enumerate(stage.segment.results):
            if not stage.downloads[position]:
                if load is not None:
                    shape = results[position]
                    results[position] = _part_of(arrays[load.storage], load, shape, symbols)
            elif position not in placement.kept:
                results[position] = np.empty(results[position], value.dtype.numpy)
                wanted.append(results[position])
        if stage.transfer is None:
            return results
        uploads.append(resized.parameters)
        sizes, timer = resized.sizes, None
        if sizes.iterations:
            count_iterations(sizes.iterations)
        if profile:
            timer = partial(describe, profile, [*unrolled(sizes.dispatches, sizes.runs)], symbols)
        if handover is None:
            self._round_trip(stage.transfer, resized, uploads, wanted, timer)
        else:
            trip = partial(self._round_trip, stage.transfer, resized, wanted=wanted, timer=timer)
            self._hand_over(stage, resized, placement, uploads, results, handover, trip)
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
        flag = np.empty(FAILURE_BYTES, np.uint8)
        with self._flag_cleared_on_error():
            transfer.run(resized.trip, uploads, [*wanted, flag], timer)
            failure = self._linker.failure_in(flag, 0, self._advice)
            if failure is not None:
                raise InputError(failure)

    @contextmanager
    def _flag_cleared_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # after an interrupt too, the flag may be set
            with suppress(DeviceError):
                self._linker.clear_failure()
            raise

    def _hand_over(
        self,
        stage: _Stage,
        resized: _Resized,
        placement: _Placement,
        uploads: list[Any],
        results: list[Any],
        handover: Handover,
        round_trip: Callable[[list[Any]], None],
    ) -> None:
        shared, gpu, trip = self._shared, self._shared.device.gpu, resized.trip
        before: list[Copy] = []
        after: list[Copy] = []
        for position in placement.given:
            before += handover.copies_in(uploads[position], self.pool[stage.uploads[position]])
        for position, storage in enumerate(stage.downloads):
            if storage and position in placement.kept:
                block = self._block(storage)
                after += handover.copies_out(position, results[position], block, shared.spares)
        uploads = [x for position, x in enumerate(uploads) if position not in placement.given]
        if placement.waits:
            if before:
                gpu.submit(gpu.record(before, [], []))
            try:
                round_trip(uploads)
            except InputError:  # bad inputs are the likelier cause
                handover.check_causes(self._advice)
                raise
            handover.check_causes(self._advice)
            if placement.kept:
                handover.deliver(results, gpu.submit(gpu.record([], [], after)), {})
            return
        explain = None
        if resized.can_fail:
            after.append(self._linker.clearing)
            flag = trip.down.offsets[-1]
            explain = partial(self._linker.failure_in, offset=flag, advice=self._advice)
        with self._flag_cleared_on_error():
            receipt = shared.backlog.submit(trip, uploads, before, after, explain)
        handover.causes = shared.backlog.watch(receipt, handover.causes, self._advice)
        echoes = {position: (receipt, offset) for position, offset in resized.echoes.items()}
        handover.deliver(results, receipt.submission, echoes)

    def _resize(self, stage: _Stage, symbols: list[Any], placement: _Placement) -> _Resized:
        sizes, linker, last = stage.resizer(symbols), self._linker, stage.last
        is_current = last and (last.placement, last.generation) == (placement, linker.generation)
        if last and is_current and last.sizes is sizes:
            return last._replace(parameters=last.image(symbols))
        nbytes = {
            s: -(-n * s.dtype.bits // 8) for s, n in zip(stage.resizer.storages, sizes.counts)
        }
        self._make_room(nbytes)
        linker.compile(sizes.dispatches)
        image = linker.parameter_image(sizes.dispatches)
        parameters = image(symbols)
        can_fail = linker.can_fail(sizes.dispatches)
        up, down, echoes = Cargo(), Cargo(), {}
        for position, upload in enumerate(stage.uploads):
            if position not in placement.given:
                up.add(self.pool[upload], nbytes[upload])
        up.add_buffer(linker.parameters, len(parameters))
        for position, storage in enumerate(stage.downloads):
            if storage is None:
                continue
            dtype = stage.segment.results[position][0].dtype
            size = math.prod(sizes.results[position]) * dtype.numpy.itemsize
            if position in placement.kept:
                if placement.waits or size > _LARGEST_ECHO:
                    continue
                echoes[position] = down.nbytes
            down.add(self._block(storage), size)
        if can_fail:
            down.add_buffer(linker.failure, FAILURE_BYTES)
        trip = Trip(up, linker.commands(sizes.dispatches, sizes.groups), down, sizes.runs)
        stage.last = _Resized(
            sizes, placement, trip, image, parameters, can_fail, linker.generation, echoes
        )
        return stage.last

    def _make_room(self, nbytes: dict[Storage, int]) -> None:
        pool, part = self.pool, self._shared.device.caps.binding_bytes
        has_room = False
        for storage, needed in nbytes.items():
            slot = pool.slot_of[storage]
            if needed > pool.blocks[slot].nbytes:
                if not has_room:
                    has_room = True
                    pool.check_growth(nbytes)
                for stage in self._stages:
                    if stage.transfer is not None:
                        stage.transfer.forget()
                self._linker.forget_buffers()
                pool.grow(slot, needed)
            if needed > part * self._parts.get(storage, 1):
                self._linker.forget_shaders()
                self._parts[storage] = -(-needed // part)


def _placement(stage: _Stage, uploads: list[Any], handover: Handover) -> _Placement:
    given = tuple(i for i, upload in enumerate(uploads) if type(upload) is GpuTensor)
    if stage.host is not None:
        return _Placement(given)
    from_host = sum(upload.nbytes for upload in uploads if type(upload) is not GpuTensor)
    return _Placement(
        given, handover.kept, handover.waits or from_host > handover.most_queued_bytes
    )


def _downloads(segment: Segment) -> list[Storage | None]:
    """A host call takes parts of the caller's inputs from the caller's own arrays."""
    found = [load.storage if load else None for _, load in segment.results]
    return [None if s and s.role == "input" and segment.host else s for s in found]


def _part_of(array: Any, load: Load, shape: tuple[int, ...], symbols: list[Any]) -> Any:
    array = np.asarray(array)  # it may be on the GPU
    if array.size == math.prod(shape) == 1:  # a position, on every call
        return array.reshape(shape).copy()
    numbers = [load.layout.offset, *(runs[0][1] if runs else 0 for runs in load.layout.dims)]
    offset, *strides = evaluator(numbers)(symbols)
    flat = np.ascontiguousarray(array).reshape(-1)[offset:]
    strides = [stride * flat.itemsize for stride in strides]
    return np.lib.stride_tricks.as_strided(flat, shape, strides, writeable=False).copy()
