"""What the compiler knows about a device: its limits, its features and its kernels' costs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class MatrixShape(NamedTuple):
    """A subgroup matrix product that the device has: [M, K] by [K, N], summed in f32."""

    M: int
    N: int
    K: int
    operand: str  # "f16" or "f32"
    subgroup_sizes: tuple[int, int]  # the fewest and the most threads that share one matrix
    is_emulated: bool = False  # each product expands to much code, so kernels do not unroll them

    @property
    def per_vector(self) -> int:
        """The operand's elements in 16 bytes."""
        return 8 if self.operand == "f16" else 4


class Cost(NamedTuple):
    """A kernel's time on one core, in nanoseconds: a cost per wave plus a cost per workgroup."""

    resident: int  # occupancy: the workgroups that a core runs at once, which form one wave
    wave: int
    wave_step: int  # per wave and loop step: the latency that occupancy cannot hide
    group: int
    group_step: int


class MergeCost(NamedTuple):
    """The time of the launch that combines the partial results of a split kernel."""

    nanoseconds: int
    floats_per_nanosecond: int


@dataclass(frozen=True, eq=False)
class CostTable:
    """A device's costs, by route. Missing ones come from `ops/kernels/tuning/reference.json`."""

    kernels: Mapping[str, Cost] = field(default_factory=dict)
    merges: Mapping[str, MergeCost] = field(default_factory=dict)


_UNMEASURED = CostTable()


@dataclass(frozen=True)
class Caps:
    """A device's capabilities. The defaults are WebGPU's portable limits."""

    cores: int = 16  # compute units; WebGPU does not report them, so they are measured
    workgroup_bytes: int = 16384
    storage_bindings: int = 8
    binding_bytes: int = 128 << 20
    f16: bool = False
    int8_dots: bool = False  # whether `dot4I8Packed` is likely to be one instruction
    fast_math: bool = True  # whether arithmetic on infinities may be undefined, as on Metal
    fxc: bool = False  # whether the compiler is FXC, which needs short shaders, and few constants
    loop_budget: int | None = None  # iterations after which the driver silently ends a loop
    subgroup: int = 1  # every subgroup has at least so many threads; 1 without the feature
    enables_subgroups: bool = True  # whether WGSL needs `enable subgroups`, which wgpu refuses
    matrix: MatrixShape | None = None
    costs: CostTable = _UNMEASURED
    barred_routes: frozenset[str] = frozenset()  # found to give wrong results on this device
    # For tests and tuning: routes to take wherever they apply, and what the compiler may do.
    forced_routes: frozenset[str] = frozenset()
    fuse: bool = True
    specialise: bool = True  # whether fixed sizes are written into the shaders
