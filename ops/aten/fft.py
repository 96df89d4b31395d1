"""Fourier transforms, as matrix products.

A short line is multiplied by the transform's matrix. A long one is split into factors (Cooley and
Tukey); if its length has a large prime factor or varies, it becomes a convolution of a length that
splits well (Bluestein). Inside, a complex number is a last dim of two float32, or of one if real.
"""

import math
from collections.abc import Sequence

from delegate.ops.aten.matmul import matmul
from delegate.ops.ir.addressing import count_up, integers, take_at, trailed
from delegate.ops.ir.build import compute, fill, pad, reinterpret
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import Real, Size, highest, lowest, opaque, product
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import need, supported
from delegate.ops.ir.view import axis, merge, move, narrow, reshape, restride
from delegate.schema.dtypes import DType

_LONGEST_DIRECT = 512
_LARGEST_FACTOR = 64  # a larger one is taken only if no smaller one divides the length
_LONGEST = 2**25  # Bluestein's chirp squares an index, which `scaled_floor` must handle
_UNSCALED, _BY_ROOT, _BY_POINTS = range(3)  # PyTorch's normalizations
_PARTS = {DType.COMPLEX64: DType.FLOAT32, DType.COMPLEX128: DType.FLOAT64}


@op("aten.view_as_real.default", "aten.view_as_real_copy.default")
def view_as_real(x: Tensor) -> Tensor:
    need(x.dtype in _PARTS, "expected a complex tensor, found {}", x)
    return reinterpret(x, _PARTS[x.dtype], (*x.shape, 2))


@op("aten.view_as_complex.default", "aten.view_as_complex_copy.default")
def view_as_complex(x: Tensor) -> Tensor:
    need(x.dtype.is_float and x.shape[-1:] == (2,), "expected pairs of floats, found {}", x)
    supported(x.dtype.bits >= 32, "complex32 is not supported")
    return reinterpret(x, DType.COMPLEX64 if x.dtype.bits == 32 else DType.COMPLEX128, x.shape[:-1])


def _roots(a: Tensor, b: Tensor, steps: Size) -> Tensor:
    """exp(-2 pi i * a * b / steps), as [..., 2]."""
    code = "root_of_unity(a * b - scaled_floor(a, b, c) * c, c)[d]"
    return compute(code, trailed(a, 1), trailed(b, 1), steps, count_up(2), dtype=DType.FLOAT32)


def _conjugate(x: Tensor) -> Tensor:
    return compute("negate_if(a, b == 1)", x, count_up(x.shape[-1]), cheap=True)


def _times_i(x: Tensor) -> Tensor:
    return restride(_conjugate(x), x.rank - 1, 1, (2, -1))


def _times(x: Tensor, factor: Tensor) -> Tensor:
    if x.shape[-1] == 1:
        return compute("a * b", x, factor)
    real, imaginary = (narrow(x, x.rank - 1, part, 1) for part in (0, 1))
    return compute("a * b + c * d", real, factor, imaginary, _times_i(factor))


def _direct(x: Tensor, count: Size) -> Tensor:
    """The first `count` frequencies of each line of [..., length, parts]."""
    *batch, length, parts = x.shape
    roots = _roots(count_up(length, 2), count_up(count), length)
    matrix = compute("select(a, b, c == 1)", roots, _times_i(roots), count_up(parts, 2))
    return reshape(matmul(merge(x, len(batch), 2), merge(matrix, 2, 2)), (*batch, count, 2))


def _factored(x: Tensor, factors: Sequence[Size]) -> Tensor:
    """All frequencies of [lines, length, parts], where the length is the product of `factors`."""
    (lines, length, parts), first, rest = x.shape, factors[0], product(factors[1:])
    if len(factors) == 1:
        return _direct(x, length)
    columns = _direct(move(reshape(x, (lines, first, rest, parts)), 1, 2), first)
    turned = _times(columns, _roots(count_up(rest, 1), count_up(first), length))
    rows = _factored(merge(move(turned, 2, 1), 2, 1, 1), factors[1:])
    return merge(move(reshape(rows, (lines, first, rest, 2)), 1, 2), 1, 2, 1)


