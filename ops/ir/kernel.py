"""Kernels: primitives with a WGSL template of their own, described as launches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.layout import Shape
from delegate.ops.ir.sizes import Condition, Size
from delegate.ops.ir.tensor import Primitive, Tensor
from delegate.schema.dtypes import DType


@dataclass(frozen=True, eq=False)
class Scratch:
    """Row-major memory that passes between the launches of one kernel."""

    shape: Shape
    dtype: DType
    capacity: int = 0  # elements to reserve, where the largest shapes do not need the most
    half_storage: bool = False  # float32 values, kept as float16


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
    # Splits the load into `fetch_NAME(i, j, ...) -> Fetched_NAME` and `finish_NAME(fetched)`, so
    # that other work can go between asking for memory and first using it.
    staged: bool = False
    # For a subgroup matrix's operand, "f16" or "f32": a staged load that gives 16 bytes of that
    # type as a vec4u. For f16 those are eight elements, starting at a multiple of 8.
    packed: str = ""
    # Makes a scalar store atomic: WGSL for the new value, from the old one `a` and the stored `b`.
    update: str | None = None


class Work(NamedTuple):
    """A launch's input to the cost model, besides its workgroup count. Tuning fits costs to it."""

    cost: str  # the key into the cost table
    steps: Size


@dataclass(frozen=True)
class Launch:
    """One dispatch of a template, which defines `fn body(group: u32, thread: u32)`."""

    template: str
    route: str
    reads: Mapping[str, Access]
    writes: Mapping[str, Access]
    groups: Size  # any count: past 65,535 the grid gets a second axis
    threads: int = 256
    options: Mapping[str, object] = field(default_factory=dict)  # template variables, as they are
    sizes: Mapping[str, Size] = field(default_factory=dict)  # template variables, as u32 code
    floats: Mapping[str, float] = field(default_factory=dict)  # template variables, as f32 code
    when: Condition = True
    loops: Size = 0  # the most loop iterations that one thread makes
    flops: Size = 0
    work: Work | None = None
    repeats: Size | None = None  # how many times in a row it is dispatched
    rounds_to_half: bool = False  # the template rounds to float16, and must call `watch_range`
    enables: tuple[str, ...] = ()  # WGSL extensions
    # Numbers the threads subgroup by subgroup, and gives the template `subgroup`, an index.
    by_subgroups: bool = False


@dataclass(frozen=True)
class Kernel(Primitive):
    """A primitive that runs as launches of its own. Subclasses must be frozen dataclasses."""

    # Whether it reads each element about once. Only then is costly pointwise work fused into its
    # loads.
    streams: ClassVar[bool] = True
    # Whether it stores each result exactly once. Only then can it take a fused epilogue.
    stores_once: ClassVar[bool] = True
    # Whether its float32 result may be stored as float16, under `precision="fp16"`.
    half_storage: ClassVar[bool] = False
    # Whether it updates a copy of its first argument in place, as scatter does, without loading it.
    updates_first: ClassVar[bool] = False
    # Whether its one launch is a part of `pointwise.wgsl`, which it shares with the jobs beside it.
    joins_pointwise: ClassVar[bool] = False
    # Whether its first argument is a state, which it loads and overwrites besides storing its
    # result. It works on a copy, which `build.final_state` gives.
    carries_first: ClassVar[bool] = False

    def is_fixed(self) -> bool:
        return not self.carries_first

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterable[Launch]:
        raise NotImplementedError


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
