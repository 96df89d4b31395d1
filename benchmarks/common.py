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


def one_op(name: str, args: Sequence[Any], result: Sequence[int]) -> Program:
    """A program of one op. Among `args`, a list is an input's shape and an array is a weight."""
    graph = Graph(half=False)
    return graph.program(graph.call(name, args, result))


class Graph:
    """A method under construction. With `half`, its floats are float16 and its precision fp16."""

    def __init__(self, half: bool) -> None:
        self._float = self._result = DType.FLOAT16 if half else DType.FLOAT32
        self._method = Method("forward", [], [], [], [], precision="fp16" if half else "fp32")

    def call(self, name: str, args: Sequence[Any], *results: Sequence[int]) -> Ref:
        """The first result. `args` are as for `one_op`, or earlier results."""
        outputs = tuple(self._value(TensorInfo(self._result, tuple(shape))) for shape in results)
        self._method.nodes.append(Node(name, tuple(map(self._argument, args)), outputs))
        return outputs[0]

    def program(self, output: Ref) -> Program:
        self._method.outputs.append(output)
        return Program(memoryview(b"".join(write_methods([self._method]))))

    def _value(self, info: TensorInfo) -> Ref:
        self._method.values.append(info)
        return Ref(len(self._method.values) - 1)

    def _argument(self, arg: Any) -> Any:
        if isinstance(arg, np.ndarray):
            dtype = self._float if arg.dtype.kind == "f" else DType(arg.dtype.name)
            return self._value(TensorInfo(dtype, arg.shape, arg.astype(dtype.numpy).data.cast("B")))
        if isinstance(arg, tuple):
            return tuple(map(self._argument, arg))
        if not isinstance(arg, list):
            return arg
        inputs = self._method.inputs
        inputs.append(Input(f"x{len(inputs)}", self._value(TensorInfo(self._float, tuple(arg)))))
        return inputs[-1].value
