"""Matrix products and linear layers."""

import math
from contextlib import nullcontext
from dataclasses import dataclass

from delegate.ops.aten import binary
from delegate.ops.aten.casts import cast
from delegate.ops.aten.reductions import reduce, widened
from delegate.ops.ir import view
from delegate.ops.ir.build import buffered, pad
from delegate.ops.ir.layout import Layout, Shape, dense, inner_stride
from delegate.ops.ir.primitives import Composite, Inline
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import highest, product, round_up
from delegate.ops.ir.tensor import Scalar, Tensor
from delegate.ops.ir.tracing import current, in_float32, need, need_equal, supported
from delegate.ops.kernels.matmul.kernel import Matmul
from delegate.schema.dtypes import DType

PANEL = 32  # a packed weight is stored in panels of this many columns, each spanning K
_SHORTEST_ROUNDED = 8  # activations with a smaller K are likely coordinates, and stay float32
_FEW_ROWS = 16  # with so few rows, compute (b.T @ a.T).T, to avoid transposing a large `b`


@dataclass(frozen=True)
class Product(Composite):
    """a[batch, M, K] @ b[batch, K, N], plus a bias[batch, 1, N] if there is one, in float32."""

    exact: bool = False  # its sums are never float16, though its operands may be rounded to that

    def layout(self, shape: Shape, args: tuple[Tensor, ...]) -> Layout:
        return dense(shape)

    def expand(self, result: Tensor, *args: Tensor) -> Tensor:
        a, b, *bias = args
        batches, m, n = result.shape
        kernel, is_transposed = Matmul(may_round(a, b)), False
        if b.is_constant and not a.is_constant:
            half_sums = kernel.half_operands and current().half_precision and not self.exact
            kernel = Matmul(kernel.half_operands, half_sums)
            operands = _along_rows(a), packed(b)
        elif _is_column_major(b) and highest(m) <= _FEW_ROWS < highest(n):
            operands, is_transposed = (view.move(b, 1, 2), buffered(view.move(a, 1, 2))), True
        elif _is_column_major(a) and not a.is_constant and highest(n) <= _FEW_ROWS < highest(m):
            # As in a LoRA's gradient.
            operands, is_transposed = (buffered(view.move(b, 1, 2)), view.move(a, 1, 2)), True
        else:
            operands = _along_rows(a), _along_rows(b)
        shape = (batches, n, m) if is_transposed else result.shape
        with in_float32() if self.exact else nullcontext():
            y = Tensor(kernel, operands, shape, DType.FLOAT32)
        y = view.move(y, 1, 2) if is_transposed else y
        return binary.add(y, widened(bias[0])) if bias else y


def product_of(a: Tensor, b: Tensor, bias: Tensor | None = None, exact: bool = False) -> Tensor:
    """Makes a `Product`. The caller checks the shapes."""
    shape = (a.shape[0], a.shape[1], b.shape[2])
    args = (a, b) if bias is None else (a, b, view.reshape(bias, (shape[0], 1, shape[2])))
    return Tensor(Product(exact), args, shape, DType.FLOAT32)


def may_round(a: Tensor, *others: Tensor) -> bool:
    """Whether a product may take its operands as float16. `a` has the inner dim last."""
    if all(x.dtype is DType.FLOAT16 for x in (a, *others)):
        return True
    if not current().half_precision or current().wide or not all(x.is_roundable for x in others):
        return False
    by_weights = all(x.is_constant for x in others)
    return by_weights or (a.is_roundable and highest(a.shape[-1]) >= _SHORTEST_ROUNDED)


def _is_column_major(x: Tensor) -> bool:
    _, down, along = map(inner_stride, x.layout.dims)
    return down == 1 and along > 1 and not isinstance(view.unviewed(x).primitive, Inline)


def _along_rows(x: Tensor) -> Tensor:
    """`x` in row-major order, since tiles are loaded along the last dim. It may be a copy."""
    return buffered(x) if _is_column_major(x) else x


