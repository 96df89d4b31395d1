"""Times every route over many shapes, and fits the cost model's reference table to this GPU.

python benchmarks/tune.py [--only PATTERN] [--samples FILE]

It rewrites ops/kernels/tuning/reference.json, for the routes that this device and backend have.
"""

import argparse
import itertools
import json
import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import hold_clocks
from taking_turns import alone, in_processes
from tuning_cases import CASES

from delegate import Program
from delegate.compiler.ir.plan import Dispatch
from delegate.ops.ir.caps import Caps, Cost
from delegate.ops.kernels.tuning import costs

_CACHE_BYTES = 120_000_000
_LAUNCH_NANOSECONDS = 2000  # the same for every route, so no part of the choice
_MOST_BEHIND = 3  # a route that the old table thinks so many times slower is not timed


class Sample(NamedTuple):
    route: str
    case: str
    split: bool
    cores: int
    groups: int
    steps: int
    nanoseconds: float


def _estimate(caps: Caps, dispatch: Any) -> int:
    route, steps = dispatch.launch.work
    estimate: Any = costs.nanoseconds(
        costs.reference().kernels[route], caps.cores, dispatch.launch.groups, steps
    )
    return int(estimate) + _LAUNCH_NANOSECONDS


def prepared(program: Program, pattern: str, **changes: Any) -> list[Dispatch]:
    """Compiles a dispatch for each candidate that is worth timing."""
    shared = program._open()
    caps = replace(shared.device.caps, forced_routes=frozenset([costs.EVERY_CANDIDATE]), **changes)
    shared.device = replace(shared.device, caps=caps)
    executor = program._executor("forward")
    every = [d for d in executor.plan.segments[0].dispatches if d.launch.work]
    most = _MOST_BEHIND * min(_estimate(caps, dispatch) for dispatch in every)
    wanted = [d for d in every if d.launch.work and re.search(pattern, d.launch.work.cost)]
    dispatches = [dispatch for dispatch in wanted if _estimate(caps, dispatch) <= most]
    executor.workspace.linker.compile(dispatches)
    return dispatches


def nanoseconds(program: Program, dispatches: list[Any]) -> Any:
    """A weight rotates through more copies than the cache holds, as a model's layers do."""
    workspace, device = program._executor("forward").workspace, program._open().device
    linker, gpu = workspace.linker, device.gpu
    repeats = 3 if min(_estimate(device.caps, d) for d in dispatches) > 40_000 else 10
    gpu.write(linker.parameters, linker.parameter_image(dispatches)([0]).data)
    rotations = []
    for storage in dispatches[0].reads:
        memory = workspace[storage]
        values = np.random.default_rng(0).standard_normal(1 << 16).astype(storage.dtype.numpy)
        memory.write(
            np.tile(values.view(np.uint8), -(-memory.nbytes // values.nbytes))[: memory.nbytes].data
        )
        if storage.is_lasting and memory.nbytes > 100_000:
            copies = [
                gpu.buffer(memory.nbytes) for _ in range(min(60, 1 + _CACHE_BYTES // memory.nbytes))
            ]
            gpu.submit(
                gpu.record([(memory.buffers[0], 0, c, 0, memory.nbytes) for c in copies], [], [])
            )
            rotations.append((memory, itertools.cycle(copies)))
    passes: list[list[Any]] = [[] for _ in dispatches]
    for (commands, dispatch), _ in itertools.product(zip(passes, dispatches), range(repeats)):
        for memory, rotation in rotations:
            memory.buffers[0] = next(rotation)
        linker.forget_buffers()
        commands += linker.commands([dispatch], [dispatch.launch.groups])
    return np.min([gpu.time(passes) for _ in range(2)], axis=0) / repeats * 1e9


def measure(pattern: str, cases: list[Any]) -> list[Sample]:
    jobs: list[tuple[str, Program, list[Any]]] = []
    for make, half, sizes in cases:
        # The routes that subgroup matrices displace are timed without them.
        for changes in ({}, {"matrix": None})[: 1 + (half and make.__name__ != "convolution")]:
            program = make(half, *sizes)
            found = prepared(program, pattern, **changes)
            found = [d for d in found if not changes or re.search("f16|int8", d.launch.route)]
            jobs += [(f"{make.__name__}{sizes}{' f16' * half}", program, found)] * bool(found)
    samples = []
    with alone():
        for case, program, dispatches in jobs:
            cores = program._open().device.caps.cores
            for dispatch, time in zip(dispatches, nanoseconds(program, dispatches)):
                (route, steps), groups = dispatch.launch.work, dispatch.launch.groups
                samples.append(
                    Sample(
                        route, case, "split" in dispatch.launch.route, cores, groups, steps, time
                    )
                )
    return samples


def fitted(samples: list[Sample]) -> tuple[float, Cost]:
    """The least relative error, and the cost that has it. No part of that is negative."""
    times = np.array([sample.nanoseconds for sample in samples])
    weight = times**0.25 / np.mean(times**0.25)  # a wrong choice costs more in a long kernel
    wanted = weight * (1 - _LAUNCH_NANOSECONDS / times)
    fits = []
    for resident in range(1, 17):
        units = [Cost(resident, *unit) for unit in np.eye(4, dtype=int).tolist()]
        parts = np.array(
            [[costs.nanoseconds(u, s.cores, s.groups, s.steps) for u in units] for s in samples]
        )
        for used in itertools.product((0, 1), repeat=4):
            scaled = parts * used * (weight / times)[:, None]
            numbers = np.linalg.lstsq(scaled, wanted)[0].round().clip(0)
            error = float(np.sqrt(np.mean((scaled @ numbers - wanted) ** 2)))
            fits.append((error, Cost(resident, *map(int, numbers))))
    return min(fits)


def save(samples: list[Sample]) -> None:
    kernels: dict[str, Any] = dict(costs.reference().kernels)
    for route in sorted({sample.route for sample in samples}):
        own = [sample for sample in samples if sample.route == route]
        error, kernels[route] = fitted(own)
        print(f"{route:36} off by {error:4.0%} over {len(own)} samples")

    def lines(table: Any) -> str:
        return ",\n".join(f'  "{route}": {list(table[route])}' for route in sorted(table))

    kernels_text, merges_text = lines(kernels), lines(costs.reference().merges)
    text = f'{{"kernels": {{\n{kernels_text}\n}}, "merges": {{\n{merges_text}\n}}}}\n'
    costs.REFERENCE_FILE.write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the routes")
    parser.add_argument(
        "--samples", type=Path, help="is only fitted to if it exists, and else written"
    )
    options = parser.parse_args()
    if options.samples and options.samples.exists():
        save([Sample(*row) for row in json.loads(options.samples.read_text())])
        return
    hold_clocks()
    count, samples = os.cpu_count() or 1, []
    shares = [CASES[first::count] for first in range(count)]
    for result in in_processes(partial(measure, options.only), shares, count):
        if isinstance(result, BaseException):
            raise result
        samples += result
    if options.samples:
        options.samples.write_text(json.dumps(samples))
    save(samples)


if __name__ == "__main__":
    main()
