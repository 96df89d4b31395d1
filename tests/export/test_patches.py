"""Patches of torch are undone, fail clearly, and do not reach other threads."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from modules import AUTO, Holder, assert_matches, content, module_of
from torch.nn.modules import transformer

from delegate import UnsupportedError
from delegate.export import export

X = torch.ones(5, 2, 3)
ROWS = (({0: AUTO},),)


def patch_targets():
    return (
        math.sqrt,
        transformer._detect_is_causal_mask,
        vars(torch.distributions.Distribution)["_validate_args"],
        torch._meta_registrations.pooling_output_shape_pad_lr,
        torch._decomp.decomposition_table[torch.ops.aten.gru.input],
    )


def test_threads_export_at_once(tmp_path):
    def forward(self, x):
        return self.layer(x)[0] / math.sqrt(x.shape[0])

    shared = Holder(forward, layer=torch.nn.GRU(3, 4))
    models = [shared, shared, Holder(lambda self, x: self.sum.add_(x[0]) * 1, sum=X[0].clone())]
    before, start = patch_targets(), threading.Barrier(len(models))

    def work(model):
        start.wait()
        return export(model, (X,), dynamic_shapes=ROWS)

    with ThreadPoolExecutor(len(models)) as pool:
        programs = list(pool.map(work, models))
    assert patch_targets() == before
    assert content(programs[0], tmp_path) == content(programs[1], tmp_path)
    for program, model in zip(programs, models):
        assert_matches(program, model, torch.randn(7, 2, 3))


def test_another_thread_sees_torch_s_own_behaviour(monkeypatch):
    # An earlier torch.compile turns this off for the process.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)

    def elsewhere():
        with pytest.raises(ValueError, match="scale"):
            torch.distributions.Normal(0.0, -1.0)
        with pytest.raises(ValueError):
            math.sqrt(-1)
        mask = torch.nn.Transformer.generate_square_subsequent_mask(3)
        return transformer._detect_is_causal_mask(mask), math.sqrt(2)

    def forward(x):
        seen.append(pool.submit(elsewhere).result())
        return x + 1

    seen = []
    with ThreadPoolExecutor(1) as pool:
        export(module_of(forward), (X,))
    assert set(seen) == {elsewhere()}


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch._meta_registrations, "pooling_output_shape_pad_lr"),
        (transformer, "_detect_is_causal_mask"),
    ],
)
def test_a_missing_target_is_named_and_the_rest_is_undone(owner, name, monkeypatch):
    before = patch_targets()
    with monkeypatch.context() as changes:
        changes.delattr(owner, name)
        with pytest.raises(UnsupportedError, match=f"{name} in .* torch .* does not have"):
            export(module_of(torch.neg), (X,))
    assert patch_targets() == before
