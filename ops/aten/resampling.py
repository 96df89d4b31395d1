"""Resizing by interpolation. Each axis has small tables of where to read and with what weight."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from delegate.ops.aten.casts import cast
from delegate.ops.aten.summing import reduce_last, weighted, where_inside
from delegate.ops.ir.addressing import (
    clamped,
    count_up,
    crossed,
    flags,
    integers,
    take_at,
    take_grid,
    trailed,
)
from delegate.ops.ir.build import compute, fill
from delegate.ops.ir.evaluation import evaluator
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import (
    LARGEST_SIZE,
    Condition,
    Number,
    Real,
    Size,
    all_of,
    any_of,
    equal,
    highest,
    last_symbol,
    lowest,
    minimum,
    opaque,
)
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import need, supported
from delegate.ops.ir.view import move
from delegate.schema.dtypes import DType


@dataclass(frozen=True)
class Filter:
    taps: int
    weight: str  # WGSL, with a {} for the distance


LINEAR = Filter(2, "linear_weight({})")
CUBIC = Filter(4, "cubic_weight({}, -0.75)")
_SMOOTH_CUBIC = Filter(4, "cubic_weight({}, -0.5)")


def _number(operator: str, *operands: Number) -> float | Real:
    """Host arithmetic, in float64; a GPU's division would not round as PyTorch's does."""
    result = Real(operator, operands)
    return result if last_symbol(operands) >= 0 else evaluator([result])([])[0]


@dataclass(frozen=True)
class _Axis:
    size: Size
    count: Size  # in the result
    factor: float | None
    align_corners: bool

    @property
    def unchanged(self) -> Condition:
        return equal(self.size, self.count)

    def step(self, ignores_factor: Condition) -> float | Real:
        """How far apart the result's elements lie in the input."""
        if self.align_corners:
            return _number("truediv", self.size - 1, self.count - 1)
        ratio = _number("truediv", self.size, self.count)
        if self.factor is None or not self.factor > 0:
            return ratio
        return _number("select", ignores_factor, ratio, 1 / self.factor)

    def locate(self, code: str, ignores_factor: Condition, trailing: int = 0) -> Tensor:
        """Source coordinates, in float32: WGSL `code` on the output index `a` and the step `b`."""
        index = cast(count_up(self.count, trailing), DType.FLOAT32)
        return compute(code, index, fill(self.step(ignores_factor), DType.FLOAT32), cheap=True)


def _nearest(exact: bool, x: Tensor, axes: Sequence[_Axis]) -> Tensor:
    # For small images alone, PyTorch copies or doubles an axis whatever its scale factor.
    is_small = not exact and len(axes) == 2 and axes[0].count + axes[1].count <= 128
    places = []
    for axis in axes:
        is_plain = all_of(is_small, any_of(axis.unchanged, equal(2 * axis.size, axis.count)))
        source = axis.locate("(a + 0.5) * b" if exact else "a * b", is_plain)
        places.append(clamped(integers("i32(a)", source), axis.size))
    return take_grid(x, places)


def _need_floats(x: Tensor) -> None:
    supported(x.dtype.is_float, f"cannot interpolate {x.dtype}")


