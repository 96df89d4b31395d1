"""The rule for activations that a model has written out op by op."""

from delegate.ops.ir.build import compute
from delegate.ops.ir.primitives import Pointwise
from delegate.ops.ir.tensor import Tensor
from delegate.ops.rewrites.rules import Uses, beside_number, operand_of, rule
from delegate.schema.dtypes import DType


@rule(Pointwise)
def tanh_as_sigmoid(y: Tensor, uses: Uses) -> Tensor | None:
    """1 + tanh(x), as in every form of GPT-2's GELU, is 2 * sigmoid(2 * x). That needs no series
    for small x, and so takes a third of the instructions."""
    shifted = beside_number(y, "add")
    if y.dtype is not DType.FLOAT32 or not shifted or shifted[1] != 1:
        return None
    x = operand_of(shifted[0], "tanh")
    if x is None or not uses.is_single(shifted[0]):
        return None
    return compute("2.0 * sigmoid(2.0 * a)", x, name="sigmoid")
