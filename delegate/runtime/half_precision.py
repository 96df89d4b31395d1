"""Runs a `precision="fp16"` method, and its float32 plan for the calls that float16 cannot hold."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from delegate.compiler.ir.expressions import (
    FusedExpr,
    Storage,
    walk,
)
from delegate.compiler.ir.host import HostOp
from delegate.compiler.ir.trace import Trace
from delegate.compiler.passes.half_storage import pole_operand
from delegate.ops.ir.tensor import Tensor
from delegate.runtime.executor import Executor
from delegate.runtime.inputs import Binder
from delegate.runtime.io_binding import OnGpu
from delegate.runtime.linker import HalfOverflow
from delegate.runtime.profile import Profile
from delegate.runtime.shared import Shared
from delegate.runtime.tensors import GpuTensor
from delegate.schema.dtypes import FAINTEST_HALF, DType

_SAMPLES = 8  # elements of an input that are looked at before all of it is scanned


def make_executor(trace: Trace, shared: Shared, in_float32: Callable[[], Trace]) -> Executor:
    """`in_float32` traces the same method again, with float32 storage and arithmetic."""
    if not trace.tracing.half_precision:
        return Executor(trace, shared)
    with suppress(HalfOverflow):
        return _HalfExecutor(trace, shared, in_float32)
    message = "a weight is too large for float16, so the method runs in float32; export it again"
    warnings.warn(message, stacklevel=2)
    return Executor(in_float32(), shared)


class _TinyInput(Exception):
    """Raised before the call has done anything."""


class _HalfExecutor(Executor):
    def __init__(self, trace: Trace, shared: Shared, in_float32: Callable[[], Trace]) -> None:
        super().__init__(trace, shared)
        self._in_float32 = in_float32
        self._float32: Executor | None = None
        self._has_warned = False
        self._can_repeat = all(old is new for old, new in trace.states)
        self._is_random = any(x.plan.trace.tracing.random_ops for x in _with_children(self))
        self._scans_outputs = self._can_repeat and _may_have_pole(self)
        # The outputs in which float32 has given infinities too, as a mask does on every call.
        self._infinite: set[int] = set()
        if floors := _floors(trace):
            self._binders[0] = _FloorBinder(trace, floors)

    def run(
        self,
        inputs: Sequence[Any],
        profile: Profile | None = None,
        on_gpu: OnGpu = False,
        order: Sequence[int] | None = None,
    ) -> list[Any]:
        # A second draw would bias the results towards the draws that do not overflow.
        seeds = self._shared.seeds.getstate() if self._is_random else None
        places = order or range(len(self.plan.trace.outputs))
        doubtful: dict[int, Any] = {}
        try:
            results = Executor.run(self, inputs, profile, on_gpu, order)
            if self._scans_outputs and not _may_overwrite(inputs, on_gpu):
                doubtful = {
                    i: results[p] for i, p in enumerate(places) if self._is_doubtful(i, results[p])
                }
            if not doubtful:
                return results
            cause = "a value is too near a pole for float16"
        except _TinyInput as error:
            cause = f"{error} is too small for float16"
        except HalfOverflow:
            if not self._can_repeat:
                raise
            cause = "a value is too large for float16"
        if seeds is not None:
            self._shared.seeds.setstate(seeds)
        if profile is not None:
            profile.dispatches.clear()
        if self._float32 is None:
            self._float32 = Executor(self._in_float32(), self._shared)
        results = self._float32.run(inputs, profile, on_gpu, order)
        if doubtful and all(_are_finite_alike(x, results[places[i]]) for i, x in doubtful.items()):
            self._infinite.update(i for i in doubtful if np.isinf(results[places[i]]).any())
        elif not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{cause}, so such calls run in float32, which takes longer; export with an "
                'example like this input, or precision="fp32"',
                stacklevel=2,
            )
        return results

    def _is_doubtful(self, position: int, result: Any) -> bool:
        if not (result.dtype.kind == "f" if type(result) is np.ndarray else type(result) is float):
            return False
        if position in self._infinite:
            return bool(np.isnan(result).any())
        return not np.isfinite(result).all()

    def lasting(self) -> list[Storage]:
        return super().lasting() + (self._float32.lasting() if self._float32 else [])

    def close(self) -> None:
        if self._float32 is not None:
            self._float32.close()
        super().close()


class _FloorBinder(Binder):
    """Also turns away an input that is wholly under its floor: the GPU detects no underflow."""

    def __init__(self, trace: Trace, floors: list[tuple[int, float]]) -> None:
        super().__init__([(f"input '{name}'", value) for name, value in trace.inputs], 1)
        self._floors = floors

    def bind(self, values: Sequence[Any], symbols: list[Any]) -> list[Any]:
        arrays = Binder.bind(self, values, symbols)
        for position, floor in self._floors:
            array = arrays[position]
            if type(array) is np.ndarray and array.size and _is_under(array, floor):
                raise _TinyInput(self._slots[position][0])
        return arrays


def _is_under(array: np.ndarray[Any, Any], floor: float) -> bool:
    """Whether the largest finite magnitude is above zero and below `floor`."""
    for index in range(array.size // 2, array.size, array.size // (2 * _SAMPLES) | 1):
        if floor <= abs(array.item(index)) < np.inf:
            return False
    peak = max(array.max(), -array.min())
    if not peak < np.inf:
        peak = np.abs(array).max(where=np.isfinite(array), initial=0)
    return 0 < float(peak) < floor


def _floors(trace: Trace) -> list[tuple[int, float]]:
    """The position and the floor of each float32 input that has one."""
    declared = trace.method.inputs if trace.method else []
    return [
        (position, FAINTEST_HALF if item.floor is None else item.floor)
        for position, (item, (_, x)) in enumerate(zip(declared, trace.inputs))
        if isinstance(x, Tensor) and x.dtype is DType.FLOAT32 and item.floor != 0
    ]


def _with_children(executor: Executor) -> Iterator[Executor]:
    yield executor
    for child in executor._children:
        yield from _with_children(child)


def _may_overwrite(inputs: Sequence[Any], on_gpu: OnGpu) -> bool:
    """Whether the call may have filled one of its inputs, and so cannot run again."""
    if isinstance(on_gpu, bool):
        return False
    return GpuTensor in map(type, on_gpu) and GpuTensor in map(type, inputs)


def _may_have_pole(executor: Executor) -> bool:
    """Any op that runs in torch may have one, as a matrix's inverse does."""
    hosts = [s.host for x in _with_children(executor) for s in x.plan.segments if s.host]
    has_host_op = any(isinstance(host.call.function, HostOp) for host in hosts)
    return has_host_op or any(map(pole_operand, _expressions(executor)))


def _expressions(executor: Executor) -> Iterator[FusedExpr]:
    """All that its calls compute, in branches and loops too."""
    segments = [segment for x in _with_children(executor) for segment in x.plan.segments]
    ports = [port for s in segments for d in s.dispatches for port in d.ports.values()]
    return walk(*(port.expr for port in ports if port.expr))


def _are_finite_alike(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> bool:
    return np.array_equal(np.isfinite(a), np.isfinite(b))
