"""Activations and clamps, each kept as one expression."""

import math

from delegate.ops.aten.binary import maximum, minimum
from delegate.ops.aten.casts import cast, constant_value
from delegate.ops.aten.formula import Formula, register
from delegate.ops.aten.promotion import result_dtype
from delegate.ops.ir import view
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import equal
from delegate.ops.ir.tensor import Operand, Scalar, Tensor
from delegate.ops.ir.tracing import need

silu = Formula("silu", "gated(a, a)")
for _formula in (
    Formula("relu", "relu(a)", "max(a, 0)", "i64_max(a, vec2u())", closed=True, cheap=True),
    Formula("sigmoid", "sigmoid(a)", floats=True),
    silu,
    Formula("mish", "mish(a)"),
    Formula("hardswish", "a * hard_gate(a)"),
    Formula("hardsigmoid", "keep_nan(a, hard_gate(a))"),
):
    register(_formula, 1)

_GELU = {"none": Formula("gelu", "gelu(a)"), "tanh": Formula("gelu_tanh", "gelu_tanh(a)")}
_LOG_SIGMOID = Formula("log_sigmoid", "-softplus(-a)")
_LEAKY = Formula("leaky_relu", "select(a * b, a, a > 0.0)")
_ELU = Formula("elu", "select(b * expm1(a * d), a, a > 0.0) * c")
_SOFTPLUS = Formula("softplus", "select(softplus(a * b) / b, a, a * b > c)")
_HARDSHRINK = Formula("hardshrink", "keep_nan(a, select(a, 0.0, abs(a) <= b))", closed=True)
_SOFTSHRINK = Formula("softshrink", "keep_nan(a, select(a - copy_sign(b, a), 0.0, abs(a) <= b))")
_GLU = Formula("glu", "a * sigmoid(b)")
# A clamp whose bounds are not NaN. It avoids WGSL's `clamp`, which is undefined if they cross.
_CLAMP = Formula(
    "clamp",
    "keep_nan(a, min(max(a, b), c))",
    "min(max(a, b), c)",
    "i64_min(i64_max(a, b), c)",
    "(a | b) & c",
    closed=True,
    cheap=True,
)


@op("aten.gelu.default")
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    need(approximate in _GELU, "there is no approximation {!r}", approximate)
    return _GELU[approximate](x)


@op("aten.log_sigmoid.default")
def log_sigmoid(x: Tensor) -> Tensor:
    return _LOG_SIGMOID(x)


@op("aten.leaky_relu.default")
def leaky_relu(x: Tensor, negative_slope: Scalar = 0.01) -> Tensor:
    return _LEAKY(x, factors=(negative_slope,))


@op("aten._prelu_kernel.default")
def prelu_kernel(x: Tensor, weight: Tensor) -> Tensor:
    return _LEAKY(x, weight, dtype=x.dtype)


@op("aten.prelu.default")
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    need(x.rank >= 2 or equal(weight.numel, 1), "a tensor without channels takes one weight")
    shape = (weight.numel, *[1] * (x.rank - 2)) if x.rank >= 2 else ()
    return prelu_kernel(x, view.reshape(weight, shape))


@op("aten.elu.default")
def elu(x: Tensor, alpha: Scalar = 1, scale: Scalar = 1, input_scale: Scalar = 1) -> Tensor:
    return _ELU(x, factors=(alpha, scale, input_scale))


@op("aten.softplus.default")
def softplus(x: Tensor, beta: Scalar = 1, threshold: Scalar = 20) -> Tensor:
    return _SOFTPLUS(x, factors=(beta, threshold))


@op("aten.hardshrink.default")
def hardshrink(x: Tensor, lambd: Scalar = 0.5) -> Tensor:
    return _HARDSHRINK(x, lambd, dtype=x.dtype)


@op("aten.softshrink.default")
def softshrink(x: Tensor, lambd: Scalar = 0.5) -> Tensor:
    return _SOFTSHRINK(x, factors=(lambd,))


@op("aten.glu.default")
def glu(x: Tensor, dim: int = -1) -> Tensor:
    need(x.rank > 0, "cannot halve a scalar")
    dim = view.axis(dim, x.rank)
    need(equal(x.shape[dim] % 2, 0), "cannot halve a dim of size {}", x.shape[dim])
    half = x.shape[dim] // 2
    return _GLU(view.narrow(x, dim, 0, half), view.narrow(x, dim, half, half))


@op("aten.clamp.default", "aten.clamp.Tensor")
def clamp(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    given = [bound for bound in (low, high) if bound is not None]
    need(len(given) > 0, "needs a lower or an upper bound")
    dtype = result_dtype(x, *given)
    bounds = [cast(bound, dtype) for bound in given]
    values = map(constant_value, bounds)
    if len(bounds) == 2 and all(isinstance(v, int | float) and not math.isnan(v) for v in values):
        return _CLAMP(x, *bounds, dtype=dtype)
    if low is not None:
        x = maximum(x, bounds[0], dtype=dtype)
    return x if high is None else minimum(x, bounds[-1], dtype=dtype)


@op("aten.clamp_min.default", "aten.clamp_min.Tensor")
def clamp_min(x: Tensor, low: Operand) -> Tensor:
    return clamp(x, low)


@op("aten.clamp_max.default", "aten.clamp_max.Tensor")
def clamp_max(x: Tensor, high: Operand) -> Tensor:
    return clamp(x, None, high)


@op("aten.hardtanh.default")
def hardtanh(x: Tensor, min_val: Scalar = -1, max_val: Scalar = 1) -> Tensor:
    return clamp(x, cast(min_val, x.dtype), cast(max_val, x.dtype))
