"""Builds small programs from numpy arrays, op by op."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from delegate.program import Program
from delegate.runtime.devices import Choice
from delegate.runtime.tensors import dtype_of
from delegate.schema.dtypes import DType
from delegate.schema.graph import Argument, Input, Method, Node, Ref, State, TensorInfo
from delegate.schema.native.writer import write_methods

Array: TypeAlias = np.ndarray[Any, Any]


class Graph:
    """A method under construction, with the inputs for one call.

    With `half`, it is as within a model of precision fp16: it computes in float32, from float16
    storage. A `blank` graph has zeros in place of random values, which are quicker to make.
    """

    def __init__(self, half: bool = False, blank: bool = False) -> None:
        self.half, self.example = half, list[Array]()
        self._random = None if blank else np.random.default_rng(0)
        self._method = Method("forward", [], [], [], [], precision="fp16" if half else "fp32")

    def random(self, *shape: int, scale: float = 1.0) -> Array:
        dtype = np.float16 if self.half else np.float32
        if self._random is None:
            return np.zeros(shape, dtype)
        return (self._random.standard_normal(shape, np.float32) * scale).astype(dtype)

    def integers(self, high: int, *shape: int, dtype: Any = np.int64) -> Array:
        if self._random is None:
            return np.zeros(shape, dtype)
        return np.asarray(self._random.integers(high, size=shape, dtype=dtype))

    def input(self, array: Array) -> Ref:
        value = self._value(TensorInfo(dtype_of(array.dtype), array.shape))
        self._method.inputs.append(Input(f"x{len(self.example)}", value))
        self.example.append(array)
        return self._widened(value, array)

    def weight(self, array: Array) -> Ref:
        return self._widened(self.constant(array), array)

    def constant(self, array: Array) -> Ref:
        """A weight that the op takes in its stored dtype."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        return self._value(TensorInfo(dtype_of(array.dtype), array.shape, data))

    def updated_cache(self, cache: Array, rows: Ref, position: int) -> Ref:
        """A state that starts as `cache`, after each call has written `rows` into it."""
        value, states = self.constant(cache), self._method.states
        self.call("llama.update_cache.default", (rows, value, position), (1,))
        states.append(State(f"cache{len(states)}", value, value))
        return value

    def call(
        self, name: str, args: Sequence[Argument], *shapes: Sequence[int], dtype: Any = np.float32
    ) -> Ref:
        """The first of `results`."""
        return self.results(name, args, *shapes, dtype=dtype)[0]

    def results(
        self, name: str, args: Sequence[Argument], *shapes: Sequence[int], dtype: Any = np.float32
    ) -> tuple[Ref, ...]:
        """Adds an op with a result of each shape. `dtype` may be a list."""
        dtypes = dtype if isinstance(dtype, list) else [dtype] * len(shapes)
        infos = (TensorInfo(dtype_of(d), tuple(shape)) for d, shape in zip(dtypes, shapes))
        outputs = tuple(map(self._value, infos))
        self._method.nodes.append(Node(name, tuple(args), outputs))
        return outputs

    def shape(self, value: Ref) -> tuple[int, ...]:
        info = self._method.values[value.id]
        assert isinstance(info, TensorInfo)
        return info.shape

    def program(self, output: Ref, device: Choice = None) -> Program:
        self._method.outputs = [output]
        return Program(memoryview(b"".join(write_methods([self._method]))), device=device)

    def _widened(self, value: Ref, array: Array) -> Ref:
        if not (self.half and array.dtype == np.float16):
            return value
        args = (value, DType.FLOAT32, None, None, None, False, None)
        return self.call("aten._to_copy.default", args, array.shape)

    def _value(self, info: TensorInfo) -> Ref:
        self._method.values.append(info)
        return Ref(len(self._method.values) - 1)
