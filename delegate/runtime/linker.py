"""Turns dispatches into commands: makes their shaders, pipelines, parameters and bind groups."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from delegate.compiler.codegen.parameters import Parameter, words_of
from delegate.compiler.codegen.shader import (
    HALF_OVERFLOW,
    MOST_GROUPS_PER_AXIS,
    Shader,
    write_shader,
)
from delegate.compiler.ir.expressions import Storage
from delegate.compiler.ir.plan import Dispatch
from delegate.ops.ir.evaluation import evaluator
from delegate.runtime.backends.interface import (
    BindGroup,
    Command,
    Copy,
    Pipeline,
    ShaderError,
    Source,
)
from delegate.runtime.devices import Device
from delegate.runtime.memory import Allocation
from delegate.runtime.pacing import may_be_too_long
from delegate.schema.errors import DeviceError, InputError, UnsupportedError

ParameterImage: TypeAlias = Callable[[Sequence[Any]], np.ndarray[Any, Any]]

FAILURE_BYTES = 16
_KEPT_IMAGES = 256
_ALIGNMENT = 256  # of uniform bindings; no device asks for more


class HalfOverflow(InputError):
    """A finite value of this very call did not fit in float16."""


def error_for(failure: str) -> InputError:
    """For a message from the failure flag."""
    return HalfOverflow(failure) if failure.startswith(HALF_OVERFLOW) else InputError(failure)


class _ParameterRange(NamedTuple):
    """A range of the parameter buffer. Dispatches with equal parameters share one."""

    offset: int
    nbytes: int


def _image_of(ranges: Mapping[_ParameterRange, Sequence[Parameter]], nbytes: int) -> ParameterImage:
    """A function that fills the parameter buffer. It evaluates each varying parameter once."""
    fixed = np.zeros(nbytes // 4, "<u4")
    distinct: dict[Parameter, int] = {}
    places, sources = [], []
    for span, parameters in ranges.items():
        for place, parameter in enumerate(parameters, span.offset // 4):
            if isinstance(parameter.number, int):
                fixed[place] = parameter.number & 0xFFFFFFFF
            else:
                places.append(place)
                sources.append(distinct.setdefault(parameter, len(distinct)))
    evaluate = evaluator([parameter.number for parameter in distinct])
    converted = [(i, parameter) for parameter, i in distinct.items() if not parameter.is_plain]
    into, of = np.array(places, np.intp), np.array(sources, np.intp)

    def image(symbols: Sequence[Any]) -> np.ndarray[Any, Any]:
        values, words = evaluate(symbols), fixed.copy()
        for position, parameter in converted:
            values[position] = words_of(values[position], parameter.dtype)[parameter.word]
        words[into] = np.array([value & 0xFFFFFFFF for value in values], "<u4")[of]
        return words.view(np.uint8)

    return image


@dataclass(slots=True)
class _Linked:
    shader: Shader
    pipeline: Pipeline
    parameters: _ParameterRange | None
    group: BindGroup | None = None


class Linker:
    """Links each dispatch when it first runs, so a route that never runs is never compiled."""

    def __init__(
        self,
        device: Device,
        memory_of: Callable[[Storage], Allocation],
        parts_of: Callable[[Storage], int],
        specialise: bool,
    ) -> None:
        self._device = device
        self._memory_of = memory_of
        self._parts_of = parts_of
        self._specialise = specialise
        self._linked: dict[Dispatch, _Linked] = {}
        self._ranges: dict[tuple[Parameter, ...], _ParameterRange] = {}
        self._used_bytes = 0
        self._images: dict[tuple[frozenset[_ParameterRange | None], int], ParameterImage] = {}
        self._messages: list[str] = []
        self.generation = 0  # rises when buffers or shaders change, which invalidates commands
        self.parameters = device.gpu.buffer(16 * _ALIGNMENT, "UNIFORM|COPY_DST")
        self.failure = device.gpu.buffer(FAILURE_BYTES)

    def forget_buffers(self) -> None:
        self.generation += 1
        for linked in self._linked.values():
            linked.group = None

    def forget_shaders(self) -> None:
        self.generation += 1
        self._linked.clear()

    def compile(self, dispatches: Sequence[Dispatch]) -> None:
        missing = [dispatch for dispatch in dispatches if dispatch not in self._linked]
        if not missing:
            return
        shaders = [self._shader(dispatch) for dispatch in missing]
        sources = [source_of(shader) for shader in shaders]
        try:
            pipelines = self._device.gpu.pipelines(sources)
        except ShaderError as error:
            raise DeviceError(f"{missing[sources.index(error.source)].source}: {error}") from None
        ranges = [self._parameter_range(shader.parameters) for shader in shaders]
        if self._used_bytes > self.parameters.nbytes:
            self.forget_buffers()
            self.parameters = self._device.gpu.buffer(2 * self._used_bytes, "UNIFORM|COPY_DST")
        self._linked.update(zip(missing, map(_Linked, shaders, pipelines, ranges)))

    def commands(self, dispatches: Sequence[Dispatch], groups: Sequence[int]) -> list[Command]:
        commands = []
        for dispatch, count in zip(dispatches, groups):
            linked = self._linked[dispatch]
            if linked.group is None:
                linked.group = self._bind(linked)
            rows = -(-count // MOST_GROUPS_PER_AXIS)
            commands.append(Command(linked.pipeline, linked.group, -(-count // rows), rows))
        return commands

    def first_group_at(self, dispatch: Dispatch) -> int | None:
        """Where `parameters` has the workgroup at which a dispatch starts, if it can be sliced."""
        shader, span = self._linked[dispatch].shader, self._linked[dispatch].parameters
        return span.offset + 4 * (len(shader.parameters) - 1) if span and shader.slices else None

    def parameter_image(self, dispatches: Sequence[Dispatch]) -> ParameterImage:
        """Makes the bytes of the parameter buffer, for any values of the symbols."""
        used = frozenset([self._linked[dispatch].parameters for dispatch in dispatches])
        if (used, self._used_bytes) not in self._images:
            if len(self._images) >= _KEPT_IMAGES:
                self._images.clear()
            ranges = {span: words for words, span in self._ranges.items() if span in used}
            self._images[used, self._used_bytes] = _image_of(ranges, self._used_bytes)
        return self._images[used, self._used_bytes]

    def can_fail(self, dispatches: Sequence[Dispatch]) -> bool:
        return any(self._linked[dispatch].shader.can_fail for dispatch in dispatches)

    def failure_in(self, content: Any, offset: int = 0, advice: str = "") -> str | None:
        """What a kernel reported in the failure flag, of which `content` has a copy."""
        value, code = struct.unpack_from("<qI", content, offset)
        return self._messages[code - 1].replace("{}", str(value)) + advice if code else None

    @cached_property
    def clearing(self) -> Copy:
        """Clears the failure flag within a submit."""
        return self._device.gpu.buffer(FAILURE_BYTES), 0, self.failure, 0, FAILURE_BYTES

    def clear_failure(self) -> None:
        self._device.gpu.write(self.failure, memoryview(bytes(FAILURE_BYTES)))

    def close(self) -> None:
        self.forget_shaders()
        self.parameters.destroy()
        self.failure.destroy()

    def _shader(self, dispatch: Dispatch) -> Shader:
        caps, slices = self._device.caps, may_be_too_long(self._device.peak_flops, dispatch)
        shader = write_shader(
            dispatch, self._parts_of, caps, self._messages, self._specialise, slices
        )
        if len(shader.buffers) + shader.can_fail > caps.storage_bindings:
            raise UnsupportedError(
                f"{dispatch.source}: its tensors take {len(shader.buffers)} bindings of up to "
                f"{caps.binding_bytes >> 20} MiB, and this device has {caps.storage_bindings}"
            )
        return shader

    def _parameter_range(self, parameters: tuple[Parameter, ...]) -> _ParameterRange | None:
        if parameters and parameters not in self._ranges:
            nbytes = -(-4 * len(parameters) // 16) * 16
            span = self._ranges[parameters] = _ParameterRange(self._used_bytes, nbytes)
            self._used_bytes += -(-span.nbytes // _ALIGNMENT) * _ALIGNMENT
        return self._ranges.get(parameters)

    def _bind(self, linked: _Linked) -> BindGroup:
        buffers = [self._memory_of(s).buffers[part] for s, part, _ in linked.shader.buffers]
        ranges = [(buffer, 0, buffer.nbytes) for buffer in buffers]
        if linked.parameters is not None:
            ranges.append((self.parameters, linked.parameters.offset, linked.parameters.nbytes))
        if linked.shader.can_fail:
            ranges.append((self.failure, 0, FAILURE_BYTES))
        return self._device.gpu.bind(linked.pipeline, ranges)


def source_of(shader: Shader) -> Source:
    return Source(shader.code, shader.bindings)
