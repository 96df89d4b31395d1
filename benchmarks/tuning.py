"""Times a kernel's variants, and fits the costs by which one of them is chosen."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from delegate.compiler.ir.plan import Dispatch
from delegate.ops.kernels.tuning.costs import Cost
from delegate.runtime.backends.interface import Command
from delegate.runtime.executor import Executor

_CACHE_BYTES = 120_000_000
_LAUNCH_NANOSECONDS = 2000  # the same for every variant, so no part of the choice


def nanoseconds(executor: Executor, dispatches: list[Dispatch], repeats: int) -> Any:
    """A weight rotates through more copies than the cache holds, as a model's layers do."""
    linker, gpu = executor.workspace.linker, executor._shared.device.gpu
    linker.compile(dispatches)
    gpu.write(linker.parameters, linker.parameter_image(dispatches)([0]).data)
    rotations = []
    for storage in dispatches[0].reads:
        block = executor.workspace[storage]
        values = np.random.default_rng(0).standard_normal(1 << 16).astype(storage.dtype.numpy)
        block.write(np.resize(values.view(np.uint8), block.nbytes).data)
        if storage.role == "constant":
            count = min(200, 1 + _CACHE_BYTES // block.nbytes)
            copies = [gpu.buffer(block.nbytes) for _ in range(count)]
            filling = [(block.buffers[0], 0, copy, 0, block.nbytes) for copy in copies]
            gpu.submit(gpu.record(filling, [], []))
            rotations.append((block, itertools.cycle(copies)))
    passes = []
    for dispatch in dispatches:
        commands: list[Command] = []
        for _ in range(repeats):
            for block, rotation in rotations:
                block.buffers[0] = next(rotation)
            linker.forget_buffers()
            commands += linker.commands([dispatch], [dispatch.launch.groups])
        passes.append(commands)
    return np.min([gpu.time(passes) for _ in range(3)], axis=0) / repeats * 1e9


def fitted(name: str, measured: Sequence[float], estimates: Callable[[Cost], list[Any]]) -> str:
    """A line with the costs of the least relative error, none of them negative."""
    times = np.array(measured)
    weight = times**0.25 / np.mean(times**0.25)  # a wrong choice costs more in a long kernel
    wanted = weight * (1 - _LAUNCH_NANOSECONDS / times)
    fits = []
    for resident, used in itertools.product(range(1, 13), itertools.product((0, 1), repeat=4)):
        terms = [estimates(Cost(resident, *unit)) for unit in np.diag(used).tolist()]
        scaled = np.transpose(terms) * (weight / times)[:, None]
        weights = np.linalg.lstsq(scaled, wanted)[0].round().clip(0)
        error = float(np.sqrt(np.mean((scaled @ weights - wanted) ** 2)))
        fits.append((error, (resident, *map(int, weights))))
    error, cost = min(fits)
    return f"{name:24} Cost{cost}  # off by {error:.0%}"
