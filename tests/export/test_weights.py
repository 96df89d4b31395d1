"""Parameters, buffers and constants: how they are stored, shared and written."""

import ml_dtypes
import numpy as np
import pytest
import torch
from modules import Holder, assert_matches, content, method_of, module_of
from torch import nn

import delegate
from delegate.export import export
from delegate.schema.dtypes import DType

X = torch.linspace(-1, 1, 128).reshape(2, 64)


def test_tied_weights_are_stored_once_and_unused_ones_not_at_all(tmp_path):
    model = Holder(
        lambda self, ids: self.head(self.embed(ids)),
        embed=nn.Embedding(500, 64),
        head=nn.Linear(64, 500, bias=False),
        unused=nn.Linear(500, 500),
    )
    model.head.weight = model.embed.weight
    program = export(model, (torch.tensor([1, 2]),))
    assert len(content(program, tmp_path)) < 1.1 * model.embed.weight.nbytes
    assert_matches(program, model, torch.tensor([499, 0]))


def test_weights_of_every_kind():
    whole = torch.randn(64, 5)
    model = Holder(
        lambda self, x: (
            x + self.turned[:2] + self.plain + self.fleeting + self.spread,
            self.empty,
        ),
        turned=nn.Parameter(whole.t()[1:]),
        spread=torch.randn(1).expand(64),
        empty=torch.ones(0, 2),
    )
    model.plain = whole[:, 3]
    model.register_buffer("fleeting", whole[:, 4], persistent=False)
    assert_matches(export(model, (X,)), model, X)


def test_bfloat16_checkpoint():
    model = nn.Linear(64, 8, dtype=torch.bfloat16).eval()
    found = export(model, (X.bfloat16(),), fallback=False)(X.numpy().astype(ml_dtypes.bfloat16))
    assert found.dtype == ml_dtypes.bfloat16
    expected = model(X.bfloat16()).detach().float()
    np.testing.assert_allclose(found.astype(np.float32), expected, atol=1e-2)


def test_weights_without_data_are_refused():
    model = nn.Linear(64, 8, device="meta").eval()
    with pytest.raises(delegate.InputError, match="weight is on the meta device"):
        export(model, (X.to("meta"),))


def test_fp16_halves_only_what_fits(tmp_path):
    model = nn.ModuleDict({name: nn.Linear(64, 64) for name in ("usual", "huge", "faint")})
    model.huge.weight.data[0, 0] = 1e5
    model.faint.weight.data *= 1e-7
    model = Holder(
        lambda self, x: self.all.usual(x) + self.all.huge(self.all.faint(x) / 9), all=model
    )
    program = export(model, (X,), precision="fp16")
    method = method_of(program, tmp_path)
    stored = [(info.dtype, len(info.shape)) for info in method.values if getattr(info, "data", 0)]
    assert method.precision == "fp16"
    assert stored.count((DType.FLOAT16, 2)) == 1
    assert stored.count((DType.FLOAT32, 2)) == 2
    assert stored.count((DType.FLOAT32, 1)) == 3
    assert_matches(program, model, X, tolerance=1e-2)


@pytest.mark.parametrize("initial", [0.0, -0.0, 3.0])
def test_buffers_last_between_calls(initial, tmp_path):
    def accumulate(self, x):
        before = 1 / self.total[0]
        self.total[:2] += x
        return self.total.sum(0), before

    model = Holder(accumulate, total=torch.full((999, 64), initial))
    program = export(model, (X,))
    assert (len(content(program, tmp_path)) < 20_000) == (str(initial) == "0.0")
    for _ in range(2):
        assert_matches(program, model, X + 2)
    program.reset()
    model.total.fill_(initial)
    assert_matches(program, model, X + 2)


def test_a_mutated_input_comes_back_first():
    program = export(module_of(lambda x, y: y.mul_(2) + x), (X, X))
    given = X.numpy().copy()
    np.testing.assert_allclose(delegate.run(program, [given, given]), [X * 2, X * 3], atol=1e-6)
    np.testing.assert_allclose(program(given, given), X * 3, atol=1e-6)
    np.testing.assert_array_equal(given, X)


def test_methods_share_weights_and_the_buffers_that_their_modules_share(tmp_path):
    layer, total = nn.Linear(64, 512), torch.ones(2, 512)
    modules = {
        "add": Holder(lambda self, x: self.total.add_(self.f(x)).sum(), f=layer, total=total),
        "read": Holder(lambda self, x: self.seen - self.f(x), f=layer, seen=total),
        "apart": Holder(lambda self, x: self.total.add_(x.sum()) * 1, total=total.clone()),
    }
    program = export({name: torch.export.export(module, (X,)) for name, module in modules.items()})
    assert program.methods == list(modules)
    assert len(content(program, tmp_path)) < 1.3 * layer.weight.nbytes
    for name in ["read", "add", "apart", "add", "read", "apart"]:
        assert_matches(program, modules[name], X + 1, method=name)
