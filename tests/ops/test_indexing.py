import pytest
import torch
import torch.nn.functional as F
from harness import Dyn, check, exported, load, rand

import delegate

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.float64]


def ids(*shape, below, low=0, dtype=torch.int64):
    return rand(*shape, dtype=dtype, low=low, high=below)


def test_embedding_is_one_dispatch():
    check(F.embedding, ids(Dyn(1, 3), Dyn(1, 9), below=50), rand(50, 12), count=1)


def test_gather_and_index_select():
    def reads(x, index, vector):
        return (
            x.gather(1, index),
            x.gather(-1, index[:, :2] % 5),
            x.permute(2, 1, 0).index_select(1, vector),
            x.index_select(-1, vector[0] % 5),
            x.take(index - 7),
            x[0, 0, 0].gather(0, vector.long() * 0),
            x[0, 0, 0].index_select(0, vector[:1] * 0),
        )

    batch = Dyn(1, 6)
    check(reads, rand(batch, 7, 5), ids(batch, 9, 3, below=7), ids(4, below=7, dtype=torch.int32))


def test_advanced_indexing():
    def reads(x, i, j):
        return (
            x[i],
            x[:, i, j],
            x[i, :, j],
            x[:, i, :, j],
            x[..., j],
            x[i, j, i, j],
            torch.ops.aten.index(x, [None, j[0]]),
            x[:, [0, -1]],
        )

    check(reads, rand(4, 5, 4, 6), ids(Dyn(1, 5), 1, below=4, low=-4), ids(3, below=4, low=-4))


def test_more_indices_than_bindings():
    indices = [ids(9, below=2, low=-2) for _ in range(8)]
    check(
        lambda x, *i: (x[i], x.index_put(i, i[0].float())), rand(*[2] * 8), *indices, unfused=False
    )


def test_every_dtype_is_gathered():
    specs = [rand(5, 7, dtype=dtype) for dtype in [*DTYPES, torch.complex64]]
    check(
        lambda i, *xs: [y for x in xs for y in (x[i], x[:, i])],
        ids(9, below=5),
        *specs,
        unfused=False,
    )


def test_empty_indices_and_sources():
    def reads(x, empty, none, some):
        return (
            x[none],
            x.index_select(1, none),
            empty[:, some],
            empty[none],
            x.gather(0, none[None]),
        )

    check(reads, rand(3, 4), rand(0, 3), ids(0, below=1), ids(2, below=3))


@pytest.mark.parametrize(
    ("function", "refused"),
    [
        (lambda x, i: F.embedding(i, x), [-1, 4, 2**32, 2**32 + 1, -(2**63)]),
        (lambda x, i: x.index_select(1, i), [-1, 3]),
        (lambda x, i: x.gather(0, i[None]), [-1, 4]),
        (lambda x, i: x[i], [-5, 4, 2**32 - 1, -(2**32)]),
        (lambda x, i: x[:1][i], [1, -2]),
        (lambda x, i: x.index_put((i,), x[0]), [-5, 4]),
        (lambda x, i: x.scatter_add(0, i[None], x), [-1, 4, 2**40]),
        (lambda x, i: x.index_copy(0, i, x[:2]), [-1, 4]),
    ],
)
def test_an_index_out_of_range_is_refused(function, refused):
    x, valid = torch.randn(4, 3), torch.tensor([0, 0])
    with load(exported(function, x, valid)) as program:
        for index in refused:
            with pytest.raises(delegate.InputError, match=f"index {index} is out of range"):
                program(x.numpy(), torch.tensor([0, index]).numpy())
        torch.testing.assert_close(
            torch.tensor(program(x.numpy(), valid.numpy())), function(x, valid)
        )


def test_masks_decide_sizes():
    def selects(x, mask):
        return (
            mask.nonzero(),
            mask.nonzero_static(size=50, fill_value=-7),
            x.masked_select(mask),
            x[0, :3].masked_select(mask[:, :3]),
            x[mask],
            x[:, mask[0]],
            x[x > 99],
            x.relu().nonzero(),
        )

    rows = Dyn(1, 70)
    check(selects, rand(rows, 65), rand(rows, 65, dtype=torch.bool), unfused=False)


def test_nonzero_of_scalars_and_special_values():
    values = torch.tensor([0.0, -0.0, torch.nan, 1e-45, torch.inf])
    check(lambda x: (x.nonzero(), x[0].nonzero(), x[2].nonzero(), x[:0].nonzero()), values)


def test_masked_scatter():
    rows = Dyn(1, 9)
    check(
        lambda x, mask, source: (x.masked_scatter(mask, source), x.masked_scatter(mask[0], source)),
        rand(rows, 7),
        rand(rows, 7, dtype=torch.bool),
        rand(8, 8),
    )


def test_masked_scatter_refuses_a_short_source():
    x, mask, source = torch.zeros(4), torch.tensor([True, False, False, True]), torch.ones(2)
    content = exported(torch.masked_scatter, x, mask, source)
    with load(content) as program, pytest.raises(delegate.InputError, match="more true elements"):
        program(x.numpy(), torch.ones(4, dtype=torch.bool).numpy(), source.numpy())


def test_repeat_interleave():
    rows = Dyn(2, 40)
    check(lambda x, n: x.repeat_interleave(n, 0), rand(rows, 3), ids(rows, below=4))
    check(lambda n: torch.repeat_interleave(n, output_size=5), torch.tensor([2, 0, 3]))


def test_embedding_bag():
    def bags(weight, words, offsets, scales):
        return (
            *(F.embedding_bag(words, weight, offsets, mode=m) for m in ("sum", "mean", "max")),
            F.embedding_bag(words, weight, offsets, mode="max", padding_idx=2),
            F.embedding_bag(words, weight, offsets, mode="sum", per_sample_weights=scales),
            *(
                F.embedding_bag(words, weight, offsets[:-1], include_last_offset=True, **form)
                for form in ({"mode": "mean"}, {"mode": "max"}, {"padding_idx": 1})
            ),
            F.embedding_bag(words.view(3, 4), weight),
        )

    check(
        bags,
        rand(5, 6),
        ids(12, below=5),
        torch.tensor([0, 3, 3, 7, 12]),
        rand(12),
        unfused=False,
        wide=False,
    )
