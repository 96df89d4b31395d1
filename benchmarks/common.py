"""Timing, and small programs that need no torch."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from delegate import Program
from delegate.schema.dtypes import DType
from delegate.schema.graph import Input, Method, Node, Ref, TensorInfo
from delegate.schema.native.writer import write_methods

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


def one_op(name: str, args: Sequence[Any], result: Sequence[int], half: bool = False) -> Program:
    """A program of one op. Among `args`, a list is an input's shape and an array is a weight."""
    dtype = DType.FLOAT16 if half else DType.FLOAT32
    method = Method("forward", [], [], [], [])

    def value(info: TensorInfo) -> Ref:
        method.values.append(info)
        return Ref(len(method.values) - 1)

    def argument(arg: Any) -> Any:
        if isinstance(arg, np.ndarray):
            return value(TensorInfo(dtype, arg.shape, arg.astype(dtype.numpy).data.cast("B")))
        if not isinstance(arg, list):
            return arg
        method.inputs.append(Input(f"x{len(method.inputs)}", value(TensorInfo(dtype, tuple(arg)))))
        return method.inputs[-1].value

    node = Node(name, tuple(map(argument, args)), (value(TensorInfo(dtype, tuple(result))),))
    method.nodes.append(node)
    method.outputs += node.outputs
    return Program(memoryview(b"".join(write_methods([method]))))
