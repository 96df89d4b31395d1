"""torchvision's ops in plain torch, with its schemas, for where it is not installed."""

import contextlib
import importlib.util
import itertools
import math

import torch
from torch.nn import functional as F


def nms(boxes, scores, threshold):
    low = torch.maximum(boxes[:, None, :2], boxes[:, :2])
    high = torch.minimum(boxes[:, None, 2:], boxes[:, 2:])
    both, areas = (high - low).clamp(min=0).prod(-1), (boxes[:, 2:] - boxes[:, :2]).prod(-1)
    overlaps = (both / (areas[:, None] + areas - both)).double() > threshold
    kept, dropped = [], torch.zeros(len(boxes), dtype=torch.bool)
    for index in scores.argsort(descending=True, stable=True).tolist():
        if not dropped[index]:
            kept.append(index)
            dropped |= overlaps[index]
    return torch.tensor(kept, dtype=torch.int64)


def _tent(points, size):
    """The bilinear weight of each of `size` pixels, in a new last dim."""
    return (1 - (points[..., None] - torch.arange(size)).abs()).clamp(min=0)


def roi_align(x, rois, scale, height, width, ratio, aligned):
    def averages(start, end, bins, size):
        step = ((end - start) if aligned else (end - start).clamp(min=1)) / bins
        count = ratio if ratio > 0 else max(math.ceil(step), 0)
        points = start + (torch.arange(bins)[:, None] + (torch.arange(count) + 0.5) / count) * step
        is_near = (points >= -1) & (points <= size)
        return (_tent(points.clamp(0, size - 1), size) * is_near[..., None]).sum(1) / max(count, 1)

    crops = x.new_empty(len(rois), x.shape[1], height, width)
    for crop, roi in zip(crops, rois):
        left, top, right, bottom = roi[1:] * scale - 0.5 * aligned
        down, across = (
            averages(top, bottom, height, x.shape[2]),
            averages(left, right, width, x.shape[3]),
        )
        crop.copy_(down @ x[int(roi[0])] @ across.T)
    return crops


def deform_conv2d(x, weight, offset, mask, bias, sh, sw, ph, pw, dh, dw, groups, sets, use_mask):
    shifts = offset.unflatten(1, (sets, *weight.shape[2:], 2))
    total = bias[:, None, None]
    for i, j in itertools.product(*map(range, weight.shape[2:])):
        rows = torch.arange(offset.shape[2])[:, None] * sh - ph + i * dh + shifts[:, :, i, j, 0]
        columns = torch.arange(offset.shape[3]) * sw - pw + j * dw + shifts[:, :, i, j, 1]
        tents = _tent(rows, x.shape[2]), _tent(columns, x.shape[3])
        seen = torch.einsum("ngyxh,ngyxw,ngchw->ngcyx", *tents, x.unflatten(1, (sets, -1)))
        if use_mask:
            seen = seen * mask.unflatten(1, (sets, *weight.shape[2:]))[:, :, i, j, None]
        total = total + F.conv2d(seen.flatten(1, 2), weight[:, :, i, j, None, None], groups=groups)
    return total


def _survivors(boxes, scores, threshold):
    """As torchvision's own, which claims that there are 2 or more."""
    return boxes.new_empty(torch.library.get_ctx().create_unbacked_symint(), dtype=torch.int64)


_SIZES = "stride_h stride_w pad_h pad_w dilation_h dilation_w groups offset_groups"
_OPS = {
    nms: ("Tensor dets, Tensor scores, float iou_threshold", _survivors),
    roi_align: (
        "Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, "
        "SymInt pooled_width, int sampling_ratio, bool aligned",
        lambda x, rois, _, *rest: x.new_empty(rois.shape[0], x.shape[1], *rest[:2]),
    ),
    deform_conv2d: (
        "Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, "
        f"{''.join(f'SymInt {name}, ' for name in _SIZES.split())}bool use_mask",
        lambda x, weight, offset, *_: x.new_empty(x.shape[0], weight.shape[0], *offset.shape[2:]),
    ),
}


@contextlib.contextmanager
def vision_ops():
    """`torch.ops.torchvision`: the real ops if they are installed, and otherwise those above."""
    if importlib.util.find_spec("torchvision"):
        importlib.import_module("torchvision")
    with torch.library._scoped_library("torchvision", "FRAGMENT") as library:
        for function, (arguments, fake) in _OPS.items():
            if not hasattr(torch.ops.torchvision, name := function.__name__):
                library.define(f"{name}({arguments}) -> Tensor")
                library.impl(name, function, "CPU")
                torch.library.register_fake(f"torchvision::{name}", fake, lib=library)
        yield torch.ops.torchvision