def _interpolate(kind: Filter, x: Tensor, axes: Sequence[_Axis]) -> Tensor:
    _need_floats(x)
    places, weights = [], []
    for axis in axes:
        code = "b * a" if axis.align_corners else "b * (a + 0.5) - 0.5"
        if kind is LINEAR:
            source = axis.locate(f"max({code}, 0.0)", axis.unchanged, 1)
        else:
            source = axis.locate(code, False, 1)
        base = integers("min(i32(floor(a)), b - 1)", source, axis.size)
        tap = integers("a - b", count_up(kind.taps), kind.taps // 2 - 1)
        places.append(clamped(integers("a + b", base, tap), axis.size))
        weights.append(
            compute(kind.weight.format("saturate(a - f32(b)) - f32(c)"), source, base, tap)
        )
    return cast(reduce_last(weighted(take_grid(x, places), crossed(weights)), len(axes)), x.dtype)


def _antialias(kind: Filter, x: Tensor, axes: Sequence[_Axis]) -> Tensor:
    """Resizes one axis at a time, because downscaling widens the filter to many taps."""
    _need_floats(x)
    result = x
    for dim, axis in reversed(list(enumerate(axes, 2))):
        if axis.size == axis.count:
            continue
        stretch = _number("max", axis.step(axis.unchanged), 1.0)
        width = _number("mul", stretch, kind.taps)
        most = (
            opaque("ceil", width, low=0, high=LARGEST_SIZE)
            if isinstance(width, Real)
            else math.ceil(width)
        )
        tap = count_up(minimum(most + 2, axis.size))
        center = axis.locate("b * (a + 0.5)", axis.unchanged, 1)
        reach = fill(_number("mul", width, 0.5), DType.FLOAT32)
        place = integers("max(i32(a - b + 0.5), 0) + c", center, reach, tap)
        inside = flags("min(i32(a + b + 0.5), c) > d", center, reach, axis.size, place)
        shrink = fill(_number("truediv", 1.0, stretch), DType.FLOAT32)
        weight = compute(kind.weight.format("(f32(b) - a + 0.5) * c"), center, place, shrink)
        weight = where_inside(weight, [inside])
        weight = compute("select(a / b, a, b == 0.0)", weight, trailed(reduce_last(weight, 1), 1))
        terms = take_at(move(result, dim, -1), x.rank - 1, clamped(place, axis.size))
        result = move(reduce_last(where_inside(weighted(terms, [weight]), [inside]), 1), -1, dim)
    return cast(result, x.dtype)


def _scaled(size: Size, factor: float) -> Size:
    """floor(size * factor), in a form that other sizes can be proven equal to if possible."""
    need(0 < factor < LARGEST_SIZE, "a scale factor must be positive, but it is {}", factor)
    if isinstance(size, int):
        return math.floor(size * factor)
    top, bottom = factor.as_integer_ratio()
    if top < 2**20:
        return size * top // bottom
    low, high = (math.floor(bound * factor) for bound in (lowest(size), highest(size)))
    return opaque("floor", Real("mul", (size, factor)), low=low, high=high)


def _register(name: str, rank: int, method: Callable[[Tensor, Sequence[_Axis]], Tensor]) -> None:
    def resize(
        x: Tensor,
        output_size: Sequence[Size] | None,
        align_corners: bool,
        scale_factors: Sequence[float | None] | None,
    ) -> Tensor:
        need(x.rank == rank + 2, "expected a tensor of rank {}, found {}", rank + 2, x)
        sizes, factors = x.shape[2:], scale_factors or [None] * rank
        if output_size is None:
            output_size = [_scaled(n, f) for n, f in zip(sizes, factors) if f is not None]
        need(len(output_size) == len(factors) == rank, "needs {} sizes or scale factors", rank)
        filled = all_of(*(n > 0 for n in (*sizes, *output_size)))
        need(filled, "cannot resize {} to {}: a size is 0", sizes, tuple(output_size))
        return method(x, [_Axis(*each, align_corners) for each in zip(sizes, output_size, factors)])

    def resize_by_axis(
        x: Tensor,
        output_size: Sequence[Size],
        align_corners: bool,
        first: float | None = None,
        second: float | None = None,
        third: float | None = None,
    ) -> Tensor:
        return resize(x, output_size, align_corners, (first, second, third)[:rank])

    def nearest(
        x: Tensor, output_size: Sequence[Size] | None, scale_factors: Sequence[float] | None
    ) -> Tensor:
        return resize(x, output_size, False, scale_factors)

    def nearest_by_axis(
        x: Tensor,
        output_size: Sequence[Size],
        first: float | None = None,
        second: float | None = None,
        third: float | None = None,
    ) -> Tensor:
        return resize_by_axis(x, output_size, False, first, second, third)

    op(f"aten.{name}.vec")(nearest if "nearest" in name else resize)
    op(f"aten.{name}.default")(nearest_by_axis if "nearest" in name else resize_by_axis)


for _rank, _name in enumerate(("linear1d", "bilinear2d", "trilinear3d"), 1):
    _register(f"upsample_nearest{_rank}d", _rank, partial(_nearest, False))
    _register(f"_upsample_nearest_exact{_rank}d", _rank, partial(_nearest, True))
    _register(f"upsample_{_name}", _rank, partial(_interpolate, LINEAR))
_register("upsample_bicubic2d", 2, partial(_interpolate, CUBIC))
_register("_upsample_bilinear2d_aa", 2, partial(_antialias, LINEAR))
_register("_upsample_bicubic2d_aa", 2, partial(_antialias, _SMOOTH_CUBIC))
