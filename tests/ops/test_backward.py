import pytest
import torch
import torch.nn.functional as F
from harness import Dyn, check, rand

aten = torch.ops.aten


@pytest.mark.parametrize("transposed", [False, True])
def test_convolution_backward(transposed):
    def gradients(x, weight):
        form = [2, 3], [1, 0], [1, 2], transposed, [int(transposed), 0], 2
        grad = aten.convolution(x, weight, None, *form).sin()
        return aten.convolution_backward(grad, x, weight, [grad.shape[1]], *form, [True] * 3)

    check(gradients, rand(2, 4, 6, 8), rand(4, 2, 3, 2), unfused=False)


def test_pooling_backward():
    def gradients(x):
        window = [3, 2], [2, 1], [1, 0]
        pooled, indices = aten.max_pool2d_with_indices(x, *window, [1, 1], True)
        return (
            aten.max_pool2d_with_indices_backward(pooled, x, *window, [1, 1], True, indices),
            aten.avg_pool2d_backward(pooled, x, *window, True, False, None),
            aten.avg_pool2d_backward(F.avg_pool2d(x[0], 2), x[0], [2], [], [0], False, True, 3),
            aten._adaptive_avg_pool2d_backward(x[:, :, :4, :3], x),
            aten._adaptive_avg_pool2d_backward(x, x[:, :, :4, :3]),
        )

    check(gradients, rand(Dyn(1, 2), 3, 6, 7), unfused=False)


def test_embedding_backward():
    def gradients(grad, words):
        return [
            aten.embedding_dense_backward(grad, words, 7, *form)
            for form in ((-1, False), (2, True))
        ]

    rows = Dyn(1, 5)
    check(gradients, rand(rows, 4, 3), rand(rows, 4, dtype=torch.int64, low=0, high=6))


def test_norm_backward():
    def gradients(grad, x, weight):
        _, *layer = aten.native_layer_norm(x, [6, 5], weight, weight, 1e-5)
        sizes = x.shape[0], 6, 5, 2
        _, *group = aten.native_group_norm(x, None, None, *sizes, 1e-5)
        return (
            aten.native_layer_norm_backward(grad, x, [6, 5], *layer, weight, weight, [True] * 3),
            aten.native_layer_norm_backward(
                grad, x, [6, 5], *layer, None, None, [True, False, False]
            )[0],
            aten.native_group_norm_backward(
                grad, x, *group, weight[:, 0].clone(), *sizes, [True] * 3
            ),
        )

    batch = Dyn(1, 3)
    check(gradients, rand(batch, 6, 5), rand(batch, 6, 5), rand(6, 5), unfused=False)


@pytest.mark.parametrize(
    "inputs, outputs, groups, size", [(3, 8, 1, 9), (6, 12, 6, 7), (16, 24, 1, 3)], ids=str
)
def test_the_weight_gradient_of_a_stem_a_depthwise_and_a_late_convolution(
    inputs, outputs, groups, size
):
    def gradient(x, weight):
        form = [2, 2], [1, 1], [1, 1], False, [0, 0], groups
        grad = aten.convolution(x, weight, None, *form).sin()
        return aten.convolution_backward(grad, x, weight, None, *form, [False, True, False])[1]

    x = rand(Dyn(1, 3), inputs, size, size)
    check(gradient, x, rand(outputs, inputs // groups, 3, 3), unfused=False)


@pytest.mark.parametrize("table", [5, 40, 3000])
def test_an_infinite_gradient_stays_in_its_row_of_an_embedding(table):
    grad, words = torch.randn(9, 4), torch.tensor([1, 4, 1, 0, 2, 4, 4, 3, 1])
    grad[2, 1], grad[4, 3], grad[3, 0] = torch.inf, torch.nan, torch.nan
    check(lambda *x: aten.embedding_dense_backward(*x, table, 0, False), grad, words, unfused=False)


@pytest.mark.parametrize("train", [False, True])
def test_batch_norm_backward(train):
    def gradients(grad, x, weight, mean, variance):
        y, *saved, new_mean, new_variance = aten._native_batch_norm_legit_functional(
            x, weight, weight, mean, variance, train, 0.2, 1e-3
        )
        saved = saved if train else (None, None)
        args = grad, x, weight, mean, variance, *saved, train, 1e-3, [True] * 3
        return y, new_mean, new_variance, aten.native_batch_norm_backward(*args)

    batch = Dyn(1, 3)
    statistics = rand(6), rand(6, low=0.5, high=2)
    check(gradients, rand(batch, 6, 5), rand(batch, 6, 5), rand(6), *statistics, unfused=False)
