"""Lets torchvision's non-maximum suppression be traced for any number of boxes and survivors."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._library.fake_impl import allocate_size

from delegate.export.torch_compat.patches import Patch

_CONTEXT = "torch._library.fake_impl:FakeImplCtx"
_BOXES = "torchvision.ops.boxes"
_NMS = "torchvision.nms.default"


def survivors_from(least: int, calls: list[object] | None = None) -> Patch:
    """torchvision tells the tracer that `nms` keeps two boxes or more, which is untrue.

    Each traced call is added to `calls`. The innermost of these patches decides.
    """

    def replace(new_size: Callable[..., Any]) -> Callable[..., Any]:
        def choose(context: Any, **bounds: Any) -> Any:
            if str(context._op) != _NMS:
                return new_size(context, **bounds)
            if calls is not None:
                calls.append(context)
            return allocate_size(context._shape_env, least, bounds.get("max"))

        return choose

    return Patch(_CONTEXT, "new_dynamic_size", replace)


def _by_offsets(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Moves each class's boxes away from the others', as torchvision does, but with no branch."""
    extent = torch.nn.functional.pad(boxes.flatten(), (0, 1), value=-math.inf).max() + 1
    moved = boxes + (idxs.to(boxes) * extent)[:, None]
    return torch.ops.torchvision.nms(moved, scores, iou_threshold)


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Only its code is used, and that runs among torchvision's globals."""
    return globals()["_batched_nms_coordinate_trick"](boxes, scores, idxs, iou_threshold)


def detection_patches() -> list[Patch]:
    """`batched_nms` branches on the number of boxes, and loops over the classes if it is large.

    Models import that function by name, so only replacing its code reaches them.
    """
    patches = [survivors_from(0)]
    if _BOXES in sys.modules:
        patches += [
            Patch(_BOXES, "_batched_nms_coordinate_trick", lambda _: _by_offsets),
            Patch(f"{_BOXES}:batched_nms", "__code__", lambda _: _batched_nms.__code__, True),
        ]
    return patches
