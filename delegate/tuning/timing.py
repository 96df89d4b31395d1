"""Times the candidates of one layer, each by itself."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from delegate.compiler.ir.plan import Dispatch
from delegate.ops.ir.sizes import highest
from delegate.program import Program
from delegate.runtime.backends.interface import Buffer, Command
from delegate.runtime.memory import Allocation
from delegate.selftest.cases import candidates, is_split, route_of

_CACHE_BYTES = 120_000_000  # more than any GPU's last cache holds
_LEAST_ROTATED_BYTES, _MOST_COPIES = 100_000, 60
_PASS_SECONDS, _MOST_REPEATS = 0.002, 10


class Sample(NamedTuple):
    route: str
    case: str
    split: bool
    cores: int
    groups: int
    steps: int
    nanoseconds: float


class Stopwatch:
    """For a program of `Layer.every_candidate`. A weight rotates through more copies than the
    cache holds, as a model's layers do."""

    def __init__(self, program: Program, case: str) -> None:
        executor = program._executor("forward")
        self.candidates = candidates(executor.plan)
        self._case, self._workspace = case, executor.workspace
        self._device = program._open().device
        self._rotations: list[tuple[Allocation, Iterator[Buffer]]] | None = None

    def compile(self, dispatches: Sequence[Dispatch]) -> None:
        self._workspace.linker.compile(dispatches)

    def sample(self, dispatch: Dispatch) -> Sample:
        gpu, linker, launch = self._device.gpu, self._workspace.linker, dispatch.launch
        self.compile([dispatch])
        gpu.write(linker.parameters, linker.parameter_image([dispatch])([0]).data)
        (first,) = gpu.time([self._commands(dispatch, 1)])
        repeats = min(1 + int(_PASS_SECONDS / max(first, 1e-6)), _MOST_REPEATS)
        seconds = min(gpu.time([self._commands(dispatch, repeats)])[0] for _ in range(2)) / repeats
        assert launch.work is not None
        sizes = self._device.caps.cores, highest(launch.groups), highest(launch.work.steps)
        taken = max(seconds * 1e9, 1)
        return Sample(route_of(dispatch), self._case, is_split(dispatch), *sizes, taken)

    def _commands(self, dispatch: Dispatch, repeats: int) -> list[Command]:
        linker, commands = self._workspace.linker, []
        if self._rotations is None:
            self._rotations = list(self._filled(dispatch))
        for _ in range(repeats):
            for memory, rotation in self._rotations:
                memory.buffers[0] = next(rotation)
            linker.forget_buffers()
            commands += linker.commands([dispatch], [highest(dispatch.launch.groups)])
        return commands

    def _filled(self, dispatch: Dispatch) -> Iterator[tuple[Allocation, Iterator[Buffer]]]:
        """Fills the operands with noise, since zeros draw less power, and copies the weights."""
        gpu = self._device.gpu
        for storage in dispatch.reads:
            memory = self._workspace[storage]
            noise: Any = np.random.default_rng(0).standard_normal(1 << 16)
            memory.write(
                np.resize(noise.astype(storage.dtype.numpy).view("u1"), memory.nbytes).data
            )
            if storage.is_lasting and memory.nbytes > _LEAST_ROTATED_BYTES:
                first = memory.buffers[0]
                count = min(_MOST_COPIES, 1 + _CACHE_BYTES // first.nbytes)
                copies = [gpu.buffer(first.nbytes) for _ in range(count)]
                gpu.submit(gpu.record([(first, 0, c, 0, first.nbytes) for c in copies], [], []))
                yield memory, itertools.cycle(copies)
