"""ATen forms of the primitives that torch's deeper decompositions end in."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten, prims = torch.ops.aten, torch.ops.prims

_SAME_NAME = """
    abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor
    cat ceil clone cos cosh digamma eq erf erfc exp exp2 expm1 floor fmod ge gt hypot isfinite le
    lgamma log log10 log1p log2 lt maximum minimum mul ne neg pow reciprocal remainder round rsqrt
    sign signbit sin sinh sqrt sub tan tanh trunc where
"""


def _broadcast_in_dim(x: Tensor, shape: Sequence[int], dims: Sequence[int]) -> Tensor:
    for dim in range(len(shape)):
        if dim not in dims:
            x = x.unsqueeze(dim)
    return x.expand(shape)


def _divide(x: Tensor, y: Tensor) -> Tensor:
    result_type = torch.result_type(x, y)
    is_exact = not (result_type.is_floating_point or result_type.is_complex)
    return torch.div(x, y, rounding_mode="trunc" if is_exact else None)


def _iota(length: int, *, start: int, step: int, dtype: torch.dtype, **_: Any) -> Tensor:
    return torch.arange(length, dtype=dtype) * step + start


def _sum(x: Tensor, dims: list[int], *, output_dtype: torch.dtype | None = None) -> Tensor:
    return x.sum(dims, dtype=output_dtype or x.dtype) if dims else x.clone()


PRIMS: dict[Any, Callable[..., Tensor]] = {
    **{getattr(prims, name).default: getattr(aten, name) for name in _SAME_NAME.split()},
    prims.amax.default: lambda x, dims, **_: x.amax(dims) if dims else x.clone(),
    prims.amin.default: lambda x, dims, **_: x.amin(dims) if dims else x.clone(),
    prims.broadcast_in_dim.default: _broadcast_in_dim,
    prims.collapse_view.default: torch.flatten,
    prims.convert_element_type.default: lambda x, dtype: aten._to_copy(x, dtype=dtype),
    prims.div.default: _divide,
    prims.fmax.default: lambda x, y: torch.where((x > y) | (y != y), x, y),
    prims.fmin.default: lambda x, y: torch.where((x < y) | (y != y), x, y),
    prims.iota.default: _iota,
    prims.rev.default: torch.flip,
    prims.split_dim.default: lambda x, dim, outer: x.unflatten(dim, (outer, x.shape[dim] // outer)),
    prims.squeeze.default: aten.squeeze.dims,
    prims.sum.default: _sum,
    prims.transpose.default: torch.permute,
    prims.var.default: lambda x, dims, correction=1, **_: torch.var(x, dims, correction=correction),
    prims.view_of.default: aten.alias.default,
}
