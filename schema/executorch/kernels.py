"""Turns ExecuTorch's out-variant kernels back into the functional ops that they came from."""

import re

from delegate.schema.binary.container import SCALAR_TYPES
from delegate.schema.dtypes import DType
from delegate.schema.errors import FormatError, UnsupportedError
from delegate.schema.graph import Argument, Arguments

# The functional overload, where it is not the out variant's name without "out".
_OVERLOADS = {
    "aten.add.out": "Tensor",
    "aten.all.all_out": "default",
    "aten.all.out": "dim",
    "aten.any.all_out": "default",
    "aten.any.out": "dim",
    "aten.arange.start_out": "start_step",
    "aten.avg_pool2d_backward.grad_input": "default",
    "aten.div.out": "Tensor",
    "aten.div.out_mode": "Tensor_mode",
    "aten.empty.out": "memory_format",
    "aten.max.dim_max": "dim",
    "aten.max.out": "other",
    "aten.max.unary_out": "default",
    "aten.max_pool2d_with_indices_backward.grad_input": "default",
    "aten.mean.dtype_out": "default",
    "aten.mean.out": "dim",
    "aten.min.dim_min": "dim",
    "aten.min.out": "other",
    "aten.min.unary_out": "default",
    "aten.mul.out": "Tensor",
    "aten.prod.int_out": "dim_int",
    "aten.sort.values": "default",
    "aten.sort.values_stable": "stable",
    "aten.std.out": "dim",
    "aten.sub.out": "Tensor",
    "aten.sum.IntList_out": "dim_IntList",
    "aten.topk.values": "default",
    "aten.var.out": "dim",
    "quantized_decomposed.choose_qparams.Tensor_out": "tensor",
    "quantized_decomposed.dequantize_per_tensor.Tensor_out": "tensor",
    "quantized_decomposed.quantize_per_tensor.Tensor_out": "tensor",
}
# Kernels that are an ATen op plus a memory order or a device, which mean nothing here.
_EQUIVALENTS = {
    "dim_order_ops._clone_dim_order.default": ("aten.clone.default", (None,)),
    "dim_order_ops._empty_dim_order.default": ("aten.empty.memory_format", (None,)),
    "dim_order_ops._to_dim_order_copy.default": ("aten._to_copy.default", (False, None)),
    "et_copy._d2h_copy.default": ("aten.clone.default", (None,)),
    "et_copy._h2d_copy.default": ("aten.clone.default", (None,)),
}
# Where dtype, layout, device and pin_memory go; the out variant has none of them.
_OPTIONS_POSITION = {
    "aten._to_copy.default": 1,
    "aten.arange.default": 1,
    "aten.arange.start_step": 3,
    "aten.empty.memory_format": 1,
    "aten.empty_like.default": 1,
    "aten.empty_strided.default": 2,
    "aten.full.default": 2,
    "aten.full_like.default": 2,
    "aten.ones.default": 1,
    "aten.ones_like.default": 1,
    "aten.rand.default": 1,
    "aten.randn.default": 1,
    "aten.randperm.default": 1,
    "aten.scalar_tensor.default": 1,
    "aten.zeros.default": 1,
    "aten.zeros_like.default": 1,
}
# Ops whose last argument is a dtype, which the file holds as a number.
_ENDS_WITH_DTYPE = {
    "aten.cumprod.default",
    "aten.cumsum.default",
    "aten.linalg_vector_norm.default",
    "aten.mean.default",
    "aten.mean.dim",
    "aten.prod.default",
    "aten.prod.dim_int",
    "aten.sum.dim_IntList",
}
_ENDS_WITH_MEMORY_FORMAT = {
    "aten._to_copy.default",
    "aten.clone.default",
    "aten.empty.memory_format",
    "aten.empty_like.default",
    "aten.full_like.default",
    "aten.ones_like.default",
    "aten.zeros_like.default",
}
# Our own files note a complex dtype in their record, since upstream's schema omits these codes.
_SCALAR_TYPES = SCALAR_TYPES | {9: DType.COMPLEX64, 10: DType.COMPLEX128}
_MUTATED = {
    "adamw_step": (0, 1, 2),
    "sdpa_with_kv_cache": (3, 4),
    "update_cache": (1,),
    "update_cache_with_indices": (1,),
}


def scalar_type(code: Argument) -> DType:
    if type(code) is not int or not 0 <= code < 30:
        raise FormatError("a dtype's code is damaged")
    if code not in _SCALAR_TYPES:
        raise UnsupportedError(f"ExecuTorch's scalar type {code} is not supported")
    return _SCALAR_TYPES[code]


def mutated_positions(name: str, arg_count: int) -> list[int]:
    """The arguments that an op of ExecuTorch's changes in place."""
    positions = _MUTATED.get(name.removesuffix(".default").rpartition(".")[2])
    return [position for position in positions if position < arg_count] if positions else []


def functional_call(
    name: str, overload: str, args: Arguments, result_dtype: DType | None
) -> tuple[str, Arguments]:
    """The functional op and its arguments, given a kernel's arguments without its out tensors."""
    name = name.replace("::", ".")
    overload = _OVERLOADS.get(f"{name}.{overload}") or re.sub(r"_?out$", "", overload)
    name = f"{name}.{overload or 'default'}"
    if name in _EQUIVALENTS:
        name, rest = _EQUIVALENTS[name]
        args = (*args[:1], *rest)
    if name in _OPTIONS_POSITION:
        position = _OPTIONS_POSITION[name]
        args = (*args[:position], result_dtype, None, None, None, *args[position:])
    if name in _ENDS_WITH_MEMORY_FORMAT:
        args = (*args[:-1], None)
    if name in _ENDS_WITH_DTYPE and args and args[-1] is not None:
        args = (*args[:-1], scalar_type(args[-1]))
    return name, args