def _factors(length: int) -> list[int] | None:
    """Factors of `length` that can each be transformed directly."""
    if length == 1:
        return []
    candidates = (*range(_LARGEST_FACTOR, 1, -1), *range(_LARGEST_FACTOR + 1, _LONGEST_DIRECT + 1))
    first = next((n for n in candidates if length % n == 0), None)
    rest = None if first is None else _factors(length // first)
    return None if first is None or rest is None else [first, *rest]


def _as_convolution(x: Tensor) -> Tensor:
    length = x.shape[1]
    most = 2 * min(highest(length), _LONGEST)
    passes = min(math.ceil(math.log(most, _LARGEST_FACTOR)), 4)
    side: Size = math.ceil(most ** (1 / passes))
    if not isinstance(length, int):
        side = opaque("ceil", Real("pow", (2 * length, 1 / passes)), low=1, high=highest(side))
    factors = [side] * passes
    padded = product(factors)

    chirp = _roots(count_up(length), count_up(length), 2 * length)
    lag = integers("min(min(a, b - a), c)", count_up(padded), padded, length)
    response = _factored(reshape(_conjugate(_roots(lag, lag, 2 * length)), (1, padded, 2)), factors)
    spectrum = _factored(pad(_times(x, chirp), [(0, 0), (0, padded - length), (0, 0)]), factors)
    filtered = _times(spectrum, _normalized(response, padded, _BY_POINTS))
    convolved = _conjugate(_factored(_conjugate(filtered), factors))
    return _times(narrow(convolved, 1, 0, length), chirp)


def _transform(x: Tensor, dim: int, count: Size | None = None) -> Tensor:
    """The first `count` frequencies along `dim`, or all."""
    x = move(x, dim, -2)
    *batch, length, _ = x.shape
    count = length if count is None else count
    need(length > 0, "cannot transform a dim of size 0")
    supported(lowest(length) <= _LONGEST, f"cannot transform more than {_LONGEST} points")
    need(length <= _LONGEST, "cannot transform {} points; the limit is {}", length, _LONGEST)
    if highest(length) <= _LONGEST_DIRECT:
        return move(_direct(x, count), -2, dim)
    lines = merge(x, len(batch), 1, 1)
    factors = _factors(length) if isinstance(length, int) else None
    result = _factored(lines, factors) if factors else _as_convolution(lines)
    return move(reshape(narrow(result, 1, 0, count), (*batch, count, 2)), -2, dim)


def _dims(x: Tensor, dims: Sequence[int], is_complex: bool) -> list[int]:
    fits = x.rank > 0 and (x.dtype.is_complex if is_complex else x.dtype.is_float)
    need(fits, "cannot transform {}", x)
    supported(x.dtype in (DType.FLOAT32, DType.COMPLEX64), f"cannot transform {x.dtype}")
    need(len(dims) > 0, "needs at least one dim")
    return [axis(dim, x.rank) for dim in dims]


def _normalized(x: Tensor, points: Size, normalization: int) -> Tensor:
    need(_UNSCALED <= normalization <= _BY_POINTS, "there is no normalization {}", normalization)
    if normalization == _UNSCALED:
        return x
    code = "a / sqrt(b)" if normalization == _BY_ROOT else "a / b"
    return compute(code, x, fill(points, DType.FLOAT32))


@op("aten._fft_r2c.default")
def fft_r2c(x: Tensor, dim: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    *others, last = dims = _dims(x, dim, is_complex=False)
    result = _transform(trailed(x, 1), last, x.shape[last] // 2 + 1 if onesided else None)
    for other in others:
        result = _transform(result, other)
    return view_as_complex(_normalized(result, product(x.shape[d] for d in dims), normalization))


@op("aten._fft_c2c.default")
def fft_c2c(x: Tensor, dim: Sequence[int], normalization: int, forward: bool) -> Tensor:
    if not dim:
        return x
    dims = _dims(x, dim, is_complex=True)
    result = view_as_real(x) if forward else _conjugate(view_as_real(x))
    for each in dims:
        result = _transform(result, each)
    result = result if forward else _conjugate(result)
    return view_as_complex(_normalized(result, product(x.shape[d] for d in dims), normalization))


@op("aten._fft_c2r.default")
def fft_c2r(x: Tensor, dim: Sequence[int], normalization: int, last_dim_size: Size) -> Tensor:
    *others, last = dims = _dims(x, dim, is_complex=True)
    size, half = last_dim_size, last_dim_size // 2 + 1
    need(size > 0, "the result's size must be positive, but it is {}", size)
    need(half <= x.shape[last], "{} frequencies are too few for {} points", x.shape[last], size)
    result = _conjugate(narrow(view_as_real(x), last, 0, half))
    for other in others:
        result = _transform(result, other)
    # The frequencies past the middle are the conjugates of those before it.
    place = count_up(size)
    mirrored = take_at(result, last, integers("min(a, b - a)", place, size))
    place = trailed(place, x.rank - last)
    whole = compute("negate_if(a, (b >= c) & (d == 1))", mirrored, place, half, count_up(2))
    real = merge(narrow(_transform(whole, last), x.rank, 0, 1), *[1] * (x.rank - 1), 2)
    return _normalized(real, product(real.shape[d] for d in dims), normalization)
