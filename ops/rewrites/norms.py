"""Rules that fold batch norms into convolutions, and recognise norms written out op by op."""

from delegate.ops.aten import binary
from delegate.ops.aten.convolution import Convolution
from delegate.ops.aten.norms import ChannelScale, normalize
from delegate.ops.aten.reductions import Mean, widened
from delegate.ops.ir import view
from delegate.ops.ir.build import compute
from delegate.ops.ir.primitives import Pointwise
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import current
from delegate.ops.rewrites.rules import (
    Uses,
    beside_number,
    operand_of,
    operands_of,
    rule,
    unexpanded,
)
from delegate.schema.dtypes import DType


@rule(ChannelScale)
def fold_batch_norm(y: Tensor, uses: Uses) -> Tensor | None:
    """A batch norm after a convolution becomes part of its weight and bias."""
    x, scale, shift = y.args
    if not isinstance(x.primitive, Convolution) or not uses.is_single(x):
        return None
    if not all(t.is_constant for t in (scale, shift, *x.args[1:])):
        return None
    source, weight, *bias = x.args
    current().source, current().wide = f"{x.source}+{y.source}", x.is_wide or y.is_wide
    weight = binary.mul(widened(weight), view.reshape(scale, (*scale.shape, *[1] * (x.rank - 1))))
    shift = compute("a * b + c", widened(bias[0]), scale, shift) if bias else shift
    return Tensor(x.primitive, (source, weight, shift), x.shape, x.dtype)


@rule(Pointwise)
def recognise_norm(y: Tensor, uses: Uses) -> Tensor | None:
    """x / sqrt(mean(x * x) + epsilon) is an RMS norm, and a layer norm if x was centred."""
    product, quotient = operands_of(y, "mul"), operands_of(y, "div")
    forms = [(product, "rsqrt"), (product[::-1], "rsqrt"), (quotient, "sqrt")]
    for operands, root in forms if y.dtype is DType.FLOAT32 else ():
        under_root = len(operands) == 2 and operand_of(unexpanded(operands[1]), root)
        shifted = under_root and beside_number(under_root, "add")
        if not shifted or not isinstance(shifted[0].primitive, Mean):
            continue
        x, mean, (squares,) = operands[0], shifted[0].primitive, shifted[0].args
        factors = operands_of(squares, "square") * 2 or operands_of(squares, "mul")
        if len(factors) != 2 or factors[0] is not factors[1]:
            continue
        source = _before_centring(x, mean.dims)
        if source is not None and source is _before_centring(factors[0], mean.dims):
            return normalize(source, mean.dims, "layer", shifted[1])
        if factors[0] is x:
            return normalize(x, mean.dims, "rms", shifted[1])
    return None


def _before_centring(x: Tensor, dims: tuple[int, ...]) -> Tensor | None:
    """t, if `x` is t less its mean over `dims`."""
    difference = operands_of(x, "sub")
    centre = unexpanded(difference[1]) if len(difference) == 2 else None
    if centre is None or not isinstance(centre.primitive, Mean) or centre.primitive.dims != dims:
        return None
    return difference[0] if centre.args == difference[:1] else None
