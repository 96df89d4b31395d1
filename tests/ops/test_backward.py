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
