"""Softmax, and layer, RMS, group and batch norms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from delegate.ops.aten import binary
from delegate.ops.aten.casts import cast
from delegate.ops.aten.reductions import as_rows, average, axes, moments, reduce, widened
from delegate.ops.ir import view
from delegate.ops.ir.arguments import Ignored, ResultDType, UnusedIntegers
from delegate.ops.ir.build import compute, fill
from delegate.ops.ir.layout import Shape, inner_stride, inverse
from delegate.ops.ir.primitives import Composite
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import Size, equal, lowest, product
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import need, need_equal, supported
from delegate.ops.kernels.normalize import LONGEST_HELD_ROW, Kind, Normalize
from delegate.schema.dtypes import DType

_FEW_ROWS = 64


def _floats(x: Tensor) -> Tensor:
    need(x.dtype.is_float, "expected floats, but the input is {}", x)
    supported(x.dtype.bits <= 32, "float64 arithmetic is not computed")
    return widened(x)


@dataclass(frozen=True)
class Normalized(Composite):
    dims: tuple[int, ...]
    kind: Kind
    epsilon: float = 0.0

    def expand(self, result: Tensor, *args: Tensor) -> Tensor:
        (x,) = args
        rows, order = as_rows(x, self.dims)
        count, n = rows.shape
        row_stride, step_stride = map(inner_stride, rows.layout.dims)
        few_and_long = lowest(n) > LONGEST_HELD_ROW and lowest(count) <= _FEW_ROWS
        if 0 < row_stride < step_stride or few_and_long:
            return _by_reductions(x, self.dims, self.kind, self.epsilon)
        y = Tensor(Normalize(self.kind, self.epsilon), (rows,), rows.shape, x.dtype)
        return view.permute(view.reshape(y, [x.shape[dim] for dim in order]), inverse(order))


def normalize(x: Tensor, dims: Sequence[int], kind: Kind, epsilon: float = 0.0) -> Tensor:
    """Normalizes over `dims`, in float32."""
    return Tensor(Normalized(tuple(dims), kind, epsilon), (_floats(x),), x.shape, DType.FLOAT32)


def _by_reductions(x: Tensor, dims: Sequence[int], kind: Kind, epsilon: float) -> Tensor:
    """A norm from plain reductions: more launches, but it suits any layout and splits long rows."""
    if kind == "rms":
        return binary.mul(x, _inverse_deviation(average(binary.mul(x, x), dims), epsilon))
    if kind == "layer":
        variance, mean = moments(x, dims)
        return compute("(a - b) * c", x, mean, _inverse_deviation(variance, epsilon))
    top = reduce(x, dims, "max", keepdim=True)
    total = reduce(compute("exp_below(a, b)", x, top), dims, "sum", keepdim=True)
    result = "a - b - safe_log(c)" if kind == "log_softmax" else "exp_below(a, b) / c"
    finite = "(bitcast<u32>(b) & 0x7f800000u) != 0x7f800000u"
    code = f"select(select(d, e, bitcast<u32>(b) == 0xff800000u), {result}, {finite})"
    return compute(code, x, top, total, math.nan, 0.0 if kind == "safe_softmax" else math.nan)


def _inverse_deviation(variance: Tensor, epsilon: float) -> Tensor:
    return compute("inverseSqrt(a + b)", variance, epsilon)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Shape) -> Tensor:
    for parameter, combine in ((weight, binary.mul), (bias, binary.add)):
        if parameter is not None:
            fits = equal(parameter.numel, math.prod(shape))
            need(fits, "a parameter of shape {} does not fit {}", parameter.shape, shape)
            x = combine(x, view.reshape(_floats(parameter), shape))
    return x


def _register_softmax(kind: Kind, *names: str) -> None:
    @op(*names)
    def softmax(x: Tensor, dim: int, *rest: Ignored, dtype: ResultDType) -> Tensor:
        widens = x.dtype.is_float and dtype is DType.FLOAT32
        return normalize(x if widens else cast(x, dtype), axes(x, dim), kind)


_register_softmax("softmax", "aten._softmax.default", "aten.softmax.int")
_register_softmax("safe_softmax", "aten._safe_softmax.default")
_register_softmax("log_softmax", "aten._log_softmax.default", "aten.log_softmax.int")


def _trailing(x: Tensor, shape: Sequence[Size]) -> tuple[Tensor, range]:
    """Checks that the shape of `x` ends in `shape`, and returns `x` and those dims."""
    first = x.rank - len(shape)
    need(len(shape) > 0 and first >= 0, "{} does not end in {}", x.shape, shape)
    ending = [need_equal(a, b, "normalized sizes") for a, b in zip(x.shape[first:], shape)]
    return view.reshape(x, (*x.shape[:first], *ending)), range(first, x.rank)


@op("aten.layer_norm.default")
def layer_norm(
    x: Tensor,
    normalized_shape: Sequence[Size],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *rest: Ignored,
) -> Tensor:
    x, dims = _trailing(x, normalized_shape)
    return _affine(normalize(x, dims, "layer", eps), weight, bias, x.shape[dims[0] :])


@op("aten.native_layer_norm.default")
def native_layer_norm(
    x: Tensor,
    normalized_shape: Sequence[Size],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    y = layer_norm(x, normalized_shape, weight, bias, eps)
    variance, mean = moments(*_trailing(x, normalized_shape))
    return y, mean, _inverse_deviation(variance, eps)


@op("aten.rms_norm.default")
def rms_norm(
    x: Tensor,
    normalized_shape: Sequence[Size],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    x, dims = _trailing(x, normalized_shape)
    eps = float(np.finfo(np.float32).eps) if eps is None else eps
    return _affine(normalize(x, dims, "rms", eps), weight, None, x.shape[dims[0] :])


def _channel_shape(x: Tensor) -> Shape:
    need(x.rank >= 2, "expected a batch dim and a channel dim, but the input is {}", x)
    return (x.shape[1], *[1] * (x.rank - 2))


@op("aten.native_group_norm.default")
def native_group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: UnusedIntegers,
    channels: Size,
    area: UnusedIntegers,
    groups: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    channels = need_equal(_channel_shape(x)[0], channels, "the numbers of channels")
    need(
        groups > 0 and equal(channels % groups, 0),
        "{} channels do not make {} groups",
        channels,
        groups,
    )
    grouped = view.reshape(x, (x.shape[0], groups, channels // groups, *x.shape[2:]))
    dims = range(2, grouped.rank)
    y = view.reshape(normalize(grouped, dims, "layer", eps), (x.shape[0], channels, *x.shape[2:]))
    variance, mean = moments(grouped, dims, keepdim=False)
    return _affine(y, weight, bias, _channel_shape(y)), mean, _inverse_deviation(variance, eps)


@op("aten.group_norm.default")
def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *rest: Ignored,
) -> Tensor:
    channels = _channel_shape(x)[0] if weight is None else weight.numel
    return native_group_norm(x, weight, bias, None, channels, None, groups, eps)[0]


@dataclass(frozen=True)
class ChannelScale(Composite):
    """x * scale + shift, with one of each for every index of dim 1."""

    def expand(self, result: Tensor, *args: Tensor) -> Tensor:
        x, *parameters = args
        return compute("a * b + c", x, *(view.reshape(p, _channel_shape(x)) for p in parameters))


@op("aten._native_batch_norm_legit_no_training.default")
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: Ignored,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    channels = need_equal(_channel_shape(x)[0], mean.numel, "the numbers of channels")
    x = view.reshape(_floats(x), (x.shape[0], channels, *x.shape[2:]))
    mean, variance = (view.expand(_floats(t), (channels,)) for t in (mean, variance))
    scale = _affine(_inverse_deviation(variance, eps), weight, None, (channels,))
    shift = _affine(compute("-a * b", mean, scale), None, bias, (channels,))
    unused = fill(0.0, DType.FLOAT32, (0,))
    return Tensor(ChannelScale(), (x, scale, shift), x.shape, x.dtype), unused, unused


@op("aten._native_batch_norm_legit.default")
def batch_norm_with_statistics(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    momentum: Ignored,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    supported(not training, "running statistics are not updated in place")
    return batch_norm(x, weight, bias, mean, variance, None, eps)


@op("aten._native_batch_norm_legit.no_stats")
def batch_norm_of_batch(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    training: Ignored,
    momentum: Ignored,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    shape, dims = _channel_shape(x), [0, *range(2, x.rank)]
    variance, mean = moments(x, dims, keepdim=False)
    y = _affine(normalize(x, dims, "layer", eps), weight, bias, shape)
    return y, mean, _inverse_deviation(variance, eps)


@op("aten._native_batch_norm_legit_functional.default")
def batch_norm_in_training(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """Also gives the new running statistics, whose variance is the unbiased one."""
    if not training:
        results = batch_norm(x, weight, bias, running_mean, running_variance, None, eps)
        return *results, running_mean, running_variance
    shape, dims = _channel_shape(x), [0, *range(2, x.rank)]
    variance, mean = moments(x, dims, keepdim=False)
    scale = _inverse_deviation(variance, eps)
    y = compute("(a - b) * c", _floats(x), view.reshape(mean, shape), view.reshape(scale, shape))
    count = fill(product(x.shape[dim] for dim in dims), DType.FLOAT32)
    unbiased = compute("a * divide(b, b - 1.0)", variance, count)
    running = (
        compute("a * b + c * d", _floats(old), 1.0 - momentum, new, float(momentum))
        for old, new in ((running_mean, mean), (running_variance, unbiased))
    )
    return _affine(y, weight, bias, shape), mean, scale, *running
