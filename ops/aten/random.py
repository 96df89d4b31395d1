"""Random ops. They follow PyTorch's distributions, not its sequence of numbers."""

from collections.abc import Sequence

from delegate.ops.aten import numbers
from delegate.ops.aten.activations import leaky_relu
from delegate.ops.aten.binary import add, div, mul
from delegate.ops.aten.casts import cast
from delegate.ops.aten.comparisons import ge, le, lt
from delegate.ops.aten.logical import logical_and, where
from delegate.ops.ir import view
from delegate.ops.ir.addressing import checked_shape
from delegate.ops.ir.arguments import Ignored, ResultDType
from delegate.ops.ir.build import buffered, compute, fill, iota, require
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import Real, Size, product
from delegate.ops.ir.tensor import Operand, Tensor
from delegate.ops.ir.tracing import need, random_stream, supported
from delegate.schema.dtypes import DType


def random_bits(shape: Sequence[Size]) -> Tensor:
    """Random int64 values, uniform over the whole range."""
    index = view.reshape(iota([product(checked_shape(shape))]), shape)
    seed, stream = random_stream()
    # The seed is read from memory. If it came from a parameter, Mesa's compiler would explore every
    # path through the generator for a single draw, which takes hours.
    key = buffered(fill(seed, DType.INT32))
    return compute("random_bits(a, b, c)", index, key, stream, dtype=DType.INT64)


def _sample(code: str, shape: Sequence[Size], dtype: DType) -> Tensor:
    """Samples in float32. The caller casts them to `dtype`, which is only checked here."""
    supported(dtype.is_float and dtype.bits <= 32, f"random {dtype} values are not computed")
    return compute(code, random_bits(shape), dtype=DType.FLOAT32)


def _chance(shape: Sequence[Size], p: Operand) -> Tensor:
    return lt(rand(shape, dtype=DType.FLOAT32), cast(p, DType.FLOAT32))


@op("aten.rand.default", "aten.rand.generator")
def rand(size: Sequence[Size], *ignored: Ignored, dtype: ResultDType) -> Tensor:
    digits = dtype.limits.nmant + 1 if dtype.is_float else 0
    return cast(_sample(f"random_uniform(a.x, {digits}u)", size, dtype), dtype)


@op("aten.rand_like.default")
def rand_like(x: Tensor, *ignored: Ignored, dtype: ResultDType) -> Tensor:
    return rand(x.shape, dtype=dtype)


@op("aten.uniform.default")
def uniform(x: Tensor, low: float | Real = 0, high: float | Real = 1, *ignored: Ignored) -> Tensor:
    need(numbers.le(low, high), "the range from {} to {} is empty", low, high)
    unit = _sample("random_uniform(a.x, 24u)", x.shape, x.dtype)
    value = cast(add(mul(unit, numbers.sub(high, low)), low), x.dtype)
    # Rounding may reach the upper end, which the range excludes.
    return compute("select(a, b, a >= c)", value, fill(low, x.dtype), fill(high, x.dtype))


@op("aten.normal.float_float")
def normal(
    mean: Operand, std: Operand, size: Sequence[Size], *ignored: Ignored, dtype: ResultDType
) -> Tensor:
    if isinstance(std, Tensor):
        std = require(std, ge(std, 0), "a standard deviation is negative")
    elif not isinstance(std, complex):
        need(numbers.ge(std, 0), "the standard deviation is negative ({})", std)
    noise = _sample("random_normal(a)", size, dtype)
    return cast(add(mul(noise, std), mean), dtype)


@op("aten.normal.Tensor_float", "aten.normal.float_Tensor", "aten.normal.Tensor_Tensor")
def normal_around(mean: Operand, std: Operand = 1, *ignored: Ignored, dtype: ResultDType) -> Tensor:
    shape = view.broadcast_shape((), *(x.shape for x in (mean, std) if isinstance(x, Tensor)))
    return normal(mean, std, shape, dtype=dtype)


@op("aten.normal_functional.default")
def normal_like(x: Tensor, mean: Operand = 0, std: Operand = 1, *ignored: Ignored) -> Tensor:
    return normal(mean, std, x.shape, dtype=x.dtype)


@op("aten.randn.default", "aten.randn.generator")
def randn(size: Sequence[Size], *ignored: Ignored, dtype: ResultDType) -> Tensor:
    return normal(0, 1, size, dtype=dtype)


@op("aten.randn_like.default")
def randn_like(x: Tensor, *ignored: Ignored, dtype: ResultDType) -> Tensor:
    return randn(x.shape, dtype=dtype)


@op("aten.exponential.default")
def exponential(x: Tensor, rate: float | Real = 1, *ignored: Ignored) -> Tensor:
    need(numbers.gt(rate, 0), "the rate must be positive, but it is {}", rate)
    return cast(div(_sample("random_exponential(a.x)", x.shape, x.dtype), rate), x.dtype)


@op("aten.randint.low", "aten.randint.low_generator")
def randint(
    low: Size, high: Size, size: Sequence[Size], *ignored: Ignored, dtype: ResultDType
) -> Tensor:
    need(low < high, "the range from {} to {} is empty", low, high)
    ends = fill(low, DType.INT64), fill(high, DType.INT64)
    return cast(
        compute("i64_add(b, u64_divide(a, i64_sub(c, b)).rest)", random_bits(size), *ends), dtype
    )


@op("aten.randint.default", "aten.randint.generator")
def randint_below(
    high: Size, size: Sequence[Size], *ignored: Ignored, dtype: ResultDType
) -> Tensor:
    return randint(0, high, size, dtype=dtype)


@op("aten.randint_like.low_dtype")
def randint_like(x: Tensor, low: Size, high: Size, *ignored: Ignored, dtype: ResultDType) -> Tensor:
    return randint(low, high, x.shape, dtype=dtype)


@op("aten.randint_like.default")
def randint_like_below(x: Tensor, high: Size, *ignored: Ignored, dtype: ResultDType) -> Tensor:
    return randint(0, high, x.shape, dtype=dtype)


@op("aten.bernoulli.p", "aten.bernoulli.Tensor")
def bernoulli_like(x: Tensor, p: Operand = 0.5, *ignored: Ignored) -> Tensor:
    p = view.expand(cast(p, DType.FLOAT32), x.shape)
    p = require(p, logical_and(ge(p, 0), le(p, 1)), "a probability is not in [0, 1]")
    return cast(_chance(x.shape, p), x.dtype)


@op("aten.bernoulli.default")
def bernoulli(p: Tensor, *ignored: Ignored) -> Tensor:
    return bernoulli_like(p, p)


@op("aten.native_dropout.default")
def dropout(x: Tensor, p: float, train: bool | None = None) -> tuple[Tensor, Tensor]:
    need(0 <= p <= 1, "the probability must be in [0, 1], but it is {}", p)
    if train is False:
        return x, fill(True, DType.BOOL, x.shape)
    kept = _chance(x.shape, 1 - p)
    return mul(mul(x, kept), 1 / (1 - p) if p < 1 else 0.0), kept


@op("aten.rrelu_with_noise_functional.default")
def rrelu(
    x: Tensor, noise: Tensor, low: float, high: float, training: bool, *ignored: Ignored
) -> tuple[Tensor, Tensor]:
    if not training:
        return leaky_relu(x, (low + high) / 2), noise
    slopes = where(le(x, 0), uniform(x, low, high), 1)
    return mul(x, slopes), slopes
