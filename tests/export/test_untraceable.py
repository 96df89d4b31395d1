"""What torch cannot trace is explained in a few lines: the cause, the model's line, a way round."""

import logging
import traceback

import pytest
import torch
from modules import AUTO, Holder, module_of
from torch import nn
from torch.export import Dim
from torch.nn.utils import rnn

import delegate
from delegate.export import export

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|[Ss]parse)")
X = torch.randn(6, 3, 4)


def packs(self, x):
    packed = rnn.pack_padded_sequence(x, (x[0, :, 0] > 9) + 2, enforce_sorted=False)  # here
    return rnn.pad_packed_sequence(self.layer(packed)[0])[0]


def calls_layer(self, x):
    return self.layer(x)  # here


def multiplies(self, x):
    return torch.sparse.mm(self.layer, x[0])  # here


def sparsifies(x):
    edges = torch.sparse_coo_tensor(torch.tensor([[0, 1], [1, 2]]), x[0, 0, :2], (3, 3))  # here
    return edges @ x[0]


def branches(x):
    if x.sum() > 0:  # here
        return x
    return -x


def branches_on_a_count(x):
    found = x[x > 0]
    return found.max() if found.numel() > 3 else x.max()  # here


def loops_on_data(x):
    for _ in range(int((x > 0).sum())):  # here
        x = x * 2
    return x


def compares(x):
    return x if torch.allclose(x, x.round()) else -x  # here


def quantized(layer):
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer))


REFUSED = {
    "packed": (lambda: Holder(packs, layer=nn.GRU(4, 2)), "packed sequence", "padded"),
    "linear": (lambda: Holder(calls_layer, layer=quantized(nn.Linear(4, 2))), "quantize_", "int8"),
    "lstm": (lambda: Holder(calls_layer, layer=quantized(nn.LSTM(4, 2))), "quantize_", "int8"),
    "coo": (lambda: Holder(multiplies, layer=torch.eye(3).to_sparse()), "sparse", "to_dense"),
    "csr": (lambda: Holder(multiplies, layer=torch.eye(3).to_sparse_csr()), "sparse", "to_dense"),
    "made sparse": (lambda: module_of(sparsifies), "sparse", "index_add"),
    "branch": (lambda: module_of(branches), "data", "torch.cond"),
    "count": (lambda: module_of(branches_on_a_count), "data", "torch.cond"),
    "loop": (lambda: module_of(loops_on_data), "data", "torch.while_loop"),
    "allclose": (lambda: module_of(compares), "data", "torch.where"),
}


def assert_explains(message, cause, remedy):
    first, place, last = message.splitlines()
    assert cause in first and remedy in last
    assert place.startswith(f"  at {__file__}:") and place.endswith("# here")


@pytest.mark.parametrize("kind", REFUSED)
def test_a_refusal(kind, capfd, caplog, monkeypatch):
    build, cause, remedy = REFUSED[kind]
    monkeypatch.setattr(logging.getLogger("torch"), "handlers", [caplog.handler])
    with pytest.raises(delegate.UnsupportedError) as caught:
        export(build(), (X,))
    assert_explains(str(caught.value), cause, remedy)
    assert "forms.py" not in "".join(traceback.format_exception(caught.value))
    assert not capfd.readouterr().err
    assert all(record.levelno < logging.WARNING for record in caplog.records)


def test_any_other_error_keeps_torch_s_words_and_gets_the_line():
    def forward(x):
        return x @ x  # here

    with pytest.raises(delegate.UnsupportedError, match=r"(?s)dim.*  at .*# here$") as caught:
        export(module_of(forward), (X,))
    assert caught.value.__cause__ is not None


def by_index(x):
    return sum(x[t] * t for t in range(x.shape[0]))  # here


def by_row(x):
    return torch.stack([row.exp() for row in x])  # here


def while_short(x):
    t, total = 0, 0
    while t < x.shape[0]:  # here
        t, total = t + 1, total + x[t]
    return total


def by_chunk(x):
    return sum(chunk.sum(0).exp() for chunk in x.split(4))  # here


@pytest.mark.parametrize("loop", [by_index, by_row, while_short, by_chunk])
def test_a_python_loop_over_a_length_that_varies_draws_a_warning(loop):
    with pytest.warns(UserWarning) as caught:
        program = export(module_of(loop), (X,), dynamic_shapes=(({0: AUTO},),))
    (message,) = [str(warning.message) for warning in caught]
    assert_explains(message, "dim 0 of inputs_0", "scan")
    with pytest.raises(delegate.InputError):
        delegate.run(program, [torch.randn(11, 3, 4).numpy()])


@pytest.mark.parametrize("dim", [Dim.DYNAMIC, Dim("length", max=64)])
def test_that_loop_is_refused_if_the_length_must_vary(dim, capfd):
    with pytest.raises(delegate.UnsupportedError) as caught:
        export(module_of(by_index), (X,), dynamic_shapes=(({0: dim},),))
    assert_explains(str(caught.value), "declared dynamic", "scan")
    assert not capfd.readouterr().err
