"""Submits a call's commands: at once, or in parts that each end before a watchdog would act."""

from __future__ import annotations

import math
import struct
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from delegate.compiler.codegen.shader import MOST_GROUPS_PER_AXIS
from delegate.compiler.ir.plan import Dispatch
from delegate.runtime.backends.interface import Buffer, Command, Copy, Recording
from delegate.runtime.devices import Device
from delegate.runtime.linker import Linker
from delegate.runtime.pacing import SUBMIT_SECONDS, Pace, Pacer, seconds_of
from delegate.runtime.resize import Run, unrolled
from delegate.runtime.stamps import Stamps
from delegate.schema.errors import DeviceError

_BRIEF_SECONDS = SUBMIT_SECONDS / 4
_LOOP_PART = 128  # commands; the GPU runs one part of a loop while the next is recorded
_MOST_QUEUED_SECONDS = 2.0  # of a call that does not wait for its results


class Submitter(NamedTuple):
    """What the workloads of one segment have in common."""

    device: Device
    linker: Linker
    stamps: Stamps
    pacer: Pacer
    writes_state: bool = False


class _Position(NamedTuple):
    """A place in a call's commands, with its loops unrolled."""

    command: int = 0
    group: int = 0  # within a dispatch that is being sliced


@dataclass
class _Part:
    """One submit: whole dispatches, or a slice of the workgroups of one."""

    start: _Position
    end: _Position
    commands: list[Command] = field(default_factory=list)
    efforts: dict[Pace, float] = field(default_factory=lambda: defaultdict(float))
    seconds: float = 0.0


