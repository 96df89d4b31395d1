"""Recognises norms and attention that a model or an exporter has written out op by op."""

import math
from typing import NamedTuple

from delegate.ops.aten import binary
from delegate.ops.aten.attention import attend, fits_kernel
from delegate.ops.aten.logical import where
from delegate.ops.aten.matmul import Product
from delegate.ops.aten.norms import Normalized, normalize
from delegate.ops.aten.reductions import Any, Mean
from delegate.ops.ir import view
from delegate.ops.ir.build import fill, filled_with
from delegate.ops.ir.primitives import Expand, Pointwise, Reshape, View
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import current
from delegate.ops.kernels.attention.kernel import ABSORBS_SCORES
from delegate.ops.rewrites.rules import Graph, operands_of, rule
from delegate.schema.dtypes import DType


def _only(x: Tensor, name: str) -> Tensor | None:
    """The argument of `x`, if it is the unary op of that name."""
    return next(iter(operands_of(x, name)), None)


def _unexpanded(x: Tensor) -> Tensor:
    return x.args[0] if isinstance(x.primitive, Expand) else x


def _unreshaped(x: Tensor) -> Tensor:
    while isinstance(x.primitive, Reshape):
        x = x.args[0]
    return x


def _number(x: Tensor) -> float | None:
    value = filled_with(x)
    return float(value) if isinstance(value, int | float) else None


def _beside_number(x: Tensor, name: str) -> tuple[Tensor, float] | None:
    """(t, c), if `x` is the commutative op of that name on a tensor and a number."""
    operands = operands_of(x, name)
    for tensor, other in (operands, operands[::-1]) if len(operands) == 2 else ():
        if (value := _number(other)) is not None:
            return tensor, value
    return None


@rule(Pointwise, stage=1)
def _norm(y: Tensor, graph: Graph) -> Tensor | None:
    """x / sqrt(mean(x * x) + epsilon) is an RMS norm, and a layer norm if x was centred."""
    product, quotient = operands_of(y, "mul"), operands_of(y, "div")
    forms = [(product, "rsqrt"), (product[::-1], "rsqrt"), (quotient, "sqrt")]
    for operands, root in forms if y.dtype is DType.FLOAT32 else ():
        under_root = len(operands) == 2 and _only(_unexpanded(operands[1]), root)
        shifted = under_root and _beside_number(under_root, "add")
        if not shifted or not isinstance(shifted[0].primitive, Mean):
            continue
        x, mean, (squares,) = operands[0], shifted[0].primitive, shifted[0].args
        if operands_of(squares, "square") != (x,) and operands_of(squares, "mul") != (x, x):
            continue
        difference = operands_of(x, "sub")
        centre = _unexpanded(difference[1]) if len(difference) == 2 else None
        if centre and centre.primitive == mean and centre.args == difference[:1]:
            return normalize(difference[0], mean.dims, "layer", shifted[1])
        return normalize(x, mean.dims, "rms", shifted[1])
    return None


@rule(Pointwise)
def _safe_softmax(y: Tensor, graph: Graph) -> Tensor | None:
    """where(not any(s != -inf), 0, softmax(s)), as PyTorch decomposes attention's softmax."""
    operands = operands_of(y, "where")
    if not operands or _number(operands[1]) != 0:
        return None
    softmax = operands[2].primitive
    some = _only(_unexpanded(operands[0]), "logical_not")
    if not isinstance(softmax, Normalized) or softmax.kind != "softmax" or some is None:
        return None
    hidden = _only(some.args[0], "logical_not") if some.primitive == Any(softmax.dims) else None
    (scores,) = operands[2].args
    if hidden is None or _beside_number(hidden, "eq") != (scores, -math.inf):
        return None
    return normalize(scores, softmax.dims, "safe_softmax")


def _unscaled(x: Tensor) -> tuple[Tensor, float]:
    """(t, c) such that `x` is t * c, looking through views."""
    if isinstance(x.primitive, View):
        inner, factor = _unscaled(x.args[0])
        return (x if factor == 1 else Tensor(x.primitive, (inner,), x.shape, x.dtype)), factor
    quotient = operands_of(x, "div")
    divisor = _number(quotient[1]) if quotient else None
    scaled = (quotient[0], 1 / divisor) if divisor else _beside_number(x, "mul")
    is_sane = scaled and 0 < scaled[1] < math.inf and x.dtype is DType.FLOAT32
    return scaled if scaled and is_sane else (x, 1.0)


class _Scores(NamedTuple):
    """product * scale + mask."""

    product: Tensor
    scale: float = 1.0
    mask: Tensor | None = None
    fills: bool = False  # whether the mask's absorbing values replace the scores, even NaN


def _scores(x: Tensor, graph: Graph, depth: int = 0) -> _Scores | None:
    """`x` in that form, if nothing else reads it."""
    if depth > 8 or not graph.is_private(x) or x.dtype is not DType.FLOAT32:
        return None
    if isinstance(x.primitive, Product):
        return _Scores(x) if len(x.args) == 2 else None
    if isinstance(x.primitive, Reshape):
        found = _scores(x.args[0], graph, depth + 1)
        return found and found._replace(mask=found.mask and view.reshape(found.mask, x.shape))
    inner, factor = _unscaled(x)
    if factor != 1 and isinstance(x.primitive, Pointwise):
        found = _scores(inner, graph, depth + 1)
        mask = found and found.mask and binary.mul(found.mask, factor)
        return found and found._replace(scale=found.scale * factor, mask=mask)
    if len(addends := operands_of(x, "add")) == 2:
        for rest, mask in (addends, addends[::-1]):
            if found := _scores(rest, graph, depth + 1):
                return found._replace(mask=binary.add(found.mask, mask) if found.mask else mask)
    elif choice := operands_of(x, "where"):
        for filled, kept in ((1, 2), (2, 1)):
            absorbs = (_number(choice[filled]) or 0) < ABSORBS_SCORES
            if absorbs and (found := _scores(choice[kept], graph, depth + 1)):
                # Filling replaces the earlier masks too; added to them, it would overflow.
                branches = {filled: choice[filled], kept: found.mask or fill(0.0, DType.FLOAT32)}
                return found._replace(mask=where(choice[0], branches[1], branches[2]), fills=True)
    return None


@rule(Product, stage=1)
def _attention(y: Tensor, graph: Graph) -> Tensor | None:
    """softmax(q @ k * scale + masks) @ v."""
    weights = _unreshaped(y.args[0])
    softmax = weights.primitive
    if len(y.args) > 2 or not isinstance(softmax, Normalized) or weights.rank < 2:
        return None
    if softmax.kind not in ("softmax", "safe_softmax") or softmax.dims != (weights.rank - 1,):
        return None
    private = graph.is_private(weights) and graph.is_private(y.args[0])
    found = _scores(weights.args[0], graph) if private else None
    if found is None or found.product.shape != y.args[0].shape or y.is_constant:
        return None
    product, scale, mask, fills = found
    if weights.shape[-2:] != product.shape[1:] or not fits_kernel(product.args[0], y.args[1]):
        return None
    current().source = f"{product.source}+{weights.source}+{y.source}"
    (q, q_scale), (k, k_scale) = map(_unscaled, product.args)
    q, k, v = (view.reshape(x, (*weights.shape[:-2], *x.shape[1:])) for x in (q, k, y.args[1]))
    safe = softmax.kind == "safe_softmax"
    scale *= q_scale * k_scale
    result = attend(q, view.move(k, -1, -2), v, mask, scale, safe=safe, fills=fills)
    return view.reshape(result, y.shape)
