import pytest
import torch
from harness import Dyn, check, rand

KINDS = ["sum", "prod", "mean", "amax", "amin"]


def ids(*shape, below, low=0):
    return rand(*shape, dtype=torch.int64, low=low, high=below)


def test_scatter_lets_the_last_write_win():
    def writes(x, index, source):
        return (
            x.scatter(1, index, source),
            x.scatter(-1, index[:, :4] % 5, source),
            x.scatter(1, index, 2.5),
            x.scatter_add(1, index, source),
            x[0, 0, 0].scatter(0, index[0, 0, 0] * 0, source[0, 0, 0]),
        )

    batch = Dyn(1, 5)
    check(writes, rand(batch, 6, 5), ids(batch, 40, 3, below=6), rand(batch, 41, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.int8], ids=str)
def test_scatter_reduce(dtype):
    def reduces(x, index, source):
        forms = [(kind, own) for kind in KINDS for own in (True, False)]
        return [x.scatter_reduce(0, index, source, kind, include_self=own) for kind, own in forms]

    reach = {"low": -(2**33), "high": 2**33} if dtype == torch.int64 else {}
    values = rand(9, 4, dtype=dtype, **reach), rand(12, 3, dtype=dtype, **reach)
    check(reduces, values[0], ids(12, 3, below=9), values[1], unfused=False)


def test_extremes_keep_nan_and_order_low_words():
    def reduces(index, *sources):
        kinds = ("amax", "amin")
        return [s[:2].scatter_reduce(0, index, s, kind) for s in sources for kind in kinds]

    floats = torch.tensor([1.0, -torch.inf, torch.nan, 2.0, 3.0])
    wide = torch.tensor([2**31, -1, 2**31 - 1, -(2**31) - 1, 2**32 - 1])
    check(reduces, torch.tensor([0, 1, 0, 1, 0]), floats, wide)


def test_packed_and_wide_elements():
    def writes(index, *xs):
        return [x.index_copy(1, index, x.flip(1)) for x in xs] + [
            x.index_add(1, index, x) for x in xs[:4]
        ]

    dtypes = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.float64]
    check(writes, ids(7, below=7), *(rand(3, 7, dtype=dtype) for dtype in dtypes), unfused=False)


def test_index_put():
    def writes(x, i, j, v):
        aten = torch.ops.aten
        return (
            x.index_put((i, j), v),
            x.index_put((i, j), v[0], accumulate=True),
            aten.index_put(x, [None, i, j], v[:, :1].T[None], True),
            aten.index_put(x, [i, None, j], v[None, :, :1].expand(1, 3, 5)),
            aten.index_put(x, [None, None, j], v[0, 0]),
        )

    check(
        writes,
        rand(4, 5, 6),
        ids(Dyn(1, 9), 1, below=4, low=-4),
        ids(3, below=4, low=-4),
        rand(3, 6),
    )


def test_index_put_with_masks():
    def writes(x, mask, row):
        return (
            x.index_put((mask,), row[0]),
            x.index_put((mask[:, 0],), row, accumulate=True),
            x.index_put((mask,), x[mask] * 2),
        )

    rows = Dyn(1, 9)
    check(writes, rand(rows, 5), rand(rows, 5, dtype=torch.bool), rand(5))


def test_slices():
    def writes(x, index, source):
        return (
            x.index_add(1, index, source, alpha=-2),
            x.index_copy(-2, index, source),
            x.index_fill(1, index - 6, 7),
            x.index_reduce(1, index, source, "mean", include_self=False),
            x.put(index, source[0, :, 0], accumulate=True),
        )

    count = Dyn(1, 20)
    check(writes, rand(2, 6, 3), ids(count, below=6), rand(2, count, 3), unfused=False)


def test_nothing_to_write():
    def writes(x, none):
        return x.index_put((none,), x[0]), x.index_add(0, none, x[:0]), x.scatter(0, none[None], x)

    check(writes, rand(3, 4), ids(0, below=1))


def test_many_writers_meet_in_few_places():
    def writes(x, index, source):
        return x.scatter_add(0, index, source), x.scatter(0, index, source)

    check(writes, ids(3, below=9), ids(100_000, below=3), ids(100_000, below=2**40), unfused=False)


def test_the_grid_folds():
    rows = 65535 * 64 // 100 + 1
    check(lambda x, i: x.index_add(1, i, x), rand(rows, 100), ids(100, below=100), unfused=False)
