"""I/O binding: the part of a call that takes inputs from GPU tensors, or fills some."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeAlias

from delegate.compiler.ir.trace import Trace
from delegate.ops.ir.tensor import Tensor
from delegate.runtime.backends.interface import Copy
from delegate.runtime.devices import Device
from delegate.runtime.futures import Future
from delegate.runtime.memory import Allocation
from delegate.runtime.tensors import BufferCache, GpuTensor
from delegate.schema.errors import InputError

OnGpu: TypeAlias = bool | Sequence[bool | GpuTensor]


class IoBinding:
    def __init__(
        self,
        device: Device,
        trace: Trace,
        inputs: Sequence[Any],
        on_gpu: OnGpu,
        order: Sequence[int] | None = None,
    ) -> None:
        """`order` has the place in the caller's list of each of the trace's outputs."""
        self._order = order or range(len(trace.outputs))
        self._device, self._outputs = device, trace.outputs
        self.causes: list[Future] = []  # the calls whose failure would make this one wrong
        for (name, _), value in zip(trace.inputs, inputs):
            if type(value) is GpuTensor:
                self._check(value, "COPY_SRC", f"input '{name}'")
                self._depend_on(value._causes)
        asked = _choices(on_gpu, len(trace.outputs))
        choices = [asked[place] for place in self._order]
        self._targets: dict[int, GpuTensor] = {}
        for position, choice in enumerate(choices):
            if isinstance(choice, GpuTensor):
                place = self._order[position]
                self._check(choice, "COPY_DST", f"on_gpu[{place}]")
                if not isinstance(trace.outputs[position], Tensor):
                    raise InputError(f"output {place} is a number, so it cannot fill a tensor")
                self._targets[position] = choice
        if len(self._targets) > 1:
            _check_disjoint(asked)
        tensors = [i for i, output in enumerate(trace.outputs) if isinstance(output, Tensor)]
        self.kept = tuple(position for position in tensors if choices[position])
        self.waits = on_gpu is False or len(self.kept) < len(tensors)
        self.most_queued_bytes = device.gpu.largest_buffer // 2  # leaves room for the parameters

    def _check(self, tensor: GpuTensor, usage: str, label: str) -> None:
        if tensor._device.gpu is not self._device.gpu:
            tensor._device.gpu.check()
            raise InputError(f"{label} is on another device; pass its numpy() instead")
        tensor._check_buffer(usage, label)

    def _depend_on(self, futures: Sequence[Future]) -> None:
        for future in futures:
            if not future.undecided:
                future.check()
            elif future not in self.causes:
                self.causes.append(future)

    def check_causes(self, advice: str) -> None:
        for future in self.causes:
            future.check(advice=advice)

    def copies_in(self, tensor: GpuTensor, memory: Allocation) -> list[Copy]:
        pieces = memory.pieces(tensor._nbytes)
        return [(tensor._buffer, tensor._offset + start, part, 0, n) for part, start, n in pieces]

    def copies_out(
        self, position: int, shape: tuple[int, ...], memory: Allocation, cache: BufferCache
    ) -> list[Copy]:
        dtype = self._outputs[position].dtype
        if position not in self._targets:
            self._targets[position] = cache.tensor(self._device, shape, dtype)
        tensor = self._targets[position]
        if (tensor._shape, tensor._dtype) != (shape, dtype):
            place = self._order[position]
            raise InputError(
                f"output {place} is {dtype}{list(shape)}, but on_gpu[{place}] is {tensor!r}"
            )
        pieces = memory.pieces(tensor._nbytes)
        return [(part, 0, tensor._buffer, tensor._offset + start, n) for part, start, n in pieces]

    def deliver(self, results: list[Any], future: Future | None, readbacks: dict[int, int]) -> None:
        """Puts the tensors into `results`, once the copies into them are submitted."""
        for position, tensor in self._targets.items():
            tensor._causes, tensor._future = tuple(self.causes), future
            tensor._readback = None if tensor._free_list is None else readbacks.get(position)
            results[position] = tensor


def _check_disjoint(choices: Sequence[bool | GpuTensor]) -> None:
    """Refuses targets that overlap, since both would end up with the later output."""
    spans = sorted(
        (id(x._buffer.native), x._offset, x._offset + x._padded_bytes, place)
        for place, x in enumerate(choices)
        if isinstance(x, GpuTensor) and x._nbytes
    )
    for (buffer, _, end, one), (next_buffer, start, _, other) in pairwise(spans):
        if buffer == next_buffer and start < end:
            raise InputError(
                f"on_gpu[{min(one, other)}] and on_gpu[{max(one, other)}] share memory; "
                "give each output a tensor of its own"
            )


def _choices(on_gpu: Any, count: int) -> Sequence[bool | GpuTensor]:
    choices = on_gpu if isinstance(on_gpu, list | tuple) else [on_gpu] * count
    is_one_for_all = choices is not on_gpu and not isinstance(on_gpu, bool)
    if (
        is_one_for_all
        or len(choices) != count
        or not all(isinstance(choice, bool | GpuTensor) for choice in choices)
    ):
        raise InputError(
            f"on_gpu must be a bool, or a list with a bool or a GpuTensor for each of the {count} "
            f"outputs, but it is {on_gpu!r:.80}"
        )
    return choices
