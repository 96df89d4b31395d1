"""Horizontal fusion: layers on one input, such as Q, K and V, become one product."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from delegate.ops.aten.matmul import Product
from delegate.ops.aten.reductions import widened
from delegate.ops.aten.views import concatenate
from delegate.ops.executorch.quantized_matmul import QuantizedProduct
from delegate.ops.ir import view
from delegate.ops.ir.build import fill
from delegate.ops.ir.layout import Shape
from delegate.ops.ir.primitives import Stored
from delegate.ops.ir.sizes import divides
from delegate.ops.ir.tensor import Tensor
from delegate.ops.rewrites.quantized import joined_weights, sibling_kind
from delegate.ops.rewrites.rules import Uses, rule
from delegate.schema.dtypes import DType


@rule(Product, QuantizedProduct)
def join_sibling_layers(y: Tensor, uses: Uses) -> Tensor | None:
    """`y` as a slice of the product by all its siblings' weights, which CSE then shares."""
    if (kind := _kind(y)) is None:
        return None
    # In the file's order, so that every plan of a program shares the concatenated weights.
    siblings = (other for other in uses.readers(y.args[0]) if _kind(other) == kind)
    layers = sorted(siblings, key=lambda layer: _weight_serial(layer.args[1]))
    is_mine = [layer.args[1:] == y.args[1:] for layer in layers]
    if len(layers) < 2 or not any(is_mine):
        return None
    start = sum(layer.shape[-1] for layer in layers[: is_mine.index(True)])
    joined = _joined(y, layers)
    return joined and view.narrow(joined, y.rank - 1, start, y.shape[-1])


def _kind(y: Tensor) -> Hashable | None:
    """Equal for products that can be joined, and None for one that cannot."""
    if not isinstance(y.primitive, Product):
        kernel = sibling_kind(y)
        return kernel and (kernel, y.is_wide)
    has_weights = not y.is_constant and all(arg.is_constant for arg in y.args[1:])
    # These decide the storage dtype.
    kind = y.args[1].dtype, y.args[1].is_roundable, y.is_wide, y.primitive
    return kind if has_weights and divides(4, y.shape[2]) else None


def _weight_serial(x: Tensor) -> int:
    while x.args:
        x = x.args[0]
    return x.primitive.serial if isinstance(x.primitive, Stored) else -1


def _joined(y: Tensor, layers: Sequence[Tensor]) -> Tensor | None:
    x, weights = y.args[0], [layer.args[1] for layer in layers]
    if not isinstance(y.primitive, QuantizedProduct):
        args = x, concatenate(weights, 2), *_joined_bias(layers, 2, (y.shape[0], 1))
        return Tensor(y.primitive, args, (*y.shape[:2], args[1].shape[2]), y.dtype)
    if (found := joined_weights(layers)) is None:
        return None
    bias = _joined_bias(layers, y.primitive.kernel.operands, ())
    shape = y.shape[0], sum(layer.shape[1] for layer in layers)
    joined = replace(y.primitive, kernel=found[0], biased=bool(bias))
    return Tensor(joined, (x, *found[1], *bias), shape, y.dtype)


def _joined_bias(layers: Sequence[Tensor], position: int, leading: Shape) -> list[Tensor]:
    """The biases at that argument position as one, with zeros where a layer has none."""
    if not any(layer.args[position:] for layer in layers):
        return []
    biases = [
        widened(layer.args[position])
        if layer.args[position:]
        else fill(0.0, DType.FLOAT32, (*leading, layer.shape[-1]))
        for layer in layers
    ]
    return [concatenate(biases, len(leading))]
