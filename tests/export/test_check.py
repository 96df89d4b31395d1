"""What tracing would lose is made right, or refused by name. Harmless cases still export."""

import copy
import dataclasses
import functools
import itertools
import random
import re
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from modules import AUTO, Holder, assert_matches, module_of
from random_modules import check_module
from torch import nn
from torch.export import Dim

import delegate
from delegate.export import backend, export
from delegate.export.prepare import prepare

X = torch.zeros(3, 4)
ROWS = (({0: AUTO},),)

pytestmark = pytest.mark.filterwarnings(
    "error:.*(not compared|will refuse|is fixed at|assigned during)"
)


def statements(code, **members):
    """A submodule whose forward runs `code` on `self` and `x`, and returns `y`."""

    def forward(self, x):
        scope = {"self": self, "x": x, "torch": torch, "F": F}
        exec(code, scope)
        return scope["y"]

    members = {"a": torch.arange(4.0), "b": torch.ones(4), "n": 0, "cache": None} | members
    return Holder(lambda self, x: self.inner(x), inner=Holder(forward, **members))


@pytest.mark.parametrize("seed", range(8))
def test_random_module(seed):
    check_module(seed)


def test_a_squeeze_of_which_only_the_rank_is_read():
    model = module_of(lambda x: x + x[2:].squeeze().dim())
    with pytest.warns(match="will refuse calls"):
        program = export(model, (torch.zeros(5, 4),), dynamic_shapes=(({0: AUTO},),))
    with program, pytest.raises(delegate.InputError):
        program(torch.zeros(3, 4).numpy())


SHARED = torch.ones(4)
RIGHT = {
    "assigned": statements("self.a = self.a + x[0]; y = self.a"),
    "old value": statements("y = self.a[1:]; self.a = x[0] * 2"),
    "swapped": statements("self.a, self.b = self.b + x[0], self.a; y = self.b * 1"),
    "tied": statements("self.a = self.a + x[0]; y = self.a * self.b", a=SHARED, b=SHARED),
    "expanded": statements("y = self.a = self.a + x[0]", a=torch.ones(1).expand(4)),
    "data": statements("self.w.data = self.w + x[0]; y = self.w * 1", w=nn.Parameter(SHARED + 1)),
    "later data": statements("self.a = self.a * 2; self.a.data = self.a + x[0]; y = self.a"),
    "once": statements("if not self.n: self.n = 1; self.a = self.a * 2\ny = x + self.a"),
    "only written": statements("self.a = x; self.n += 1; self.log.append(x); y = x + 1", log=[]),
    "new buffer": statements("self.register_buffer('c', x * 2); y = self.c + 1"),
    "anchors": statements(
        "if self.cache is None or self.cache.shape[0] != x.shape[0]:"
        " self.cache = torch.arange(x.shape[0])[:, None]\n"
        "y = x + self.cache"
    ),
    "literal": statements("y = x + self.a; self.a = torch.tensor([1.0, 2, 3, 4])"),
    "unsafe split": statements("y = x * 2; y.unsafe_split(3, 1)[1].add_(1)"),
    "idle dropout": statements("y = x * 2; F.alpha_dropout(y).add_(1); y.type_as(x).mul_(3)"),
}


@pytest.mark.parametrize("name", RIGHT)
def test_consecutive_calls_match(name):
    model, untouched = copy.deepcopy(RIGHT[name]), copy.deepcopy(RIGHT[name])
    with torch.no_grad():
        program = export(model, (X,), dynamic_shapes=ROWS, fallback=False)
    torch.testing.assert_close(model.state_dict(), untouched.state_dict(), atol=0, rtol=0)
    assert (model.inner.n, model.inner.cache) == (0, None)
    for rows in (3, 1, 5):
        assert_matches(program, model, torch.randn(rows, 4))


def test_a_stateful_module_that_is_registered_twice():
    model = nn.Sequential(*[statements("y = self.a = self.a * 0.5 + x")] * 2).eval()
    program = export(model, (X[0],))
    for _ in range(2):
        assert_matches(program, model, torch.randn(4))


