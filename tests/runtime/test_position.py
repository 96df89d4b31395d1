"""A number that a model reads from an input, as a language model reads its position."""

import numpy as np
import pytest
import torch
from harness import exported, load

import delegate


def window(x, position):
    start = position.item()
    torch._check(start >= 0)
    torch._check(start <= 7)
    return x.narrow(0, start, 3) * 2


@pytest.fixture(scope="module")
def program():
    with load(exported(window, torch.zeros(10), torch.tensor([2]))) as program:
        yield program


def test_each_position_is_used_and_checked(program):
    x = np.arange(10, dtype=np.float32)
    for start in (0, 1, 7, 3):
        (y,) = delegate.run(program, [x, np.array([start])])
        assert y.tolist() == (2 * x[start : start + 3]).tolist()
        with pytest.raises(delegate.InputError):
            delegate.run(program, [x, np.array([start + 8])])


def test_it_may_be_on_the_gpu(program):
    (y,) = delegate.run(program, [np.arange(10.0), program.to_gpu(np.array([5]))])
    assert y.tolist() == [10, 12, 14]
