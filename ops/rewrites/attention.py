"""Recognises attention that a model or an exporter has written out op by op."""

import math
from dataclasses import replace
from typing import NamedTuple

from delegate.ops.aten import binary
from delegate.ops.aten.attention import attend, fits_kernel
from delegate.ops.aten.logical import where
from delegate.ops.aten.matmul import Product
from delegate.ops.aten.norms import Normalized, normalize
from delegate.ops.aten.reductions import Any
from delegate.ops.ir import view
from delegate.ops.ir.build import fill
from delegate.ops.ir.primitives import Pointwise, Reshape, View
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import current, in_float32
from delegate.ops.kernels.attention.kernel import ABSORBS_SCORES, Attention
from delegate.ops.rewrites.rules import (
    Uses,
    beside_number,
    number_in,
    operand_of,
    operands_of,
    rule,
    unexpanded,
)
from delegate.schema.dtypes import DType


def _unreshaped(x: Tensor) -> Tensor:
    while isinstance(x.primitive, Reshape):
        x = x.args[0]
    return x


@rule(Pointwise)
def recognise_safe_softmax(y: Tensor, uses: Uses) -> Tensor | None:
    """where(not any(s != -inf), 0, softmax(s)), as PyTorch decomposes attention's softmax."""
    operands = operands_of(y, "where")
    if not operands or number_in(operands[1]) != 0:
        return None
    softmax = operands[2].primitive
    some = operand_of(unexpanded(operands[0]), "logical_not")
    if not isinstance(softmax, Normalized) or softmax.kind != "softmax" or some is None:
        return None
    hidden = (
        operand_of(some.args[0], "logical_not") if some.primitive == Any(softmax.dims) else None
    )
    (scores,) = operands[2].args
    if hidden is None or beside_number(hidden, "eq") != (scores, -math.inf):
        return None
    return normalize(scores, softmax.dims, "safe_softmax")


def _unscaled(x: Tensor) -> tuple[Tensor, float]:
    """(t, c) such that `x` is t * c, looking through views."""
    if isinstance(x.primitive, View):
        inner, factor = _unscaled(x.args[0])
        return (x if factor == 1 else Tensor(x.primitive, (inner,), x.shape, x.dtype)), factor
    quotient = operands_of(x, "div")
    divisor = number_in(quotient[1]) if quotient else None
    scaled = (quotient[0], 1 / divisor) if divisor else beside_number(x, "mul")
    is_sane = scaled and 0 < scaled[1] < math.inf and x.dtype is DType.FLOAT32
    return scaled if scaled and is_sane else (x, 1.0)


def _unscaled_operand(x: Tensor) -> tuple[Tensor, float]:
    """As `_unscaled`, but a wide operand keeps its scale, which may bring it into f16's range."""
    return (x, 1.0) if view.unviewed(x).is_wide else _unscaled(x)


class _Scores(NamedTuple):
    """product * scale + mask."""

    product: Tensor
    scale: float = 1.0
    mask: Tensor | None = None
    fills: bool = False  # whether the mask's absorbing values replace the scores, even NaN


def _scores(x: Tensor, uses: Uses, depth: int = 0) -> _Scores | None:
    """`x` as product * scale + mask, if nothing else reads it."""
    if depth > 8 or not uses.is_single(x) or x.dtype is not DType.FLOAT32:
        return None
    if isinstance(x.primitive, Product):
        return _Scores(x) if len(x.args) == 2 else None
    if isinstance(x.primitive, Reshape):
        found = _scores(x.args[0], uses, depth + 1)
        return found and found._replace(mask=found.mask and view.reshape(found.mask, x.shape))
    inner, factor = _unscaled(x)
    if factor != 1 and isinstance(x.primitive, Pointwise):
        found = _scores(inner, uses, depth + 1)
        mask = found and found.mask and binary.mul(found.mask, factor)
        return found and found._replace(scale=found.scale * factor, mask=mask)
    if len(addends := operands_of(x, "add")) == 2:
        for rest, mask in (addends, addends[::-1]):
            if found := _scores(rest, uses, depth + 1):
                return found._replace(mask=binary.add(found.mask, mask) if found.mask else mask)
    elif choice := operands_of(x, "where"):
        for filled, kept in ((1, 2), (2, 1)):
            absorbs = (number_in(choice[filled]) or 0) < ABSORBS_SCORES
            if absorbs and (found := _scores(choice[kept], uses, depth + 1)):
                # Filling replaces the earlier masks too; added to them, it would overflow.
                branches = {filled: choice[filled], kept: found.mask or fill(0.0, DType.FLOAT32)}
                return found._replace(mask=where(choice[0], branches[1], branches[2]), fills=True)
    return None


@rule(Product)
def recognise_attention(y: Tensor, uses: Uses) -> Tensor | None:
    """softmax(q @ k * scale + masks) @ v."""
    weights = _unreshaped(y.args[0])
    softmax = weights.primitive
    if len(y.args) > 2 or not isinstance(softmax, Normalized) or weights.rank < 2:
        return None
    if softmax.kind not in ("softmax", "safe_softmax") or softmax.dims != (weights.rank - 1,):
        return None
    private = uses.is_single(weights) and uses.is_single(y.args[0])
    with in_float32():  # for the sums of masks, which may hold a huge fill
        found = _scores(weights.args[0], uses) if private else None
    if found is None or found.product.shape != y.args[0].shape or y.is_constant:
        return None
    product, scale, mask, fills = found
    if weights.shape[-2:] != product.shape[1:] or not fits_kernel(product.args[0], y.args[1]):
        return None
    current().source = f"{product.source}+{weights.source}+{y.source}"
    current().wide |= product.is_wide
    (q, q_scale), (k, k_scale) = map(_unscaled_operand, product.args)
    q, k, v = (view.reshape(x, (*weights.shape[:-2], *x.shape[1:])) for x in (q, k, y.args[1]))
    safe = softmax.kind == "safe_softmax"
    scale *= q_scale * k_scale
    result = attend(q, view.move(k, -1, -2), v, mask, scale, safe=safe, fills=fills)
    return view.reshape(result, y.shape)


@rule(Attention)
def fold_attention_scale(y: Tensor, uses: Uses) -> Tensor | None:
    """A number that multiplies the queries or the keys becomes part of the scale."""
    assert isinstance(y.primitive, Attention)
    (q, q_scale), (k, k_scale) = map(_unscaled_operand, y.args[:2])
    if q_scale == k_scale == 1:
        return None
    scaled = replace(y.primitive, scale=y.primitive.scale * q_scale * k_scale)
    return Tensor(scaled, (q, k, *y.args[2:]), y.shape, y.dtype)
