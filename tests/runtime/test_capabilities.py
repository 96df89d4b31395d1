"""What the compiler is told of devices that are not at hand."""

import copy
from dataclasses import replace

import pytest

from delegate.runtime.backends.wgpu import WgpuGpu
from delegate.runtime.capabilities import capabilities
from delegate.runtime.tunings import Tuning


def gpu_as(device, features=(), **adapter):
    gpu = copy.copy(device.gpu)
    gpu.features = frozenset(features)
    gpu.adapter = replace(gpu.adapter, features=gpu.features, **adapter)
    gpu.limits = {**gpu.limits, "max-storage-buffers-per-shader-stage": 31}
    return gpu


def caps_as(device, features=(), **adapter):
    return capabilities(gpu_as(device, features, **adapter), False, Tuning(8, peak_flops=1e12))


def test_metal_keeps_two_buffer_slots_free(device):
    assert caps_as(device, api="Metal").storage_bindings == 29
    assert caps_as(device, api="Vulkan").storage_bindings == 31


def test_packed_dot_products_are_not_used_where_fxc_emulates_them(device):
    assert not caps_as(device, api="D3D12").int8_dots
    assert caps_as(device, ["shader-f16"], api="D3D12").int8_dots


@pytest.mark.parametrize(
    ("api", "features", "is_fxc"),
    [("D3D12", [], True), ("D3D12", ["shader-f16"], False), ("Vulkan", [], False)],
)
def test_the_compiler_and_the_backend_agree_on_fxc(device, api, features, is_fxc):
    assert caps_as(device, features, api=api).fxc == is_fxc
    assert ("fxc_one" in WgpuGpu._adapted(gpu_as(device, features, api=api), "x % 4u")) == is_fxc


def test_only_metal_needs_finite_arithmetic(device):
    found = [caps_as(device, api=api).fast_math for api in ("Metal", "Vulkan", "D3D12")]
    assert found == [True, False, False]
