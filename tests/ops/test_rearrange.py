import torch
import torch.nn.functional as F
from harness import Dyn, check, rand


def test_as_strided_addresses_eager_memory():
    def views(x):
        return (
            x.as_strided((3, 4), (2, 5), 1),
            x.as_strided((2, 3, 2), (0, 1, 1)),
            x.as_strided((), (), 7),
            x.T.as_strided((4, 2), (1, 6)),
            x[2:].as_strided((3,), (4,)),
            (x.T * 2).as_strided((5, 2), (3, 1)),
            x.as_strided_scatter(x[:2, :3], (2, 3), (7, 2), 1),
        )

    check(views, rand(5, 6))


def test_diagonals():
    def diagonals(x):
        return (
            x.diagonal(),
            x.diagonal(2, 2, 0),
            x.diagonal(-1, -1, 1),
            x.diagonal(9, 0, 2),
            x.diagonal_scatter(x.diagonal(-1, 2, 0) * 2, -1, 2, 0),
        )

    check(diagonals, rand(4, Dyn(5, 8), 3))


def test_roll():
    def rolls(x):
        return x.roll(2), x.roll((-1, 9), (0, 1)), x.roll((1, 1), (1, -1)), x[:, :0].roll(1, 1)

    check(rolls, rand(Dyn(1, 6), 7, dtype=torch.int16))


def test_shuffles():
    def shuffles(x):
        return F.pixel_shuffle(x, 2), F.pixel_unshuffle(x[0], 3), F.channel_shuffle(x, 4)

    check(shuffles, rand(Dyn(1, 3), 8, 3, 6))


def test_unfold_and_fold():
    def folds(x):
        forms = [((2, 3), 1, 0, 1), ((3, 2), (2, 1), (1, 2), (2, 3)), (3, (2, 3), 1, (4, 2))]
        columns = [F.unfold(x, *form) for form in forms]
        images = [F.fold(c.sin(), x.shape[2:], *form) for c, form in zip(columns, forms)]
        return columns, images, F.unfold(x[0], 2)

    check(folds, rand(Dyn(1, 2), 2, 7, 8), unfused=False)


def test_resize_keeps_the_leading_elements():
    check(lambda x: (x * 2).resize_(2, 3), rand(3, 4))


def test_distances():
    def distances(x, y):
        orders = (0, 0.5, 1, 2, 3, torch.inf)
        return [torch.cdist(x, y, p) for p in orders], F.pdist(x[0]), F.pdist(y, 1), F.pdist(y[:1])

    check(distances, rand(2, 6, 33), rand(5, 33), unfused=False)
