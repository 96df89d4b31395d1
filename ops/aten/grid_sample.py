"""Sampling images and volumes at given points."""

from delegate.ops.aten.casts import cast
from delegate.ops.aten.reductions import widened
from delegate.ops.aten.resampling import CUBIC, LINEAR
from delegate.ops.aten.summing import reduce_last, weighted, where_inside
from delegate.ops.ir.addressing import count_up, flags, integers
from delegate.ops.ir.build import compute, fill, take
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import all_of
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import need, need_equal, supported
from delegate.ops.ir.view import narrow, permute, reshape
from delegate.schema.dtypes import DType

_FILTERS = {0: LINEAR, 1: None, 2: CUBIC}  # by PyTorch's numbers; None is the nearest element
_ZEROS, _BORDER, _REFLECTION = range(3)


def _bounded(point: Tensor, size: Tensor, padding_mode: int, align_corners: bool) -> Tensor:
    if padding_mode == _ZEROS:
        return point
    mirrored = "mirror(a, 0.0, b - 1.0)" if align_corners else "mirror(a, -0.5, b)"
    code = f"clip_coordinate({mirrored if padding_mode == _REFLECTION else 'a'}, b)"
    return compute(code, point, size, cheap=True)


@op("aten.grid_sampler.default", "aten.grid_sampler_2d.default", "aten.grid_sampler_3d.default")
def grid_sampler(
    x: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    rank = x.rank - 2
    fits = rank in (2, 3) and grid.rank == x.rank and x.dtype.is_float and grid.dtype.is_float
    need(fits, "cannot sample {} at {}", x, grid)
    supported(grid.dtype is not DType.FLOAT64, "cannot sample at float64 points")
    need(interpolation_mode in _FILTERS, "there is no interpolation mode {}", interpolation_mode)
    need(
        padding_mode in (_ZEROS, _BORDER, _REFLECTION), "there is no padding mode {}", padding_mode
    )
    need(all_of(*(n > 0 for n in x.shape[2:])), "cannot sample the empty sizes {}", x.shape[2:])
    need_equal(grid.shape[-1], rank, "a point's coordinates and the spatial dims")
    batch = need_equal(x.shape[0], grid.shape[0], "the batch sizes")
    kind = _FILTERS[interpolation_mode]
    tap_dims = [1] * rank if kind else []

    indices, weights = [], []
    for axis in range(rank):
        size = fill(x.shape[2 + axis], DType.FLOAT32)
        point = narrow(widened(grid), x.rank - 1, rank - 1 - axis, 1)
        point = reshape(point, (batch, 1, *grid.shape[1:-1], *tap_dims))
        code = "(a + 1.0) * ((b - 1.0) * 0.5)" if align_corners else "(a + 1.0) * (b * 0.5) - 0.5"
        point = compute(code, point, size, cheap=True)
        if kind is not CUBIC:
            point = _bounded(point, size, padding_mode, align_corners)
        if kind is None:
            place = compute("round(a)", point, cheap=True)
        else:
            tap = integers("a - b", count_up(kind.taps, rank - 1 - axis), kind.taps // 2 - 1)
            place = compute("floor(a) + f32(b)", point, tap, cheap=True)
            weights.append(
                compute(kind.weight.format("a - floor(a) - f32(b)"), point, tap, cheap=True)
            )
        if kind is CUBIC:
            place = _bounded(place, size, padding_mode, align_corners)
        indices.append(integers("sample_index(a, b)", place, size))

    source = permute(x, [*range(2, x.rank), 0, 1])
    source = reshape(source, (*source.shape, *[1] * rank, *tap_dims))
    samples = take(source, *(integers("max(a, 0)", index) for index in indices))
    insides = [flags("a >= 0", index) for index in indices]
    if kind is None:
        return where_inside(samples, insides)
    # A NaN point gives NaN in an image and 0 in a volume, as in PyTorch.
    if rank == 2:
        terms = weighted(where_inside(samples, insides), weights)
    else:
        terms = where_inside(weighted(samples, weights), insides)
    return cast(reduce_last(terms, rank), x.dtype)
