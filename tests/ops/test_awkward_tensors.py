"""Faults that cut across the op families."""

import numpy as np
import torch
import torch.nn.functional as F
from harness import Dyn, check, draw, exported, load, poison, rand, to_numpy

import delegate


def test_kernels_take_rank_8():
    def kernels(x, y):
        return (
            x.permute(7, 0, 6, 1, 5, 2, 4, 3).sum((1, 4)),
            (x + y).softmax(3),
            x.flip(0, 7).cumsum(4),
            x @ x.mT,
            x.sort(2)[0],
            F.pad(x, (1, 0) * 8),
        )

    check(kernels, rand(2, 1, 3, 2, 2, 1, 3, 2), rand(2, 1, 1, 3, 1), unfused=False)


def test_hundreds_of_inputs_outnumber_the_bindings():
    check(lambda *xs: (torch.cat(xs), sum(xs)), *[rand(3)] * 200, unfused=False)


def test_a_varying_size_may_be_zero():
    def kernels(x, w):
        return (
            x @ w,
            x.T @ x,
            x.softmax(0),
            F.layer_norm(x, (4,)),
            x.cumsum(0),
            x.mean(0),
            x.prod(0),
            x.sort(0)[1],
            torch.cat([x, w.T]),
            F.pad(x, (0, 0, 1, 1)),
        )

    check(kernels, rand(Dyn(0, 5), 4), rand(4, 3), unfused=False)


def test_empty_batches_and_keys():
    def layers(x, w, keys):
        return (
            F.conv2d(x, w),
            F.conv_transpose2d(x, w),
            F.interpolate(x, scale_factor=2.0),
            F.scaled_dot_product_attention(w, keys, keys),
        )

    check(layers, rand(0, 3, 4, 4), rand(3, 3, 2, 2), rand(3, 3, 0, 2), unfused=False)


def test_one_tensor_as_every_operand_of_a_kernel():
    def kernels(x, i):
        heads = x[None, None]
        attended = F.scaled_dot_product_attention(heads, heads, heads, heads)
        return x.addmm(x, x), attended, F.conv2d(heads, heads), i[i], i.scatter_add(0, i, i), x

    check(kernels, rand(4, 4), rand(5, dtype=torch.int64, low=0, high=5))


def test_logsumexp_of_infinities_and_large_values():
    inf = torch.inf
    x = torch.tensor(
        [[-inf, -inf], [-inf, 1], [3e38, 3e38], [inf, 0], [-1e4, -1e4], [0, inf - inf]]
    )
    check(lambda x: (x.logsumexp(1), x.logcumsumexp(1), torch.logaddexp(*x.T)), x, unfused=False)


def test_repeated_calls_give_the_same_bits():
    """Only real hardware shows a race or a missing barrier, and not in every call."""

    def cooperative(x):
        heads, flags = x.reshape(1, 8, 37, 32), x[:, 1:] > 0
        return (
            x @ x.T,
            F.scaled_dot_product_attention(heads, heads, heads),
            F.layer_norm(x, x.shape[1:]).softmax(1),
            x.sum(),
            x.flatten().cumsum(0),
            *x.sort(),
            torch.cat([flags, flags[:, ::3]], 1),
            x[:, 1:].half().T.contiguous(),
        )

    spec = rand(8, 37 * 32)
    inputs = [to_numpy(x) for x in draw([spec])]
    with load(exported(cooperative, spec)) as program:
        first = delegate.run(program, inputs)
        for _ in range(10):
            poison(program)
            for found, wanted in zip(delegate.run(program, inputs), first, strict=True):
                np.testing.assert_array_equal(found, wanted)


def test_a_long_formula_of_sizes_alone_compiles():
    def scaled(x):
        return torch.full((), x.shape[0]).log().sqrt().erf().tanh().pow(1.7).sin() + x

    check(scaled, rand(Dyn(1, 9)), unfused=False)
