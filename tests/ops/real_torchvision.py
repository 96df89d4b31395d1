"""What needs torchvision itself. With it installed, `test_vision.py` also uses its ops.

WITH=torchvision scripts/test-torch tests/ops/real_torchvision.py tests/ops/test_vision.py
"""

import pytest
import torch
import vision_references
from harness import Dyn, check, draw, rand
from test_vision import boxes, regions
from torchvision import ops


def test_the_references_agree_with_torchvision():
    x, offsets, mask = draw([rand(2, 6, 7, 9), rand(2, 36, 4, 11), rand(2, 18, 4, 11)])
    weight, bias = draw([rand(4, 3, 3, 2), rand(4)])
    calls = [
        ("nms", *draw([boxes(300), rand(300)]), 0.3),
        ("roi_align", x, *draw([regions(40, 2)]), 0.5, 3, 2, -1, True),
        ("roi_align", x, *draw([regions(40, 2)]), 0.5, 3, 2, 2, False),
        ("deform_conv2d", x, weight, offsets * 3, mask, bias, 2, 1, 1, 2, 1, 2, 2, 3, True),
    ]
    for name, *args in calls:
        ours, theirs = (
            getattr(at, name)(*args) for at in (vision_references, torch.ops.torchvision)
        )
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("least_score", [-9.0, 0.5, 9.0], ids=["all", "some", "none"])
def test_batched_nms_after_a_filter(least_score):
    def detect(boxes, scores, classes):
        chosen = scores > least_score
        return ops.batched_nms(boxes[chosen], scores[chosen], classes[chosen], 0.4)

    n, code = Dyn(2, 1200), ops.batched_nms.__code__  # past 1000, torchvision loops over classes
    classes = rand(n, dtype=torch.int64, low=0, high=5)
    check(detect, boxes(n), rand(n), classes, wide=False, unfused=False)
    assert ops.batched_nms.__code__ is code


def test_the_layers():
    class Head(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.offsets = torch.nn.Conv2d(4, 18, 3, padding=1)
            self.deform = ops.DeformConv2d(4, 6, 3, padding=1, bias=False)
            self.pool = ops.RoIAlign(3, 0.5, -1)

        def forward(self, x, boxes):
            return self.pool(self.deform(x, self.offsets(x)), [boxes + 0.3, boxes * 0.7])

    check(Head(), rand(2, 4, 12, 14), boxes(Dyn(1, 9)), wide=False, unfused=False)
