"""On Dawn, large results stay in the memory that the GPU wrote. They must behave as any array."""

import gc
import os
import random
import warnings

import numpy as np
import pytest
import torch

import delegate
from delegate.export import export
from delegate.runtime.backends import pinned

LONGEST = 200_000


class Affine(torch.nn.Module):
    def forward(self, x):
        return x * 2 + 1, x[:3] - 1, -x


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path, length = tmp_path_factory.mktemp("large") / "affine.pte", torch.export.Dim("n", min=4)
    export(Affine().eval(), (torch.zeros(LONGEST),), dynamic_shapes=({0: length},)).save(path)
    return path


def called(program, value, length=LONGEST):
    x = np.arange(length, dtype=np.float32) + value
    return delegate.run(program, [x]), [y.numpy() for y in Affine()(torch.from_numpy(x))]


def lent(program, value, length=LONGEST):
    return [called(program, value, length) for _ in range(3)][-1]


def test_no_later_call_changes_a_result_or_a_view_of_one(file):
    draw, kept = random.Random(0), []
    with delegate.load(file) as program:
        for value in range(60):
            found, expected = called(
                program, value, draw.choice([5, LONGEST, LONGEST, 3 * LONGEST])
            )
            which, keep = draw.randrange(3), draw.choice([lambda y: y[1:], torch.from_numpy])
            found[which] += 1
            kept.append((keep(found[which]), keep(expected[which] + 1)))
            del found, kept[: draw.choice([0, 0, 0, 0, 4])]
            assert all(np.array_equal(*pair) for pair in kept)
    del program
    gc.collect()
    assert kept and all(np.array_equal(*pair) for pair in kept)


def test_a_steady_loop_copies_no_large_result_where_memory_can_be_pinned(file):
    with delegate.load(file) as program:
        gpu, counts = program._open().device.gpu, []
        for value in range(8):
            found, _ = called(program, value)
            counts.append(gpu.objects_created)
            copies = value < 2 or not getattr(gpu, "pins", False)
            assert [y.flags.owndata for y in found] == [copies, True, copies]
    assert len(set(counts[3:])) == 1


def test_pinned_memory_is_given_back(file):
    gc.collect()
    before = set(pinned._every)
    for value in range(8):
        lent(delegate.load(file), value)  # never closed
        gc.collect()
        assert len(set(pinned._every) - before) <= 4
    with delegate.load(file) as program:
        for length in (LONGEST, 2 * LONGEST, 4 * LONGEST):
            lent(program, 0, length)
    assert set(pinned._every) <= before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_gets_its_own_copy_of_the_results(file):
    with delegate.load(file) as closed:
        earlier = lent(closed, 7)
    with delegate.load(file) as program:
        pairs = [*zip(*lent(program, 1)), *zip(*earlier)]
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if not child:
            is_right = all(np.array_equal(*pair) for pair in pairs)
            pairs[0][0][:] = 0
            os._exit(not is_right)
        assert os.waitpid(child, 0)[1] == 0
        assert all(np.array_equal(*pair) for pair in pairs)
        pairs[0][0][:] = 0  # a write parts the pages from those that the GPU knows
        del pairs
        for value in range(6):
            assert all(map(np.array_equal, *called(program, value)))
