"""Choosing outputs with `outputs=`, and the tensors that they fill with `on_gpu=`."""

import itertools

import numpy as np
import pytest
import torch
from harness import assert_matches, exported, rand
from torch import nn

import delegate
from delegate import GpuTensor, InputError


class Heads(nn.Module):
    """Layers on one input are joined, so each choice of them packs weights of its own."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(8, 4) for _ in range(4))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        return *(head(x) for head in self.heads), self.calls.clone()


X = torch.arange(8.0).sin()[None]


@pytest.fixture(scope="module")
def heads():
    model = Heads().requires_grad_(False)
    return exported(model, rand(1, 8)), [head(X) for head in model.heads]


@pytest.fixture
def program(heads):
    with delegate.load(heads[0]) as program:
        yield program


def test_every_order_of_the_same_outputs_shares_an_executor(heads, program):
    for order in itertools.permutations([0, 1, 3]):
        assert_matches(delegate.run(program, [X], outputs=order), [heads[1][i] for i in order])
    program(X)
    assert delegate.run(program, [X], outputs=[-1, 3, 2, 1, 0])[0] == 8
    assert len(program._executors) == 2


def test_on_gpu_follows_the_order_of_outputs(heads, program):
    target = program.to_gpu(np.zeros((1, 4), np.float32))
    found = delegate.run(program, [X], outputs=[3, 0, 2, 0], on_gpu=[target, False, True, False])
    assert found[0] is target
    assert [type(x) for x in found] == [GpuTensor, np.ndarray, GpuTensor, np.ndarray]
    assert_matches([np.asarray(x) for x in found], [heads[1][i] for i in (3, 0, 2, 0)])
    with pytest.raises(InputError, match=r"output 0 is float32\[\], but on_gpu\[0\]"):
        delegate.run(program, [X], outputs=[4, 0], on_gpu=[target, False])


def test_old_choices_of_outputs_are_freed(heads, program, monkeypatch):
    monkeypatch.setattr("delegate.program._KEPT_SELECTIONS", 2)
    pairs, results, resident = list(itertools.combinations(range(4), 2)) * 2, [], []
    for pair in pairs:
        results.append(delegate.run(program, [X], outputs=pair, on_gpu=True))
        resident.append(program._open().persistent.nbytes)
    assert len(program._executors) == 2 and max(resident) == resident[1]
    for pair, found in zip(pairs, results):
        assert_matches([x.numpy() for x in found], [heads[1][i] for i in pair])
    assert program(X)[-1] == len(pairs) + 1


@pytest.mark.parametrize("offset", [None, 0, 12, 16])
def test_outputs_cannot_fill_the_same_memory(heads, program, offset):
    buffer = program.to_gpu(np.zeros(8, np.float32)).buffer
    first = GpuTensor(buffer, (1, 4), np.float32)
    second = first if offset is None else GpuTensor(buffer, (1, 4), np.float32, offset)
    targets = [second, True, first, False, False]
    if offset == 16:
        delegate.run(program, [X], on_gpu=targets)
        assert_matches([second.numpy(), first.numpy()], heads[1][:3:2])
        return
    with pytest.raises(InputError, match=r"on_gpu\[0\] and on_gpu\[2\] share memory"):
        delegate.run(program, [X], on_gpu=targets)
    assert program(X)[-1] == 1, "the refused call must not count"
