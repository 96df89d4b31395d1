"""Kernels: primitives with a WGSL template of their own, described as launches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from delegate.ops.ir.layout import Shape
from delegate.ops.ir.sizes import Condition, Size, all_of, negate
from delegate.ops.ir.tensor import Primitive, Tensor
from delegate.schema.dtypes import DType


class MatrixShape(NamedTuple):
    """A subgroup matrix product that the device has: [M, K] by [K, N], summed in f32."""

    M: int
    N: int
    K: int
    operand: str  # "f16" or "f32"
    subgroup: int  # the threads that share one matrix


@dataclass(frozen=True)
class Caps:
    """What routes may know about the adapter. The defaults are WebGPU's portable limits."""

    cores: int = 16  # workgroups that run side by side; an estimate
    workgroup_bytes: int = 16384
    storage_bindings: int = 8
    binding_bytes: int = 128 << 20
    f16: bool = False
    int8_dots: bool = False  # whether `dot4I8Packed` is likely to be one instruction
    loop_budget: int | None = None  # iterations after which the driver silently ends a loop
    # For tests and tuning: routes to take wherever they apply, and whether to fuse.
    forced_routes: frozenset[str] = frozenset()
    fuse: bool = True


@dataclass(frozen=True, eq=False)
class Scratch:
    """Row-major memory that passes between the launches of one kernel."""

    shape: Shape
    dtype: DType
    capacity: int = 0  # elements to reserve, where the largest shapes do not need the most


@dataclass(frozen=True)
class Access:
    """A tensor as a template sees it: `load_NAME(i, j, ...)` or `store_NAME(i, j, ..., value)`.

    The coordinates are u32 and must be in range. Views, dtypes and fused pointwise work are
    hidden in these functions. With `vector`, they handle four elements along that dim, starting
    at a multiple of 4; lanes past the end load as `padding` and are not stored.
    """

    tensor: Tensor | Scratch
    vector: int | None = None
    padding: float = 0.0
    # Splits the load into `fetch_NAME(i, j, ...) -> Held_NAME` and `finish_NAME(held)`, so that
    # other work can go between asking for memory and first using it.
    staged: bool = False
    # Makes a scalar store atomic: WGSL for the new value, from the old one `a` and the stored `b`.
    update: str | None = None


@dataclass(frozen=True)
class Launch:
    """One dispatch of a template, which defines `fn body(group: u32, thread: u32)`."""

    template: str
    route: str
    reads: Mapping[str, Access]
    writes: Mapping[str, Access]
    groups: Size  # any count; the grid is folded
    threads: int = 256
    options: Mapping[str, object] = field(default_factory=dict)  # template variables, as they are
    sizes: Mapping[str, Size] = field(default_factory=dict)  # template variables, as u32 code
    floats: Mapping[str, float] = field(default_factory=dict)  # template variables, as f32 code
    when: Condition = True
    loops: Size = 0  # the most loop iterations that one thread makes
    flops: Size = 0


@dataclass(frozen=True)
class Kernel(Primitive):
    # Reads each element about once, so pointwise work is fused into its loads.
    streams: ClassVar[bool] = True
    # Stores each result exactly once, so pointwise work is fused into its store.
    stores_once: ClassVar[bool] = True
    # Its float32 result may be kept as f16, if the program's precision allows.
    half_storage: ClassVar[bool] = False
    # The result starts as the first argument, which the kernel updates and does not read.
    updates_first: ClassVar[bool] = False

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterable[Launch]:
        raise NotImplementedError


def first_of(caps: Caps, routes: Mapping[str, Condition]) -> dict[str, Condition]:
    """When each route runs: the first whose condition holds. Every route must be right for any
    size, so that tests can force it. Those that never run are left out."""
    for name in routes:
        if name in caps.forced_routes:
            return {name: True}
    chosen: dict[str, Condition] = {}
    remaining: Condition = True
    for name, wanted in routes.items():
        chosen[name] = all_of(remaining, wanted)
        remaining = all_of(remaining, negate(wanted))
    return {name: when for name, when in chosen.items() if when is not False}


def wgsl_type(dtype: DType) -> str:
    """The type in which WGSL computes with `dtype`."""
    if dtype is DType.BOOL:
        return "bool"
    if dtype.bits <= 32:
        return "f32" if dtype.is_float else "i32"
    return {DType.COMPLEX64: "vec2f", DType.COMPLEX128: "vec4u"}.get(dtype, "vec2u")


def vector_type(dtype: DType) -> str:
    scalar = wgsl_type(dtype)
    return f"vec4<{scalar}>" if dtype.bits <= 32 else f"array<{scalar}, 4>"
