"""Cropping regions of feature maps to a fixed size."""

from delegate.ops.aten.casts import cast
from delegate.ops.aten.reductions import widened
from delegate.ops.ir.addressing import checked, checked_shape, flat
from delegate.ops.ir.build import compute
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import Size, all_of
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import need, need_equal, supported
from delegate.ops.ir.view import move, narrow
from delegate.ops.kernels.roi_align import RoiAlign
from delegate.schema.dtypes import DType

_MOST_SAMPLES = 128  # along each side of a bin


@op("torchvision.roi_align.default")
def roi_align(
    x: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: Size,
    pooled_width: Size,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """Each row of `rois` is an index into the batch, then left, top, right and bottom."""
    fits = x.rank == 4 and rois.rank == 2 and rois.dtype.is_float
    need(fits, "expected maps [N, C, H, W] and regions [K, 5], found {} and {}", x, rois)
    need_equal(rois.shape[1], 5, "a region's numbers and 5")
    need(all_of(*(n > 0 for n in x.shape[2:])), "cannot sample the empty sizes {}", x.shape[2:])
    is_computed = x.dtype.is_float and max(x.dtype.bits, rois.dtype.bits) <= 32
    supported(is_computed, f"{x.dtype} maps are not sampled at {rois.dtype} regions")
    supported(sampling_ratio <= _MOST_SAMPLES, f"the sampling ratio is over {_MOST_SAMPLES}")

    owners = cast(flat(narrow(rois, 1, 0, 1)), DType.INT32)
    owners = checked(owners, x.shape[0], problem="a region's batch index {} is out of range")
    corners = widened(narrow(rois, 1, 1, 4))
    corners = compute("a * b - c", corners, spatial_scale, 0.5 if aligned else 0.0)
    kernel = RoiAlign(max(sampling_ratio, 0), None if aligned else 1.0)
    shape = checked_shape([rois.shape[0], pooled_height, pooled_width, x.shape[1]])
    crops = Tensor(kernel, (move(widened(x), 1, 3), owners, corners), shape, DType.FLOAT32)
    return cast(move(crops, 3, 1), x.dtype)
