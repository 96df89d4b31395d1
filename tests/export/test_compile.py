"""`torch.compile(model, backend=backend)`."""

import copy

import pytest
import torch
from modules import Holder
from torch import nn

import delegate
from delegate.export import backend


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """The programs that have run, each once."""
    seen, run = {}, delegate.run

    def watched(program, inputs):
        seen[program] = None
        return run(program, inputs)

    monkeypatch.setattr(delegate, "run", watched)
    torch._dynamo.reset()
    with torch.no_grad():
        yield seen


def compiled(model, **options):
    return torch.compile(model, backend=backend, options={"fallback": False, **options})


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_shapes_change_without_an_export_for_each(programs):
    model = Holder(lambda self, x: self.f(x).view(x.shape[0], 2, -1).relu(), f=nn.Linear(4, 6))
    fast = compiled(model)
    for rows in (3, 5, 9, 2, 40):
        x = torch.randn(rows, 4)
        assert_close(fast(x), model(x))
    assert len(programs) == 2  # torch first compiles for the size that it sees


def test_graph_breaks(programs):
    def function(x, scale):
        y = x.sin() * scale
        return y.exp() if y.sum() > 0 else -y

    fast = compiled(function)
    for x, scale in [(torch.ones(3), 2.0), (-torch.ones(3), 2.0), (torch.ones(3), 0.5)]:
        assert_close(fast(x, scale), function(x, scale))
    assert len(programs) >= 3


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.mul_(2),
        lambda layer: layer.weight.data[0, 0].fill_(9),
        lambda layer: setattr(layer.bias, "data", torch.ones(6)),
        lambda layer: setattr(layer, "bias", nn.Parameter(torch.ones(6))),
        lambda layer: layer.load_state_dict(nn.Linear(4, 6).state_dict()),
    ],
    ids=["in place", "through data", "new data", "new parameter", "state dict"],
)
def test_changed_weights_are_noticed(change, programs):
    model, x = Holder(lambda self, x: self.f(x), f=nn.Linear(4, 6)), torch.randn(2, 4)
    fast = compiled(model)
    for _ in range(2):
        assert_close(fast(x), model(x))
        assert_close(fast(x), model(x))
        assert len(programs) <= 2
        change(model.f)


def test_inputs_and_buffers_are_written_back(programs):
    model = Holder(lambda self, x: self.total.add_(x.mul_(2)) + 1, total=torch.zeros(3))
    reference, ours, theirs = copy.deepcopy(model), torch.ones(3), torch.ones(3)
    fast = compiled(model)
    for _ in range(3):
        assert_close((fast(ours), ours, model.total), (reference(theirs), theirs, reference.total))
    assert len(programs) == 1


def test_a_bad_index_is_an_error_and_the_next_call_works():
    model = Holder(lambda self, ids: self.f(ids), f=nn.Embedding(5, 2))
    fast = compiled(model)
    with pytest.raises(delegate.InputError):
        fast(torch.tensor([5]))
    assert_close(fast(torch.tensor([4])), model.f.weight[4:])


def view_of_an_input(x):
    view, twice = x[1:].t(), x * 2
    torch._dynamo.graph_break()
    view.add_(1)
    return x + twice


def views_of_a_result(x):
    y = x.sin()
    row, repeated, bits = y[1], y[:1].expand(2, -1), y.view(torch.int32)
    torch._dynamo.graph_break()
    row.add_(1)
    y.neg_()
    return y, repeated, bits < 0


def transposed_result(x):
    y = x.t().sin()
    torch._dynamo.graph_break()
    return y.t().view(-1)


@pytest.mark.filterwarnings("ignore:.*shares memory")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [view_of_an_input, views_of_a_result, transposed_result])
def test_results_lie_in_memory_as_eager_s_do(function, dynamic):
    fast = torch.compile(function, backend=backend, dynamic=dynamic)
    for rows, skipped in ((3, 2), (5 if dynamic else 3, 3)):
        ours = torch.randn(skipped + rows, 4)
        theirs = ours.clone()
        assert_close((fast(ours[skipped:]), ours), (function(theirs[skipped:]), theirs))


def test_a_write_to_overlapping_inputs_is_seen_through_both(programs):
    def function(a, b):
        a.add_(1)
        return b * 2

    fast, x = torch.compile(function, backend=backend), torch.zeros(6)
    assert compiled(function)(x[::2], x[1::2]).tolist() == [0, 0, 0] and programs
    with pytest.warns(UserWarning, match="shares memory"):
        assert fast(x[:3], x[2:5]).tolist() == [4, 0, 2]
    with pytest.raises(delegate.UnsupportedError, match="shares memory"):
        compiled(function)(x[:3], x[2:5])


def test_as_strided_counts_its_offset_from_the_start_of_the_storage(programs):
    def function(x):
        return x.as_strided((2,), (2,), 1) * 1

    x = torch.arange(8.0)
    assert compiled(function)(x[:6]).tolist() == [1, 3] and programs
    with pytest.warns(UserWarning, match="as_strided"):
        assert torch.compile(function, backend=backend)(x[2:]).tolist() == [1, 3]


def test_weights_changed_behind_torch_s_back_are_noticed(programs):
    model, x = Holder(lambda self, x: self.f(x), f=nn.Linear(4, 6)), torch.randn(2, 4)
    weight, biases = model.f.weight.detach().numpy(), torch.randn(12)
    weight[0, 0], model.f.bias.data = torch.nan, biases[:6]
    fast = compiled(model)
    fast(x), fast(x)
    assert len(programs) == 1
    weight[:] = 1
    assert_close(fast(x), model(x))
    model.f.bias.data = biases[6:]
    assert_close(fast(x), model(x))


def test_torch_s_seed_repeats_the_draws_of_a_graph_with_no_inputs():
    fast, draws = compiled(lambda: torch.rand(9) + 1), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(fast().tolist())
    assert draws[0] == draws[1] != draws[2]


def test_cutting_off_a_gradient_is_not_silent():
    with torch.enable_grad(), pytest.warns(UserWarning, match="requires gradients"):
        compiled(lambda x: x.sin())(torch.ones(3, requires_grad=True))
    with torch.enable_grad(), pytest.warns(UserWarning, match="requires gradients"):
        torch.nn.Linear(2, 2)(compiled(torch.nn.Linear(3, 2))(torch.ones(3))).sum().backward()
