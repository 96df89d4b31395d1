import pytest
import torch
from harness import Dyn, check, rand

N, M = Dyn(1, 9), Dyn(1, 6)
PACKED = [torch.bool, torch.uint8, torch.int16, torch.float16, torch.bfloat16, torch.int64]

CASES = {
    "reshape": (lambda x: (x.reshape(-1, 3) + 1, x.flatten(), x[None, ..., None]), rand(N, 4, 6)),
    "permute": (lambda x: (x.permute(2, 0, 1), x.transpose(0, 1).reshape(-1, 5)), rand(N, M, 5)),
    "reshape_that_copies": (lambda x: x.t().reshape(7, 6).t().reshape(2, 21), rand(14, 3)),
    "squeeze": (lambda x: (x.squeeze(), x.squeeze(1), x.squeeze((0, 3))), rand(1, 4, 3, 1)),
    "expand": (lambda x, y: x.expand(y.shape[0], -1, 5) + 0.5, rand(M, 1), rand(N)),
    "select": (lambda x: (x[0], x[:, -1], x[..., 2], x[x.shape[0] - 1]), rand(N, 3, 5)),
    "select_of_merged": (lambda x: x.transpose(0, 1).flatten(0, 1)[7], rand(3, 4, 5)),
    "slice": (lambda x: (x[:, 1:], x[:, ::2], x[:, -3:-1], x[:, 9:99], x[:, 5:2]), rand(N, 11)),
    "slice_by_size": (lambda x, y: x[:, : y.shape[0]] * y, rand(3, 16), rand(N)),
    "split": (lambda x: (*x.split([1, 4, 2], 1), *x.chunk(3, 1), *x.unbind(2)), rand(N, 7, 2)),
    "flip": (lambda x: (x.flip(0), x.flip(0, 1), x.t().flatten().flip(0)), rand(N, 8)),
    "repeat": (lambda x: (x.repeat(2, 3), x.repeat(2, 1, 1), x.repeat(0, 1)), rand(N, 3)),
    "unfold": (lambda x: (x.unfold(1, 3, 2), x.unfold(1, 10, 1)), rand(N, 10)),
    "cat": (lambda x, y: (torch.cat([x, y, x]), torch.cat([x, x * 2], 1)), rand(N, 5), rand(M, 5)),
    "cat_promotes": (lambda x, y: torch.cat([x, y], -1), rand(N, 3), rand(N, 2, dtype=torch.int64)),
    "cat_with_empty": (lambda x, y: torch.cat([x, y, x[:0]]), rand(3, 2), rand(0)),
    "cat_of_hundreds": (lambda x: torch.cat([x * 2] + [x] * 200), rand(4)),
    "stack": (lambda x: torch.stack([x, -x], 1), rand(N, 3)),
    "scalar": (lambda x: (x.reshape(1, 1), x.expand(3), x.squeeze()), rand()),
    "rank_8": (lambda x: x.permute(7, 2, 5, 0, 3, 6, 1, 4) + 1, rand(2, 3, 1, 2, 3, 2, 2, 3)),
    "one_tensor_in_every_role": (lambda x, unused: (x, x, x.clone(), x + x), rand(N), rand(2)),
}


@pytest.mark.parametrize("name", CASES)
def test_view(name):
    check(*CASES[name])


def test_assignment_to_a_slice_leaves_other_readers_alone():
    def assign(x, y):
        z = x * 2
        before = z + 1
        z[:, 1:6:2] = y
        z[0] = 7.0
        shifted = z.clone()
        shifted[:, 1:] = z[:, :-1]
        return before, z, shifted

    check(assign, rand(N, 7), rand(N, 3))


@pytest.mark.parametrize("dtype", PACKED, ids=str)
def test_rows_need_not_start_on_a_word(dtype):
    check(lambda x: (x[:, 1:].t(), torch.cat([x, x[:, :2], x], 1)), rand(N, 7, dtype=dtype))


def test_views_cost_nothing():
    def chain(x):
        return x.view(2, 3, 4, 5).permute(0, 2, 1, 3).reshape(8, 15)[1:7].t().flip(1) * 2

    check(lambda x: x.view(6, 20).t()[2:].unsqueeze(0).expand(3, -1, -1) * 2, rand(120), count=1)
    check(chain, rand(120))


def test_bits_are_viewed_as_another_dtype():
    def views(x, whole):
        halves = whole.view(torch.int16)
        return (
            x.view(torch.int32) & 0x7F800000,
            x.t().view(torch.int32)[1:],
            (x * 2).view(torch.uint8)[:, 1:],
            x.view(torch.int64),
            x.bfloat16().view(torch.int16),
            (halves[:, 1:4] & 0x3FFF).view(torch.float16) * 2,
            ((whole & 0x3FFFFFFF).int() | 1 << 29).view(torch.float32).log2(),
        )

    rows = Dyn(1, 7)
    check(views, rand(rows, 6), rand(rows, 3, dtype=torch.int64, high=2**62), wide=False)
