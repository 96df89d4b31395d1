"""torchvision's ops, against the real ones if they are installed, or else against references."""

import numpy as np
import pytest
import torch
from harness import Dyn, Function, Spec, assert_matches, check, exported, rand
from vision_references import vision_ops

import delegate
from delegate.export import export


@pytest.fixture(scope="module")
def ops():
    with vision_ops() as found:
        yield found


def boxes(count, side=24):
    """On a grid, so that overlaps meet thresholds exactly. Some have no area."""

    def make(sizes, generator):
        corners = torch.randint(side, (sizes[0], 2), generator=generator)
        sides = torch.randint(9, (sizes[0], 2), generator=generator)
        return torch.cat([corners, corners + sides], 1).float()

    return Spec((count, 4), make)


def regions(count, batch):
    """Some lie partly or wholly outside the map, and some are far larger than it."""

    def make(sizes, generator):
        corners = torch.rand(sizes[0], 2, generator=generator) * 50 - 20
        sides = torch.rand(sizes[0], 2, generator=generator) ** 3 * 150
        owners = torch.randint(batch, (sizes[0], 1), generator=generator)
        return torch.cat([owners, corners, corners + sides], 1)

    return Spec((count, 5), make)


def test_nms_over_several_blocks_with_tied_scores(ops):
    def survivors(boxes, scores):
        return [ops.nms(boxes, scores.round(decimals=1), threshold) for threshold in (0.5, 0.3)]

    n = Dyn(2, 700)
    check(survivors, boxes(n), rand(n), wide=False, unfused=False)


APART = torch.arange(6.0)[:, None] * 10 + torch.tensor([0.0, 0, 5, 5])
SCORES = torch.linspace(0.6, 0.9, 6)


def test_one_box_or_none_may_survive(ops):
    def detect(boxes, scores):
        boxes, scores = boxes[scores > 0.5], scores[scores > 0.5]
        kept = ops.nms(boxes, scores, 0.5)[:4]
        return boxes[kept], scores[kept] * 2

    program = delegate.load(exported(detect, APART, SCORES))
    for inputs, count in [
        ((APART, SCORES), 4),
        ((APART * 0 + APART[0], SCORES), 1),
        ((APART, -SCORES), 0),
    ]:
        found = delegate.run(program, [x.numpy() for x in inputs])
        assert len(found[0]) == count
        assert_matches(found, detect(*inputs))


def test_a_branch_on_the_survivors_is_traced_for_two_or_more(ops):
    def best(boxes, scores):
        kept = ops.nms(boxes, scores, 0.5)
        return boxes[kept] if kept.numel() > 1 else boxes

    with pytest.warns(UserWarning, match=r"(?s)fewer than 2 boxes.*numel\(\) > 1"):
        program = export(Function(best).eval(), (APART, SCORES), fallback=False)
    assert_matches(delegate.run(program, [APART.numpy(), SCORES.numpy()]), [best(APART, SCORES)])
    with pytest.raises(delegate.InputError):
        delegate.run(program, [APART[[0] * 6].numpy(), SCORES.numpy()])


@pytest.mark.parametrize("ratio, aligned", [(2, False), (-1, True), (0, False)])
def test_roi_align(ops, ratio, aligned):
    def crops(x, rois):
        return ops.roi_align(x, rois, 0.5, 3, 2, ratio, aligned)

    check(crops, rand(2, 6, Dyn(2, 13), 9), regions(Dyn(1, 40), 2), unfused=False)


def test_a_region_of_a_missing_image_fails_the_call(ops):
    x, rois = torch.randn(2, 1, 4, 4), torch.tensor([[1.0, 0, 0, 3, 3]])
    content = exported(lambda *given: ops.roi_align(*given, 1.0, 2, 2, 2, True), x, rois)
    with pytest.raises(delegate.InputError, match="batch index 2"):
        delegate.run(content, [x.numpy(), rois.numpy() + np.float32(1)])


@pytest.mark.parametrize("groups, offset_groups, use_mask", [(1, 1, False), (2, 3, True)])
def test_deform_conv2d(ops, groups, offset_groups, use_mask):
    def convolve(x, weight, bias, to_offsets):
        offsets = torch.conv2d(x, to_offsets, None, (2, 1), (1, 2), (1, 2))
        mask = offsets[:, ::2].sigmoid() if use_mask else x.new_zeros(x.shape[0], 1)
        settings = (2, 1, 1, 2, 1, 2, groups, offset_groups, use_mask)
        return ops.deform_conv2d(x, weight, offsets / 3, mask, bias, *settings)

    weights = rand(4, 6 // groups, 3, 2), rand(4), rand(12 * offset_groups, 6, 3, 2)
    check(convolve, rand(Dyn(1, 3), 6, 7, Dyn(4, 9)), *weights, unfused=False)
