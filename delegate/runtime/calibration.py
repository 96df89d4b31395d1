"""Counts a GPU's cores and finds its arithmetic speed, in a fraction of a second.

WebGPU reports neither. One workgroup of multiply-adds fills one core, so as many workgroups as
there are cores take the time of one, and one more takes twice that.
"""

from __future__ import annotations

import bisect
import os
import statistics
import struct
import time
from collections.abc import Callable
from typing import NamedTuple

from delegate.runtime.backends.interface import Command, Gpu, Source
from delegate.shaders.render import render

_THREADS, _CHAINS, _UNROLLED = 256, 8, 8
_FLOPS_PER_ITERATION = 2 * _THREADS * _CHAINS * _UNROLLED
_GROUP_SECONDS = 0.0015  # long beside a submit's overhead
_MOST_ITERATIONS = 32768  # within llvmpipe's budget for loops
_MOST_GROUPS = 16384
_WAVES = 12  # of the run that measures throughput
_SECOND_WAVE = 1.5  # the time, over one workgroup's, from which a core has had two
_AGREEMENT = 0.85
_STEADY = 1.25  # one workgroup's usual time over its least, on a GPU with no other work
_TRIES = 3


class Calibration(NamedTuple):
    cores: int
    peak_flops: float
    is_confirmed: bool  # whether the times were steady and agreed, which other work prevents


def calibrate(gpu: Gpu) -> Calibration:
    probe, iterations = _Probe(gpu), 16
    probe.seconds(1, 0)  # some drivers compile at the first dispatch
    overhead = min(probe.seconds(1, 0) for _ in range(_TRIES))

    def seconds(groups: int) -> float:
        return max(probe.seconds(groups, iterations) - overhead, 1e-6)

    for _ in range(2):  # the first round also raises the GPU's clock
        while iterations < _MOST_ITERATIONS and (taken := seconds(1)) < 0.7 * _GROUP_SECONDS:
            wanted = iterations * min(_GROUP_SECONDS / taken, 8)
            iterations = min(int(wanted), _MOST_ITERATIONS)
        groups_per_second = _throughput(seconds)
    peak_flops = groups_per_second * iterations * _FLOPS_PER_ITERATION
    if gpu.adapter.kind == "CPU":
        return Calibration(os.cpu_count() or 1, peak_flops, True)
    cores, is_confirmed = count_cores(seconds, groups_per_second)
    return Calibration(cores, peak_flops, is_confirmed)


def count_cores(seconds: Callable[[int], float], groups_per_second: float) -> tuple[int, bool]:
    """The most workgroups that run in one wave, and whether the throughput bears that out.

    `seconds` times a dispatch of so many workgroups.
    """
    singles: list[float] = []

    def takes_two_waves(groups: int) -> bool:
        # One workgroup is timed beside each try, since clocks drift.
        many, one = zip(*((seconds(groups), seconds(1)) for _ in range(_TRIES)))
        singles.extend(one)
        return min(many) > _SECOND_WAVE * min(one)

    by_throughput = max(1, round(groups_per_second * min(seconds(1) for _ in range(_TRIES))))
    by_waves = bisect.bisect(range(1, 2 * by_throughput + 1), False, key=takes_two_waves)
    # An uneven spread of workgroups only ever lowers a count.
    cores = by_waves if by_waves >= _AGREEMENT * by_throughput else by_throughput
    # Waiting for another process's turn to end can mislead both counts alike.
    is_steady = statistics.median(singles) <= _STEADY * min(singles)
    return cores, is_steady and _AGREEMENT <= by_waves / by_throughput <= 1 / _AGREEMENT


def _throughput(seconds: Callable[[int], float]) -> float:
    """Workgroups a second, with every core busy."""
    groups, one = 16, min(seconds(1) for _ in range(_TRIES))
    while (taken := seconds(groups)) < _WAVES * one and groups < _MOST_GROUPS:
        groups = min(int(groups * min(1.25 * _WAVES * one / taken, 8)), _MOST_GROUPS)
    return groups / min(taken, seconds(groups))


class _Probe:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        code = render("calibration", threads=_THREADS, chains=_CHAINS, unrolled=_UNROLLED)
        (self._pipeline,) = gpu.pipelines([Source(code, ("storage", "uniform"))])
        self._buffers = gpu.buffer(16), gpu.buffer(16, "UNIFORM|COPY_DST")
        self._group = gpu.bind(self._pipeline, [(buffer, 0, 16) for buffer in self._buffers])

    def seconds(self, groups: int, iterations: int) -> float:
        gpu = self._gpu
        gpu.write(self._buffers[1], memoryview(struct.pack("<Iff", iterations, 1e-9, 0.2)))
        recording = gpu.record([], [Command(self._pipeline, self._group, groups, 1)], [])
        start = time.perf_counter()
        gpu.submit(recording)
        gpu.wait()
        return time.perf_counter() - start
