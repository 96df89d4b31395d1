"""Writes linear and embedding layers in terms of quantized weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from delegate.export.names import aten
from delegate.export.quantize import GROUP
from delegate.export.weights import Packed
from delegate.schema.graph import Ref


class Layer(NamedTuple):
    weight: Any
    operand: Any  # the activations, or an embedding's indices
    bias: Any = None
    is_embedding: bool = False
    is_transposed: bool = False  # the weight is [inputs, outputs], as in GPT-2


def as_layer(node: fx.Node) -> Layer | None:
    args = node.args
    if node.target is aten.linear.default:
        return Layer(args[1], args[0], args[2] if len(args) > 2 else node.kwargs.get("bias"))
    if node.target is aten.embedding.default:
        return Layer(args[0], args[1], is_embedding=True)
    if node.target is aten.addmm.default and not node.kwargs:
        return Layer(args[2], args[1], args[0], is_transposed=True)
    return None


def emit_layer(
    layer: Layer,
    packed: Packed,
    result: torch.Tensor,
    store: Callable[[torch.Tensor], Ref],
    emit: Callable[[str, tuple[Any, ...], torch.Tensor], Ref],
) -> Ref:
    """`layer` holds our values. `emit(name, args, like)` adds a node whose result is like that."""
    x, weight = layer.operand, store(packed.levels)
    if layer.is_embedding and packed.bits == 4:
        scales = store(packed.scales)
        return emit("et_vk.embedding_q4gsw.default", (weight, scales, GROUP, x, True), result)
    if layer.is_embedding:

        def look_up(table: Ref, dtype: torch.dtype, width: Any) -> Ref:
            like = result.new_empty((*result.shape[:-1], width), dtype=dtype)
            return emit("aten.embedding.default", (table, x, -1, False, False), like)

        levels = look_up(weight, torch.int8, result.shape[-1])
        scales = look_up(store(packed.scales), torch.float32, 1)
        return emit("aten.mul.Tensor", (levels, scales), result)

    if packed.bits == 4:
        scales = store(packed.scales_by_group)
        product = emit("et_vk.linear_q4gsw.default", (x, weight, scales, GROUP, None), result)
    else:
        scales = store(packed.scales.flatten())
        product = emit("aten._weight_int8pack_mm.default", (x, weight, scales), result)
    if layer.bias is None:
        return product
    return emit("aten.add.Tensor", (product, layer.bias, 1), result)