def packed(weight: Tensor) -> Tensor:
    """A weight [batch, K, N] in panels, with its columns padded to fill the last one."""
    batches, k, n = weight.shape
    assert isinstance(n, int)
    panel = min(PANEL, n + -n % (8 if weight.is_roundable else 4)) or PANEL
    columns = round_up(n, panel)
    weight = pad(weight, [(0, 0), (0, 0), (0, columns - n)])
    panels = view.reshape(weight, (batches, k, columns // panel, panel))
    return view.reshape(buffered(panels, (0, 2, 1, 3), half_storage=True), (batches, k, columns))


def _matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, exact: bool = False) -> Tensor:
    """a @ b + bias[N], with PyTorch's broadcasting. Floats give float32."""
    need(a.rank > 0 and b.rank > 0, "cannot multiply scalars as matrices")
    kept = (*a.shape[-2:-1], *b.shape[1:][-1:])
    a = view.unsqueeze(a, 0) if a.rank == 1 else a
    b = view.unsqueeze(b, 1) if b.rank == 1 else b
    m, n = a.shape[-2], b.shape[-1]
    k = need_equal(a.shape[-1], b.shape[-2], "the inner sizes")
    batch = view.broadcast_shape(a.shape[:-2], b.shape[:-2])
    if not (a.dtype.is_float and b.dtype.is_float):
        y = reduce(binary.mul(view.unsqueeze(a, -1), view.unsqueeze(b, -3)), [-2], "sum")
        return view.reshape(y if bias is None else binary.add(y, bias), (*batch, *kept))
    supported(max(a.dtype.bits, b.dtype.bits) <= 32, "float64 products are not computed")
    a = view.expand(a, (*batch, m, k))
    b = view.expand(b, (*b.shape[:-2], k, n))
    if product(b.shape[:-2]) == 1:  # one matrix serves the whole batch
        a, b = view.reshape(a, (1, product(batch) * m, k)), view.reshape(b, (1, k, n))
    else:
        a, b = (view.merge(x, len(batch), 1, 1) for x in (a, view.expand(b, (*batch, k, n))))
    bias = bias and view.expand(bias, (a.shape[0], 1, n))
    return view.reshape(product_of(a, b, bias, exact), (*batch, *kept))


def scores_of(q: Tensor, k: Tensor) -> Tensor:
    """q @ k.mT, stored as float32 in either precision, as the attention kernel keeps it."""
    return _matmul(widened(q), view.move(k, -1, -2), exact=True)


@op(
    "aten.matmul.default",
    "aten.mm.default",
    "aten.bmm.default",
    "aten.mv.default",
    "aten.dot.default",
)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return cast(_matmul(a, b), a.dtype)


@op("aten.linear.default")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    need(weight.rank in (1, 2), "the weight must have 1 or 2 dims, but it is {}", weight)
    return addmm(bias, x, view.move(weight, 0, -1))


@op("aten.addmm.default", "aten.baddbmm.default")
def addmm(bias: Tensor | None, a: Tensor, b: Tensor, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    if beta == 0:  # PyTorch then ignores the bias, even a NaN in it
        bias = None
    if bias and alpha == 1 and beta == 1 and b.rank > 1 and bias.shape == b.shape[-1:]:
        return cast(_matmul(a, b, bias), a.dtype)
    y = _matmul(a, b)
    if not y.dtype.is_float and not y.dtype.is_complex:
        is_finite = all(math.isfinite(n) for n in (alpha, beta) if isinstance(n, float))
        need(is_finite, "alpha and beta must be finite for integers")
        alpha, beta = (int(n) if isinstance(n, float) else n for n in (alpha, beta))
    y = y if alpha == 1 else binary.mul(y, alpha)
    if bias is not None:
        y = binary.add(y, view.expand(cast(bias, y.dtype), y.shape), beta)
    return cast(y, a.dtype)
