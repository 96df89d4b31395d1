"""Writes linear and embedding layers in terms of quantized weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from delegate.export.names import ANNOTATIONS, aten
from delegate.export.quantization.experts import LINEAR_EXPERTS
from delegate.export.quantization.packed import Packed, PackedBlocks, PackedRows
from delegate.export.weights import Weights
from delegate.schema.graph import Ref


class Layer(NamedTuple):
    weight: Any
    operand: Any  # the activations, or an embedding's indices; for experts, see `as_layer`
    bias: Any = None
    is_embedding: bool = False
    is_transposed: bool = False  # the weight is [inputs, outputs], as in GPT-2
    has_plain_bias: bool = False  # one number for each output


def as_layer(node: fx.Node) -> Layer | None:
    args = node.args
    if node.target is aten.linear.default:
        bias: Any = args[2] if len(args) > 2 else node.kwargs.get("bias")
        is_plain = bias is not None and bias.meta["val"].shape == node.meta["val"].shape[-1:]
        return Layer(args[1], args[0], bias, has_plain_bias=is_plain)
    if node.target is LINEAR_EXPERTS:
        return Layer(args[1], (args[0], *args[2:]))  # x, the ids, and whether to sum
    if node.target is aten.embedding.default:
        return Layer(args[0], args[1], is_embedding=True)
    if node.target is aten.addmm.default and not node.kwargs:
        return Layer(args[2], args[1], args[0], is_transposed=True)
    if node.target is aten.mm.default and _is_widening(args[1]):
        return Layer(args[1], args[0], is_transposed=True)
    return None


def _is_widening(node: Any) -> bool:
    return node.target is aten._to_copy.default and node.kwargs == {"dtype": torch.float32}


def _feeds_only_layers(node: fx.Node) -> bool:
    layers = [as_layer(user) for user in node.users]
    return all(x and x.weight is node and node not in (x.operand, x.bias) for x in layers)


def already_packed(
    node: fx.Node, value_of: Callable[[Any], Any], weights: Weights
) -> Packed | None:
    """The weight that `node` unpacks, if torchao quantized it in a form that our kernels take.

    `value_of` gives a node's tensor if it is a parameter.
    """
    source = value_of(node.args[0]) if node.args else None
    if isinstance(source, Packed):  # the transposed levels, below
        return source
    if not isinstance(source, torch.Tensor) or source.dtype != torch.int8 or source.dim() != 2:
        return None
    if weights.state_name(source) or not source.numel():
        return None
    if node.target is aten.t.default:  # x @ levels.t().float(), which the model then scales
        users = [user for user in node.users if user.target not in ANNOTATIONS]
        is_product = all(_is_widening(user) and _feeds_only_layers(user) for user in users)
        products = [layer for user in users for layer in user.users]
        is_product &= all(layer.target is aten.mm.default for layer in products)
        return weights.adopted(source, None, 8) if is_product else None
    if str(node.target) != "torchao.dequantize_affine.default" or not _feeds_only_layers(node):
        return None
    block: Any = node.args[1]
    scales, zeros = (value_of(arg) for arg in node.args[2:4])
    if not isinstance(scales, torch.Tensor) or weights.state_name(scales) or block[0] != 1:
        return None
    is_symmetric = node.args[3] is None or (isinstance(zeros, torch.Tensor) and not zeros.any())
    if not is_symmetric or any(user.target is aten.addmm.default for user in node.users):
        return None
    if block[1] % 8 == 0 and source.min() >= -8 and source.max() <= 7:
        return weights.adopted(source, scales, 4)
    is_by_rows = block[1] == source.shape[1] and node.meta["val"].dtype == torch.float32
    return weights.adopted(source, scales, 8) if is_by_rows else None


def emit_layer(
    layer: Layer,
    packed: Packed,
    result: torch.Tensor,
    store: Callable[[torch.Tensor], Ref],
    emit: Callable[[str, tuple[Any, ...], torch.Tensor], Ref],
) -> Ref:
    """Emits a quantized layer. `emit(name, args, like)` adds a node typed as the tensor `like`."""
    if isinstance(packed, PackedBlocks):
        return _emit_blocks(layer, packed, result, store(packed.words), emit)
    assert isinstance(packed, PackedRows)
    x, weight = layer.operand, store(packed.levels)
    if layer.is_embedding and packed.bits == 4:
        scales = store(packed.scales)
        return emit(
            "et_vk.embedding_q4gsw.default", (weight, scales, packed.group_size, x, True), result
        )
    if layer.is_embedding:

        def look_up(table: Ref, dtype: torch.dtype, width: Any) -> Ref:
            like = result.new_empty((*result.shape[:-1], width), dtype=dtype)
            return emit("aten.embedding.default", (table, x, -1, False, False), like)

        levels = look_up(weight, torch.int8, result.shape[-1])
        scales = look_up(store(packed.scales), torch.float32, 1)
        return emit("aten.mul.Tensor", (levels, scales), result)

    if packed.bits == 4:
        scales = store(packed.scales_by_group)
        bias, layer = (layer.bias, Layer(None, x)) if layer.has_plain_bias else (None, layer)
        args = x, weight, scales, packed.group_size, bias
        product = emit("et_vk.linear_q4gsw.default", args, result)
    else:
        scales = store(packed.scales.flatten())
        product = emit("aten._weight_int8pack_mm.default", (x, weight, scales), result)
    if layer.bias is None:
        return product
    return emit("aten.add.Tensor", (product, layer.bias, 1), result)


def _emit_blocks(
    layer: Layer,
    packed: PackedBlocks,
    result: torch.Tensor,
    words: Ref,
    emit: Callable[[str, tuple[Any, ...], torch.Tensor], Ref],
) -> Ref:
    x, matrix = layer.operand, (words, packed.type_name, packed.rows)
    if layer.is_embedding:
        return emit("delegate.embedding_blocks.default", (*matrix, packed.columns, x), result)
    if isinstance(x, tuple):
        return emit(
            "delegate.linear_experts.default", (x[0], *matrix, packed.count, *x[1:]), result
        )
    is_fused = layer.bias is None or layer.has_plain_bias
    bias = layer.bias if is_fused else None
    product = emit("delegate.linear_blocks.default", (x, *matrix, bias), result)
    return product if is_fused else emit("aten.add.Tensor", (product, layer.bias, 1), result)
