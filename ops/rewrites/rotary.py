"""The rule for rotary embeddings that a model has written out op by op."""

from delegate.ops.aten.views import flip
from delegate.ops.ir import view
from delegate.ops.ir.build import compute, iota
from delegate.ops.ir.primitives import Assemble, Restride
from delegate.ops.ir.tensor import Tensor
from delegate.ops.rewrites.rules import Uses, operand_of, rule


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
