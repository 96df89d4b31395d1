"""Timing, and small programs that need no torch."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from delegate import Program
from delegate.selftest.graph import Graph

_kept: list[Any] = []


def hold_clocks() -> None:
    """Under light Vulkan load an NVIDIA GPU drops its clock; an idle CUDA context prevents that."""
    import torch

    if torch.cuda.is_available():
        _kept.append(torch.zeros(1, device="cuda"))


def once_ms(call: Callable[..., object], *args: Any) -> float:
    start = time.perf_counter()
    call(*args)
    return 1e3 * (time.perf_counter() - start)


def median_ms(call: Callable[[], object], seconds: float = 0.5) -> float:
    """The median wall time of a call, after warming up."""
    for _ in range(3):
        call()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < deadline:
        times.append(once_ms(call))
    return float(np.median(times))


def one_op(name: str, args: Sequence[Any], result: Sequence[int]) -> Program:
    """A program of one op. Among `args`, a list is an input's shape and an array is a weight."""
    graph = Graph(blank=True)

    def given(arg: Any) -> Any:
        if isinstance(arg, np.ndarray):
            return graph.weight(arg.astype(np.float32) if arg.dtype.kind == "f" else arg)
        if isinstance(arg, tuple):
            return tuple(map(given, arg))
        return graph.input(graph.random(*arg)) if isinstance(arg, list) else arg

    return graph.program(graph.call(name, given(tuple(args)), result))