def test_a_buffer_that_was_assigned_in_inference_mode():
    model = copy.deepcopy(RIGHT["assigned"])
    with torch.inference_mode():
        model(X + 1)
    assert_matches(export(model, (X,)), model, X + 2)


@dataclasses.dataclass(slots=True)
class Slotted:
    total: float = 0.0


LOST = {
    "counter": ("self.n += 1; self.calls += 1; y = x * self.n", r"self\.inner\.n in"),
    "late counter": ("self.n += 1; y = x + (self.n > 5000)", r"self\.inner\.n in"),
    "period": ("self.n += 1; y = x + (self.n % 59 == 0)", r"self\.inner\.n in"),
    "one call": ("self.n += 1; y = x + (self.n == self.warm_up)", r"self\.inner\.n in"),
    "numpy counter": ("self.step += 1; y = x + int(self.step > 99)", r"\.step in"),
    "slots": ("y = self.slotted.total = self.slotted.total + x", r"\.slotted\.total in"),
    "dtype": ("y = self.i = self.i + x[0]", r"self\.inner\.i in"),
    "shape": ("self.a = torch.cat([self.a, x[0]]); y = self.a.sum()", r"self\.inner\.a in"),
    "breaks later": ("y = x + self.a; self.a = self.a.repeat(2)", r"self\.inner\.a in"),
    "first input": ("self.cache = self.cache or [x]; y = x + self.cache[0]", r"\.cache in"),
    "slow average": ("self.s.t = self.s.t * 0.9999 + x * 1e-4; y = self.s.t + 1", r"\.s\.t in"),
    "array": ("self.array += 1; y = x + self.array.item()", r"\.array in"),
    "last size": ("y = x + (self.n or x.shape[0]); self.n = x.shape[0]", r"when dim 0 .*\.n,"),
    "outside": ("y = x + next(self.count)", "freezes globals"),
    "python random": ("y = x + self.random.random()", "random numbers"),
}


@pytest.mark.parametrize("name", LOST)
def test_lost_state_is_refused_by_name(name):
    code, message = LOST[name]
    others = {"count": itertools.count(), "random": random.Random(0), "lock": threading.Lock()}
    state = {"array": np.zeros(1), "s": types.SimpleNamespace(t=0.0), "calls": 0}
    state |= {"warm_up": 500, "step": np.int64(0), "slotted": Slotted()}
    model = statements(code, i=torch.arange(4), **others, **state)
    with pytest.raises(delegate.UnsupportedError, match=message):
        export(model, (X,), dynamic_shapes=ROWS)
    assert (model.inner.n, model.inner.s.t, model.inner.array.item()) == (0, 0, 0)


def test_a_write_that_torch_refuses_is_named():
    model = Holder(lambda self, x: self.tables[0].add_(x[0]) * 1, tables=[torch.zeros(4)])
    with pytest.raises(delegate.UnsupportedError, match=r"modules.py:\d+: return"):
        export(model, (X,))
    whole = torch.zeros(4)
    model = Holder(lambda self, x: self.a.add_(x[0])[:2] + self.b, a=whole, b=whole[:2])
    with pytest.raises(delegate.UnsupportedError, match="a and b"):
        export(model, (X,))


TABLES = {}


@functools.lru_cache(8)
def cached_table(size):
    return torch.arange(size)


class Outside(nn.Module):
    shared = None

    def forward(self, x):
        if Outside.shared is None:
            Outside.shared = torch.ones(4)
        y = x + cached_table(4) + TABLES.setdefault(4, torch.ones(4)) + self.shared
        return y if x.shape[0] > 1 else -y


def test_caches_outside_the_module_keep_no_fake_tensors():
    model = Outside().eval()
    with pytest.warns(UserWarning, match="will refuse"):
        program = export(model, (X,), dynamic_shapes=({0: AUTO},))
    assert type(model(X)) is torch.Tensor
    assert_matches(program, model, X)


def test_without_the_check_the_graph_is_exported_as_traced():
    program = export(statements("self.n += 1; y = x + self.n"), (X,), check=False)
    assert [program(X.numpy()).max() for _ in range(2)] == [1, 1]


