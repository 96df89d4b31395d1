"""Makes commands of dispatches: their shaders, pipelines, parameters and bind groups."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from delegate.compiler.parameters import Parameter, words_of
from delegate.compiler.plan import Dispatch
from delegate.compiler.shader import MOST_GROUPS_PER_AXIS, Shader, write_shader
from delegate.compiler.terms import Storage
from delegate.ops.core.evaluation import evaluator
from delegate.runtime.devices import Device
from delegate.runtime.gpu import Command, Copy, Pipeline, ShaderError, Source
from delegate.runtime.memory import Block
from delegate.schema.errors import DeviceError, UnsupportedError

ParameterImage: TypeAlias = Callable[[Sequence[Any]], np.ndarray[Any, Any]]

FAILURE_BYTES = 16
_ALIGNMENT = 256  # of uniform bindings; no device asks for more


class _ParameterBlock:
    """A range of the parameter buffer. Dispatches with equal parameters share one."""

    def __init__(self, parameters: tuple[Parameter, ...], offset: int) -> None:
        self.offset = offset
        self.nbytes = -(-4 * len(parameters) // 16) * 16
        self.varies = not all(isinstance(parameter.number, int) for parameter in parameters)
        self._evaluate = evaluator([parameter.number for parameter in parameters])
        self._converted = [(i, p) for i, p in enumerate(parameters) if not p.is_plain]
        self._pack = struct.Struct(f"<{len(parameters)}I").pack_into

    def write(self, image: bytearray, symbols: Sequence[Any]) -> None:
        values = list(self._evaluate(symbols))
        for position, parameter in self._converted:
            values[position] = words_of(values[position], parameter.dtype)[parameter.word]
        self._pack(image, self.offset, *[value & 0xFFFFFFFF for value in values])


@dataclass(slots=True)
class _Linked:
    shader: Shader
    pipeline: Pipeline
    parameters: _ParameterBlock | None
    group: Any = None


class Linker:
    """Links each dispatch when it first runs, so a route that never runs is never compiled."""

    def __init__(
        self,
        device: Device,
        block_of: Callable[[Storage], Block],
        parts_of: Callable[[Storage], int],
        specialise: bool,
    ) -> None:
        self._device = device
        self._block_of = block_of
        self._parts_of = parts_of
        self._specialise = specialise
        self._linked: dict[Dispatch, _Linked] = {}
        self._blocks: dict[tuple[Parameter, ...], _ParameterBlock] = {}
        self._used_bytes = 0
        self._messages: list[str] = []
        self.generation = 0  # commands made in an earlier one are void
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
        blocks = [self._parameter_block(shader.parameters) for shader in shaders]
        if self._used_bytes > self.parameters.size:
            self.forget_buffers()
            self.parameters = self._device.gpu.buffer(2 * self._used_bytes, "UNIFORM|COPY_DST")
        self._linked.update(zip(missing, map(_Linked, shaders, pipelines, blocks)))

    def commands(self, dispatches: Sequence[Dispatch], groups: Sequence[int]) -> list[Command]:
        commands = []
        for dispatch, count in zip(dispatches, groups):
            linked = self._linked[dispatch]
            if linked.group is None:
                linked.group = self._bind(linked)
            rows = -(-count // MOST_GROUPS_PER_AXIS)
            commands.append(Command(linked.pipeline.handle, linked.group, -(-count // rows), rows))
        return commands

    def parameter_image(self, dispatches: Sequence[Dispatch]) -> ParameterImage:
        """Makes the bytes of the parameter buffer, for any values of the symbols."""
        blocks = [*filter(None, {self._linked[dispatch].parameters for dispatch in dispatches})]
        varying, fixed = [block for block in blocks if block.varies], bytearray(self._used_bytes)
        for block in blocks:
            if not block.varies:
                block.write(fixed, ())

        def image(symbols: Sequence[Any]) -> np.ndarray[Any, Any]:
            content = fixed.copy()
            for block in varying:
                block.write(content, symbols)
            return np.frombuffer(content, np.uint8)

        return image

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
        caps = self._device.caps
        shader = write_shader(
            dispatch, self._parts_of, caps.binding_bytes, self._messages, self._specialise
        )
        if len(shader.buffers) + shader.can_fail > caps.storage_bindings:
            raise UnsupportedError(
                f"{dispatch.source}: its tensors take {len(shader.buffers)} bindings of up to "
                f"{caps.binding_bytes >> 20} MiB, and this device has {caps.storage_bindings}"
            )
        return shader

    def _parameter_block(self, parameters: tuple[Parameter, ...]) -> _ParameterBlock | None:
        if parameters and parameters not in self._blocks:
            block = self._blocks[parameters] = _ParameterBlock(parameters, self._used_bytes)
            self._used_bytes += -(-block.nbytes // _ALIGNMENT) * _ALIGNMENT
        return self._blocks.get(parameters)

    def _bind(self, linked: _Linked) -> Any:
        buffers = [self._block_of(s).buffers[part] for s, part, _ in linked.shader.buffers]
        ranges = [(buffer, 0, buffer.size) for buffer in buffers]
        if linked.parameters is not None:
            ranges.append((self.parameters, linked.parameters.offset, linked.parameters.nbytes))
        if linked.shader.can_fail:
            ranges.append((self.failure, 0, FAILURE_BYTES))
        return self._device.gpu.bind(linked.pipeline, ranges)


def source_of(shader: Shader) -> Source:
    return Source(shader.code, shader.bindings)