class Workload:
    """A segment's commands at one set of sizes, with an estimate of their time."""

    def __init__(
        self,
        submitter: Submitter,
        dispatches: list[Dispatch],
        groups: list[int],
        runs: list[Run],
        symbols: Sequence[Any],
    ) -> None:
        self._submitter, self._dispatches, self._groups = submitter, dispatches, groups
        self._gpu, self._pacer = submitter.device.gpu, submitter.pacer
        self.commands, self.runs = submitter.linker.commands(dispatches, groups), runs
        self._efforts = self._pacer.efforts(dispatches, symbols)
        self._estimate = -1, 0.0  # with the pacer's generation

    def __eq__(self, other: Any) -> bool:
        return self is other or (self.commands, self.runs) == (other.commands, other.runs)

    @property
    def length(self) -> int:
        return len(self.commands) + sum(length * (times - 1) for length, times in self.runs)

    @property
    def seconds(self) -> float:
        if self._estimate[0] != self._pacer.generation:
            each = (p.count * e.times * seconds_of(p, e) for p, e in self._efforts.items())
            self._estimate = self._pacer.generation, sum(each)
        return self._estimate[1]

    @property
    def is_brief(self) -> bool:
        """Whether it is far from any watchdog's limit."""
        return self.seconds < _BRIEF_SECONDS

    def took(self, seconds: float) -> None:
        """Learns from a call that went as one submit."""
        if (seconds > SUBMIT_SECONDS or not self.is_brief) and self._efforts:
            done = {p: p.count * e.times * e.amount for p, e in self._efforts.items()}
            self._pacer.learn(done, seconds)

    def record(
        self, before: Sequence[Copy], after: list[Copy], target: Buffer, is_queued: bool = False
    ) -> tuple[Recording, int]:
        """All of it as one submit, and the stamp that it will copy to `target`."""
        stamps = self._submitter.stamps
        commands = [*unrolled(self.commands, self.runs)] if self.runs else self.commands
        stamp = stamps.new()
        after = after + stamps.passed_on(stamp, 0, target)
        return self._gpu.record(before, commands, after, is_queued), stamp

    def submit(
        self,
        before: Sequence[Copy],
        after: list[Copy],
        target: Buffer,
        waits: bool,
        is_queued: bool = False,
    ) -> int:
        """Returns the stamp that `target` will get. If the caller `waits` for the results anyway,
        one part is queued at a time, so that an interrupt leaves little work behind."""
        if not self.runs and self.seconds <= SUBMIT_SECONDS:
            recording, stamp = self.record(before, after, target, is_queued)
            self._gpu.submit(recording)
            return stamp
        call = _CallInParts(self, before, after, target)
        try:
            call.finish(0 if waits else _MOST_QUEUED_SECONDS)
        except DeviceError:
            raise
        except BaseException:  # an interrupt must not leave the state half updated
            # A loop may be very long, so it is finished only if it has to be.
            if self._submitter.writes_state and (call.wrote_state if self.runs else call.submits):
                call.finish(None)
            raise
        return call.stamp

    def time(self) -> list[float]:
        """Runs each command in a pass of its own, and returns their GPU times."""
        order, position = self._order(), _Position()
        seconds = [0.0] * len(order)
        while position.command < len(order):
            part = self._part(order, position)
            with self._sliced(order, position):
                times = self._gpu.time([[command] for command in part.commands])
            for place, taken in enumerate(times, position.command):
                seconds[place] += taken
            self._pacer.learn(part.efforts, sum(times))
            position = part.end
        return seconds

    def _order(self) -> list[int]:
        return list(unrolled(range(len(self.commands)), self.runs))

    def _part(self, order: list[int], start: _Position) -> _Part:
        part, most = _Part(start, start), _LOOP_PART if self.runs else math.inf
        while part.end.command < len(order) and len(part.commands) < most:
            index = order[part.end.command]
            dispatch, command = self._dispatches[index], self.commands[index]
            pace = self._pacer.pace_of[dispatch]
            effort = self._efforts[pace]
            seconds = seconds_of(pace, effort)
            if part.commands and part.seconds + seconds > SUBMIT_SECONDS:
                break
            is_too_long = start.group or seconds > SUBMIT_SECONDS
            if is_too_long and self._submitter.linker.first_group_at(dispatch) is not None:
                groups = self._groups[index]
                count = max(
                    int(groups * SUBMIT_SECONDS / seconds), self._submitter.device.caps.cores
                )
                count = min(count, groups - start.group, MOST_GROUPS_PER_AXIS)
                done, share = start.group + count, count / groups
                end = _Position(start.command + done // groups, done % groups)
                sliced = command._replace(x=count, y=1)
                return _Part(start, end, [sliced], {pace: effort.amount * share}, seconds * share)
            part.commands.append(command)
            part.efforts[pace] += effort.amount
            part.seconds += seconds
            part.end = _Position(part.end.command + 1)
        return part

    @contextmanager
    def _sliced(self, order: list[int], start: _Position) -> Iterator[None]:
        """Within this context, the dispatch at `start` begins at that position's workgroup."""
        if not start.group:
            yield
            return
        linker = self._submitter.linker
        offset = linker.first_group_at(self._dispatches[order[start.command]])
        assert offset is not None
        try:
            self._gpu.write(linker.parameters, memoryview(struct.pack("<I", start.group)), offset)
            yield
        finally:  # other dispatches may share these parameters
            self._gpu.write(linker.parameters, memoryview(bytes(4)), offset)


class _CallInParts:
    """Submits a workload part by part. Each part is cut by what the earlier ones have taught."""

    def __init__(
        self, workload: Workload, before: Sequence[Copy], after: list[Copy], target: Buffer
    ) -> None:
        self._workload, self._before, self._after, self._target = workload, before, after, target
        self._order, self._position = workload._order(), _Position()
        self.stamp, self.submits = workload._submitter.stamps.new(), 0

    @property
    def wrote_state(self) -> bool:
        begun = set(self._order[: self._position.command + bool(self._position.group)])
        return any(s.role == "state" for i in begun for s in self._workload._dispatches[i].writes)

    def finish(self, most_queued_seconds: float | None) -> None:
        """Submits what is left. Unless the limit is None, it also waits to time new kernels."""
        workload = self._workload
        queued: dict[Pace, float] = defaultdict(float)
        seconds, start = 0.0, time.perf_counter()
        while not self.submits or self._position.command < len(self._order):
            part = workload._part(self._order, self._position)
            self._submit(part)
            seconds += part.seconds
            for pace, effort in part.efforts.items():
                queued[pace] += effort
            # Waiting for each short part of a loop would leave the GPU idle.
            is_short = workload.runs and seconds < SUBMIT_SECONDS / 2
            if most_queued_seconds is None or is_short:
                continue
            if seconds > most_queued_seconds or not all(pace.is_measured for pace in queued):
                workload._gpu.wait()
                workload._pacer.learn(queued, time.perf_counter() - start)
                queued.clear()
                seconds, start = 0.0, time.perf_counter()

    def _submit(self, part: _Part) -> None:
        workload, is_last = self._workload, part.end.command == len(self._order)
        target = self._target if is_last else None
        stamping = workload._submitter.stamps.passed_on(self.stamp, self.submits, target)
        before = () if self.submits else self._before
        recording = workload._gpu.record(before, part.commands, self._after * is_last + stamping)
        with workload._sliced(self._order, part.start):
            self._position, self.submits = part.end, self.submits + 1
            workload._gpu.submit(recording)