def test_methods_cannot_share_a_view_of_state():
    whole = torch.zeros(4)
    write = Holder(lambda self, x: self.total.add_(x[0]) * 1, total=whole)
    read = Holder(lambda self, x: self.part * 1, part=whole[:2])
    with pytest.raises(delegate.UnsupportedError, match="total is written, and part is another"):
        export({"w": torch.export.export(write, (X,)), "r": torch.export.export(read, (X,))})


def at_zero(x):
    return x.mean(0) if x.numel() else x.new_zeros(x.shape[1])


def at_one_but_not_zero(x):
    return x + 1 if x.shape[0] - 1 else x * 5


def at_two_ones(x):
    return x + 1 if x.numel() != 1 else x.abs() + 1


def unless_both(x):
    return x * 5 if x.shape[0] == 1 and x.shape[1] != 1 else x + 1


def one_row_of_many(x):
    return x * 5 if x.shape[0] == 1 and x.shape[1] > 100 else x + 1


def squeezed_quotient(x):
    return x[:, : x.shape[1] // 2].squeeze(1).softmax(-1)


@pytest.mark.parametrize(
    ("function", "message", "refused", "accepted"),
    [
        (
            at_zero,
            r"dim 0 of inputs_0 is 0: .*test_check.py:\d+: return x.mean",
            [(0, 4)],
            [(1, 1)],
        ),
        (at_one_but_not_zero, "dim 0 of inputs_0 is 1:", [(1, 4), (1, 1)], [(0, 4), (2, 1)]),
        (at_two_ones, "is 1 and dim 1 of inputs_0 is 1:", [(1, 1)], [(1, 2), (2, 1), (0, 1)]),
        (unless_both, "some calls in which dim 0", [(1, 2), (1, 6)], [(1, 1), (2, 1)]),
        (one_row_of_many, "dim 0 of inputs_0 is 1:", [(1, 101)], [(2, 101)]),
        (squeezed_quotient, r"//2\)* is 1:", [(3, 2), (3, 3)], [(3, 4), (1, 9)]),
    ],
)
def test_only_the_sizes_that_differ_are_refused(function, message, refused, accepted):
    model, dims = module_of(function), {0: Dim("n", max=8), 1: AUTO}
    with pytest.warns(UserWarning) as caught:
        program = export(model, (torch.zeros(3, 6),), dynamic_shapes=((dims,),))
    assert caught[0].filename == __file__
    assert re.search(message, "".join(str(warning.message) for warning in caught))
    for shape in refused:
        with pytest.raises(delegate.InputError):
            program(np.ones(shape, np.float32))
    for shape in accepted:
        assert_matches(program, model, torch.randn(shape))


def test_a_branch_in_code_with_no_source_file_is_guarded():
    scope = {}
    exec("def forward(self, x): y = x[::4]; return y + (2 if y.shape[0] == 1 else 1)", scope)
    model = type("Typed", (nn.Module,), {"forward": scope["forward"]})().eval()
    program = export(model, torch.ones(12, 4), dynamic_shapes=({0: AUTO},), check=False)
    with pytest.raises(delegate.InputError):
        program(X.numpy())


def test_a_copy_that_a_computed_size_of_one_turns_into_an_alias():
    def forward(x):
        y = x[::4] * 2
        y.t().contiguous().add_(1)
        return y

    model = module_of(forward)
    with pytest.warns(UserWarning, match=r"will refuse.*//4\) is 1:"):
        program = export(model, torch.ones(12, 4), dynamic_shapes=ROWS)
    with pytest.raises(delegate.InputError):
        program(X.numpy())
    assert_matches(program, model, torch.randn(5, 4))


def test_a_size_that_the_model_rejects_does_not_refuse_its_neighbours():
    model = nn.Sequential(nn.Conv2d(1, 2, 3, 2, 1), nn.GroupNorm(2, 2)).eval()
    program = export(model, torch.randn(2, 1, 8, 8), dynamic_shapes=({0: AUTO, 2: AUTO, 3: AUTO},))
    assert_matches(program, model, torch.randn(1, 1, 9, 7))  # at 1 x 1 x 2 x 2, the norm raises


def test_torch_prints_nothing_about_the_sizes_that_are_tried(capfd):
    export(module_of(lambda x: x.var(0)), (X,), dynamic_shapes=ROWS)
    assert capfd.readouterr().err == ""


def test_a_branch_shows_through_dropout_and_the_generator_is_left_alone():
    model = module_of(lambda x: F.dropout(x) * (2 if x.shape[0] > 1 else 3))
    before = torch.get_rng_state()
    with pytest.warns(UserWarning, match="will refuse"):
        program = export(model, (X,), dynamic_shapes=ROWS)
    assert torch.equal(torch.get_rng_state(), before)
    assert set(program(np.ones((9, 4), np.float32)).ravel()) == {0, 4}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, index: (x[index], x.log(), x / 0),
        lambda x, index: (x.new_empty(99), x + 1),
        lambda x, index: torch.while_loop(lambda y: y.sum() < 99, lambda y: (y * 2,), (x + 1,)),
        lambda x, index: torch.distributions.Normal(x, x + 1).log_prob(x),
        lambda x, index: (x.clone().t()[1:].add_(1), (x - x.mean()).mean(), x.std().argmax()),
    ],
    ids=["index and NaN", "uninitialized", "endless loop", "domain", "cancellation"],
)
def test_what_is_undefined_at_other_values_refuses_nothing(function):
    model, shapes = module_of(function), (({0: Dim("n", max=2**40)}, None),)
    program = export(model, (X, torch.tensor([2, 0])), dynamic_shapes=shapes)
    x, index = torch.rand(1, 4), torch.tensor([0, 0])
    found = delegate.run(program, [x.numpy(), index.numpy()])[-1]
    np.testing.assert_allclose(found, torch.utils._pytree.tree_leaves(model(x, index))[-1], 1e-4)


