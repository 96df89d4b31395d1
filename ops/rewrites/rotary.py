"""Rules for rotary embeddings that a model has written out op by op."""

from delegate.ops.aten.views import flip
from delegate.ops.executorch.llm import rotate_pairs
from delegate.ops.ir import view
from delegate.ops.ir.build import compute, inline, iota
from delegate.ops.ir.primitives import Assemble, Expand, Permute, Reinterpret, Reshape, Restride
from delegate.ops.ir.tensor import Tensor
from delegate.ops.rewrites.rules import Uses, operand_of, operands_of, rule
from delegate.schema.dtypes import DType


@rule(Assemble)
def rotate_half_as_view(y: Tensor, uses: Uses) -> Tensor | None:
    """cat(-x[..., h:], x[..., :h]) becomes a view of x and a sign, which fuse into the reader."""
    assert isinstance(y.primitive, Assemble)
    if len(y.args) != 2 or not (y.dtype.is_float and y.dtype.bits <= 32 and y.rank):
        return None
    upper, lower = operand_of(y.args[0], "neg"), y.args[1]
    last, half = y.rank - 1, lower.shape[-1]
    if (
        upper is None
        or not lower.args
        or upper.args != lower.args
        or lower.args[0].shape != y.shape
    ):
        return None
    slices = tuple(Restride(last, start, ((half, 1),), False) for start in (half, 0))
    places = tuple((*[(0, 1)] * last, (start, 1)) for start in (0, half))
    if (upper.primitive, lower.primitive) != slices or y.primitive.places != places:
        return None
    swapped = flip(view.reshape(lower.args[0], (*y.shape[:-1], 2, half)), [last])
    signed = compute("negate_if(a, b == 0)", swapped, iota((2, 1)), name="negate_if", cheap=True)
    return view.reshape(signed, y.shape)


def complex_product_in_pairs(y: Tensor) -> Tensor | None:
    """view_as_real(view_as_complex(x) * view_as_complex(table)) in real arithmetic, which fuses."""
    if not isinstance(y.primitive, Reinterpret) or y.dtype is not DType.FLOAT32:
        return None
    (product,) = y.args[0].args
    if product.dtype is not DType.COMPLEX64 or y.shape != (*product.shape, 2):
        return None
    x, table = [_as_pairs(factor) for factor in operands_of(product, "mul")] or (None, None)
    if x is None or table is None:
        return None
    cos, sin = (view.narrow(table, table.rank - 1, part, 1) for part in (0, 1))
    return rotate_pairs(inline(x), cos, sin, -1)


def _as_pairs(z: Tensor) -> Tensor | None:
    """The floats [..., 2] of which the complex `z` is a view, if there are any."""
    step, shape = z.primitive, (*z.shape, 2)
    if isinstance(step, Reinterpret):
        (source,) = z.args[0].args
        return source if (source.dtype, source.shape) == (DType.FLOAT32, shape) else None
    pairs = _as_pairs(z.args[0]) if isinstance(step, Reshape | Expand | Permute) else None
    if pairs and isinstance(step, Permute):
        return view.permute(pairs, (*step.order, z.rank))
    return pairs and (view.expand if isinstance(step, Expand) else view.reshape)(pairs, shape)
