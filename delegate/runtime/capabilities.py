"""Describes an open device to the compiler."""

from delegate.ops.ir.caps import Caps, MatrixShape
from delegate.ops.kernels.tuning.costs import ANY_MATRIX
from delegate.runtime.adapters import setting
from delegate.runtime.backends.interface import Adapter, Gpu
from delegate.runtime.tunings import Tuning

_MATRIX_FEATURE = "chromium-experimental-subgroup-matrix"
_SUBGROUP_FEATURES = ("subgroup", "subgroups")  # only the standard, second one has an `enable`
WANTED_FEATURES = ("shader-f16", "timestamp-query", *_SUBGROUP_FEATURES, _MATRIX_FEATURE)
_LARGEST_PART = 1 << 31

# With DELEGATE_TUNING=fixed, these stand for the cores that are otherwise counted.
_FIXED_CORES = {"DiscreteGPU": 48, "CPU": 4}
_LLVMPIPE_LOOP_BUDGET = 65535
# Metal has 31 buffer slots, which the parameters and wgpu's table of sizes share with storage.
_METAL_STORAGE_BINDINGS = 29


def matrix_shape(adapter: Adapter) -> MatrixShape | None:
    """The largest product that the kernels can use, with f16 operands if there is one."""
    usable = [
        shape
        for shape in adapter.matrices
        if {shape.M, shape.N, shape.K} <= {8, 16}
        and (
            shape.operand == "f32" or (shape.operand == "f16" and "shader-f16" in adapter.features)
        )
    ]
    best = max(usable, key=lambda s: (s.operand == "f16", s.M * s.N * s.K), default=None)
    return best and best._replace(is_emulated=adapter.kind == "CPU")


def capabilities(gpu: Gpu, portable: bool, tuning: Tuning) -> Caps:
    adapter, limits = gpu.adapter, gpu.limits
    part = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], _LARGEST_PART)
    is_fixed = setting("DELEGATE_TUNING", "auto", "fixed") == "fixed"
    wish = setting("DELEGATE_MATRIX", "auto", "always", "never")
    # A software adapter only emulates its matrices.
    is_wanted = wish == "always" or (wish == "auto" and adapter.kind != "CPU")
    has_matrices = gpu.features >= {
        _MATRIX_FEATURE,
        "subgroups",
        *adapter.features & {"shader-f16"},
    }
    has_subgroups = not gpu.features.isdisjoint(_SUBGROUP_FEATURES)
    return Caps(
        cores=_FIXED_CORES.get(adapter.kind, Caps.cores) if is_fixed else tuning.cores,
        costs=Caps.costs if is_fixed else tuning.costs,
        barred_routes=tuning.barred_routes,
        workgroup_bytes=limits["max-compute-workgroup-storage-size"],
        storage_bindings=min(
            limits["max-storage-buffers-per-shader-stage"],
            limits["max-bindings-per-bind-group"] - 1,  # the parameters take one
            *[_METAL_STORAGE_BINDINGS] * (adapter.api == "Metal"),
        ),
        binding_bytes=1 << (part.bit_length() - 1),
        f16="shader-f16" in gpu.features,
        # FXC only emulates packed dot products.
        int8_dots=not portable and adapter.api in ("Vulkan", "D3D12") and not adapter.has_fxc,
        fxc=adapter.has_fxc,
        fast_math=portable or adapter.api == "Metal",
        loop_budget=_LLVMPIPE_LOOP_BUDGET if "llvmpipe" in adapter.name else None,
        subgroup=max(1, adapter.least_subgroup) if has_subgroups else 1,
        enables_subgroups="subgroups" in gpu.features,
        matrix=matrix_shape(adapter) if is_wanted and has_matrices else None,
        forced_routes=frozenset([ANY_MATRIX] * (wish == "always")),
    )