def test_a_model_that_sets_the_seed_is_exported_with_a_warning():
    def forward(x):
        with torch.random.fork_rng([]):
            torch.manual_seed(1234)
            return F.dropout(x + 1)

    with pytest.warns(UserWarning, match="not compared.*sets torch's seed"):
        program = export(module_of(forward), (torch.zeros(99),))
    assert set(program(np.zeros(99, np.float32))) == {0, 2}


def test_a_model_that_cannot_run_here_is_exported_with_a_warning():
    def forward(x):
        if not torch.compiler.is_exporting():
            raise NotImplementedError("no kernel for this device")
        return x + 1

    with pytest.warns(UserWarning, match="not compared.*no kernel for this device"):
        program = export(module_of(forward), (X,))
    assert (program(X.numpy()) == 1).all()


def test_large_weights_are_not_copied():
    model = nn.Embedding(2**18, 64).eval()
    with torch.profiler.profile(profile_memory=True) as profile:
        prepare(model, (torch.tensor([1, 2]),), None, ({0: AUTO},), check=True)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < model.weight.nbytes / 8


class Keywords(nn.Module):
    def forward(self, pair, *, scale):
        return pair[0] + pair[1]["y"].sum() * scale[: int(scale.shape[0])].sum()


def test_a_dim_that_torch_fixes_draws_a_warning():
    shapes = {"scale": [AUTO], "pair": ({0: AUTO, 1: Dim.STATIC}, {"y": {1: AUTO}})}
    with pytest.warns(UserWarning) as caught:
        export(Keywords().eval(), ((X, {"y": X[:, :1]}),), {"scale": X[0]}, shapes)
    assert [str(warning.message)[:50] for warning in caught] == [
        "dim 0 of scale is fixed at 4: the model, or one of",
        "dim 1 of pair_1_y is fixed at 1: torch does that t",
    ]


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_code_copies_a_strided_input_where_eager_does(dynamic):
    def function(x):
        x.contiguous().add_(1)
        return x * 2

    torch._dynamo.reset()
    fast = torch.compile(function, backend=backend, dynamic=dynamic)
    for view in (lambda x: x[:, ::2], lambda x: x[:1].expand(3, -1), lambda x: x[1:]):
        ours, theirs = torch.ones(4, 6), torch.ones(4, 6)
        torch.testing.assert_close((fast(view(ours)), ours), (function(view(theirs)), theirs))
