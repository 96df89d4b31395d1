"""Completes a dispatch's template into a shader. The text is the pipeline's cache key."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from delegate.compiler.codegen.accessors import accessor
from delegate.compiler.codegen.parameters import Parameter
from delegate.compiler.codegen.writer import ShaderWriter
from delegate.compiler.ir.expressions import Storage
from delegate.compiler.ir.plan import Dispatch
from delegate.ops.ir.caps import Caps
from delegate.ops.ir.sizes import highest
from delegate.schema.dtypes import DType
from delegate.shaders.render import render, with_library

MOST_GROUPS_PER_AXIS = 65535
HALF_OVERFLOW = (
    'a value is too large for float16; export with an example like this input, or precision="fp32"'
)


@dataclass(frozen=True)
class Shader:
    code: str
    # In binding order; the parameters and the failure flag follow, if there are any.
    buffers: tuple[tuple[Storage, int, bool], ...]  # storage, part, writable
    parameters: tuple[Parameter, ...]
    can_fail: bool
    slices: bool = False  # whether the last parameter is the workgroup to start at, which is 0

    @property
    def bindings(self) -> tuple[str, ...]:
        """The type of each binding, as WebGPU names it."""
        kinds = ["storage" if writable else "read-only-storage" for _, _, writable in self.buffers]
        return (*kinds, *["uniform"] * bool(self.parameters), *["storage"] * self.can_fail)


def write_shader(
    dispatch: Dispatch,
    parts: Callable[[Storage], int],
    caps: Caps,
    failures: list[str],
    specialise: bool,
    slices: bool = False,
) -> Shader:
    """Generates a dispatch's WGSL. `failures` collects the message for each failure code.

    With `specialise`, fixed sizes are literals: that runs faster, but is compiled for each shape.
    With `slices`, its workgroups can be spread over several submits.
    """
    writer, launch = ShaderWriter(failures, specialise, dispatch.writes, caps.fxc), dispatch.launch
    variables: dict[str, Any] = dict(launch.options)
    sizes = {name: writer.size(size) for name, size in launch.sizes.items()}
    floats = {name: writer.literal(x, DType.FLOAT32) for name, x in launch.floats.items()}
    variables.update(sizes | floats, sizes=sizes, floats=floats)
    directives = "".join(f"enable {name};\n" for name in launch.enables)
    pieces = [directives + _with_thread_range(render(launch.template, **variables), launch.threads)]
    pieces += [accessor(writer, name, port) for name, port in dispatch.ports.items()]
    pieces += [f"fn {name}{rest}" for rest, name in writer.functions.items()]
    buffers: list[tuple[Storage, int, bool]] = []
    for binding in writer.bindings.values():
        count = parts(binding.storage)
        pieces.append(binding.declarations(len(buffers), count, caps.binding_bytes))
        buffers += [(binding.storage, part, binding.writable) for part in range(count)]
    folds = not specialise or highest(launch.groups) > MOST_GROUPS_PER_AXIS
    groups = writer.size(launch.groups) if folds else None
    rounds = writer.watches_range or launch.rounds_to_half
    overflow = writer.failure(HALF_OVERFLOW) if rounds else None
    entry = render(
        "parts/entry",
        groups=groups,
        first_group=writer.size(0) if slices else None,
        threads=launch.threads,
        first=len(buffers),
        parameters=len(writer.parameters),
        can_fail=writer.can_fail,
        hides=writer.hides,
        overflow=overflow,
        by_subgroups=launch.by_subgroups,
    )
    code = _completed("\n".join([*pieces, entry]), caps.fast_math)
    return Shader(code, tuple(buffers), tuple(writer.parameters), writer.can_fail, slices)


def _with_thread_range(code: str, threads: int) -> str:
    """Compilers drop the bounds checks that follow from `thread`'s range. Dawn finds ranges only
    within one function, so the remainder is taken in the template's own."""
    ranged = f"fn body(group: u32, thread_index: u32) {{\n  let thread = thread_index % {threads}u;"
    return code.replace("fn body(group: u32, thread: u32) {", ranged)


_completed = lru_cache(maxsize=256)(with_library)  # a model's layers repeat their shaders
