"""Where a call's GPU time goes."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from delegate.compiler.ir.plan import Dispatch
from delegate.ops.ir.evaluation import evaluator
from delegate.schema.atomic import write_atomically


@dataclass(frozen=True)
class DispatchProfile:
    ops: tuple[str, ...]  # the ops whose work it does, the main one first
    route: str
    shapes: tuple[tuple[int, ...], ...]  # of its operands and results, as the kernel sees them
    seconds: float
    flops: int
    bytes: int  # the size of the tensors that it reads and writes

    @property
    def flops_per_second(self) -> float:
        return self.flops / self.seconds if self.seconds else 0.0

    @property
    def bytes_per_second(self) -> float:
        return self.bytes / self.seconds if self.seconds else 0.0


@dataclass
class Profile:
    """The dispatches of one call, in order. Printing it gives a table."""

    dispatches: list[DispatchProfile] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return sum(dispatch.seconds for dispatch in self.dispatches)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a Chrome trace, which Perfetto opens. Dispatches are laid end to end."""
        events, start = [], 0.0
        for dispatch in self.dispatches:
            micros = dispatch.seconds * 1e6
            event = {"name": dispatch.ops[0], "cat": dispatch.route, "ph": "X", "pid": 0, "tid": 0}
            events.append({**event, "ts": start, "dur": micros, "args": asdict(dispatch)})
            start += micros
        write_atomically(path, [json.dumps({"traceEvents": events}).encode()])

    def __str__(self) -> str:
        lines = [f"{'µs':>9} {'TFLOP/s':>8} {'GB/s':>7}  {'route':<28} ops"]
        for d in self.dispatches:
            rates = f"{d.flops_per_second / 1e12:8.2f} {d.bytes_per_second / 1e9:7.0f}"
            lines.append(f"{d.seconds * 1e6:9.1f} {rates}  {d.route:<28} {', '.join(d.ops)}")
        lines.append(f"{self.seconds * 1e6:9.1f} in {len(self.dispatches)} dispatches")
        return "\n".join(lines)


def describe(
    profile: Profile, dispatches: Sequence[Dispatch], symbols: list[Any], seconds: list[float]
) -> None:
    """Adds a segment's timed dispatches to `profile`."""
    for dispatch, time in zip(dispatches, seconds):
        nbytes = sum(storage.nbytes for storage in dispatch.reads + dispatch.writes)
        flops, moved = evaluator([dispatch.launch.flops, nbytes])(symbols)
        shapes = tuple(tuple(evaluator(port.shape)(symbols)) for port in dispatch.ports.values())
        route = dispatch.launch.route
        profile.dispatches.append(
            DispatchProfile(tuple(dispatch.ops), route, shapes, time, flops, moved)
        )
