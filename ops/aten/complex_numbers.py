"""Making and conjugating complex numbers."""

from delegate.ops.aten.formula import Formula
from delegate.ops.aten.unary import neg
from delegate.ops.ir.build import compute
from delegate.ops.ir.registry import op
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import supported
from delegate.schema.dtypes import DType

_CONJUGATE = Formula(
    "conj", c64="vec2f(a.x, -a.y)", c128="a ^ vec4u(0u, 0u, 0u, SIGN_BIT)", cheap=True
)


@op("aten.complex.default")
def from_parts(real: Tensor, imaginary: Tensor) -> Tensor:
    if real.dtype is imaginary.dtype is DType.FLOAT64:
        return compute("vec4u(a, b)", real, imaginary, dtype=DType.COMPLEX128, cheap=True)
    return _from_floats("vec2f(a, b)", real, imaginary)


@op("aten.polar.default")
def polar(size: Tensor, angle: Tensor) -> Tensor:
    return _from_floats("a * unit_circle(b)", size, angle)


def _from_floats(code: str, a: Tensor, b: Tensor) -> Tensor:
    supported(a.dtype is b.dtype is DType.FLOAT32, f"needs float32, not {a.dtype} and {b.dtype}")
    return compute(code, a, b, dtype=DType.COMPLEX64)


@op("aten._conj.default", "aten._conj_copy.default", "aten._conj_physical.default")
def conjugate(x: Tensor) -> Tensor:
    return _CONJUGATE(x) if x.dtype.is_complex else x


@op("aten._neg_view.default", "aten._neg_view_copy.default")
def negated_view(x: Tensor) -> Tensor:
    """A lazy negation, which PyTorch emits for the imaginary part of a conjugate."""
    return neg(x)
