"""Products that sum over two dims."""

from delegate.ops.aten.binary import add, mul
from delegate.ops.aten.casts import cast
from delegate.ops.aten.matmul import addmm, matmul
from delegate.ops.aten.reductions import reduce, widened
from delegate.ops.ir.registry import op
from delegate.ops.ir.tensor import Scalar, Tensor
from delegate.ops.ir.tracing import need, need_equal
from delegate.ops.ir.view import merge, move, reshape, unsqueeze


@op("aten.bilinear.default")
def bilinear(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    fits = weight.rank == 3 and left.rank == right.rank > 0
    need(fits, "the weight {} does not join {} and {}", weight, left, right)
    outputs, _, width = weight.shape
    need_equal(right.shape[-1], width, "the second input's and the weight's last sizes")
    rows = matmul(widened(left), merge(move(weight, 1, 0), 1, 2))
    terms = mul(reshape(rows, (*left.shape[:-1], outputs, width)), unsqueeze(right, -2))
    y = reduce(terms, [-1], "sum")
    return cast(y if bias is None else add(y, bias), left.dtype)


@op("aten.addbmm.default")
def addbmm(bias: Tensor, a: Tensor, b: Tensor, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    need(a.rank == b.rank == 3, "expected batches of matrices, found {} and {}", a, b)
    need_equal(a.shape[0], b.shape[0], "the batch sizes")
    return addmm(bias, merge(move(a, 0, 1), 1, 2), merge(b, 2, 1), beta, alpha)
