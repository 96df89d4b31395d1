import pytest
import torch
import torch.nn.functional as F
from harness import Dyn, check, rand


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest(mode):
    def resizes(x):
        return (
            F.interpolate(x, scale_factor=(2, 1.05), mode=mode),
            F.interpolate(x, scale_factor=(1.7, 0.6), mode=mode),
            F.interpolate(x.byte(), size=(5, 21), mode=mode),
            F.interpolate(x[0], size=7, mode=mode),
            F.interpolate(x[None], size=(4, 3, 9), mode=mode),
        )

    check(resizes, rand(2, 3, Dyn(4, 11), Dyn(4, 14), low=0, high=200), wide=False, unfused=False)


@pytest.mark.parametrize("align_corners", [False, True])
def test_interpolation(align_corners):
    def resizes(x):
        forms = [
            (x, "bilinear", {"scale_factor": (1.7, 0.6)}),
            (x, "bilinear", {"size": (1, 21)}),
            (x, "bicubic", {"size": (13, 5)}),
            (x[0], "linear", {"scale_factor": 1.1}),
            (x[None], "trilinear", {"size": (4, 3, 9)}),
        ]
        return [
            F.interpolate(x, mode=m, align_corners=align_corners, **size) for x, m, size in forms
        ]

    check(resizes, rand(2, 3, Dyn(4, 11), Dyn(4, 14)), unfused=False)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiasing(mode):
    def resizes(x):
        forms = [{"size": (5, 30)}, {"scale_factor": 0.4}, {"size": (3, 4), "align_corners": True}]
        return [F.interpolate(x, mode=mode, antialias=True, **form) for form in forms]

    check(resizes, rand(1, 2, Dyn(5, 23), 19), unfused=False)


def test_plain_overloads_take_scales_beside_sizes():
    def resizes(x):
        aten = torch.ops.aten
        return (
            aten.upsample_nearest2d(x, [9, 7], 1.9, 1.3),
            aten.upsample_bilinear2d(x, [9, 7], False, 1.9, None),
            aten.upsample_bicubic2d(x.half(), [9, 7], True),
        )

    check(resizes, rand(1, 2, 5, 6), wide=False)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample(mode):
    def samples(x, grid):
        forms = [("zeros", False), ("border", True), ("reflection", False), ("reflection", True)]
        return [F.grid_sample(x, grid, mode, *form) for form in forms]

    batch = Dyn(1, 2)
    check(
        samples, rand(batch, 3, Dyn(2, 6), 5), rand(batch, 4, 7, 2, low=-4, high=4), unfused=False
    )
    if mode != "bicubic":
        check(samples, rand(1, 2, 1, 4, 5), rand(1, 3, 4, 5, 3, low=-1.5, high=1.5), unfused=False)


def test_points_far_outside_read_nothing():
    x = torch.full((1, 1, 2, 2), torch.inf)
    grid = torch.tensor([[[[1e20, 0.0], [0.0, -1e20], [-9.0, 9.0]]]])
    check(
        lambda x, g: [F.grid_sample(x, g, m, align_corners=False) for m in ("bilinear", "nearest")],
        x,
        grid,
    )
