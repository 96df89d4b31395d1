"""Non-maximum suppression. The number of survivors is a size, so it is read back."""

import numpy as np

from delegate.ops.aten.casts import cast
from delegate.ops.aten.masks import positions_of
from delegate.ops.aten.sorting import sort
from delegate.ops.ir.addressing import take_at
from delegate.ops.ir.build import buffered, fill
from delegate.ops.ir.registry import op
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import current, need, need_equal, supported
from delegate.ops.kernels.suppress import Suppress
from delegate.schema.dtypes import DType


@op("torchvision.nms.default")
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The indices of the survivors, best first."""
    fits = boxes.rank == 2 and scores.rank == 1 and boxes.dtype.is_float
    need(fits, "expected boxes [n, 4] and scores [n], found {} and {}", boxes, scores)
    need_equal(boxes.shape[1], 4, "a box's coordinates and 4")
    n = need_equal(boxes.shape[0], scores.numel, "the numbers of boxes and scores")
    supported(boxes.dtype.bits <= 32, "float64 boxes are not compared")
    if n == 0:
        return fill(0, DType.INT64, [0])
    order = cast(sort(scores, descending=True)[1], DType.INT32)
    ranked = buffered(cast(take_at(boxes, 0, order), DType.FLOAT32))
    current().repeats_launches = True
    kept = Tensor(Suppress(_rounded_down(iou_threshold)), (ranked,), order.shape, DType.INT32)
    return cast(take_at(order, 0, positions_of(kept)), DType.INT64)


def _rounded_down(threshold: float) -> float:
    """The float32 that other float32s exceed just when they exceed `threshold`, a double."""
    nearest = np.float32(np.clip(threshold, -1, 2))  # no overlap lies outside 0 to 1
    return float(np.nextafter(nearest, np.float32(-2)) if float(nearest) > threshold else nearest)
