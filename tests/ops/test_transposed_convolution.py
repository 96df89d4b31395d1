import pytest
import torch
import torch.nn.functional as F
from harness import Dyn, check, rand

FORMS = {
    "kernel is stride": ((2, 2), {"stride": 2}),
    "phases": (
        (4, 6),
        {"stride": (2, 3), "padding": (1, 4), "output_padding": (1, 2), "groups": 2},
    ),
    "stride 1": ((3, 2), {"padding": (0, 3), "dilation": (2, 2), "output_padding": (1, 0)}),
    "patches": ((3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
    "dilated": ((3, 2), {"stride": (4, 3), "dilation": (2, 2), "padding": (2, 0), "groups": 2}),
    "gaps": ((1, 2), {"stride": 3, "groups": 4}),
}


@pytest.mark.parametrize("form", FORMS)
def test_two_dims(form):
    kernel, options = FORMS[form]
    check(
        lambda x, weight, bias: F.conv_transpose2d(x, weight, bias, **options),
        rand(2, 4, Dyn(3, 6), 7),
        rand(4, 3, *kernel),
        rand(3 * options.get("groups", 1)),
        unfused=form in ("phases", "patches"),
    )


def test_one_and_three_dims():
    def spreads(x, weight):
        return (
            F.conv_transpose3d(x, weight, stride=(2, 1, 2), padding=(0, 1, 1)),
            F.conv_transpose3d(x[0], weight, stride=2),
            F.conv_transpose1d(x[:, :, 0, 0], weight[:, :, 0, 0], stride=2, groups=4),
            torch.convolution(x[:, :, 0], weight[:, :, 0], None, [2], [1], [1], True, [1], 1),
        )

    check(spreads, rand(2, 4, 2, 3, 5), rand(4, 1, 2, 3, 4), unfused=False)


def test_integers_are_exact():
    whole = rand(3, 3, 4, dtype=torch.int64, low=-(2**28), high=2**28)
    check(lambda x: F.conv_transpose1d(x, x, x[0, :, 0], stride=2), whole, unfused=False)
