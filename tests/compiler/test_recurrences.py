"""Values that feed back: a module's buffers between calls, and what loops and branches carry."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
from formats.sample_methods import F32, to_bytes
from harness import Dyn, assert_matches, check, dispatches, draw, exported, load, poison, rand
from torch import nn
from torch.nn import functional as F

import delegate
from delegate.compiler.ir import host
from delegate.schema.graph import Block, Input, Method, Node, NumberInfo, Ref, Symbol, TensorInfo

# torch.cond and torch.while_loop take seconds to trace.
cond, while_loop = torch.ops.higher_order.cond, torch.ops.higher_order.while_loop
WEIGHT = torch.arange(16.0).sin().view(4, 4) / 2
STEPS = [
    lambda a, b, w: F.linear(a, w),
    lambda a, b, w: F.linear(a, w) + b,
    lambda a, b, w: a @ b.T / 4,
    lambda a, b, w: a.softmax(-1),
    lambda a, b, w: a.cumsum(0) / 4,
    lambda a, b, w: a.T.clone(memory_format=torch.contiguous_format),
    lambda a, b, w: a.clone(),
    lambda a, b, w: (a - b).tanh(),
    lambda a, b, w: a.select_scatter(b[1], 0, 2),
    lambda a, b, w: a.index_put([torch.arange(1) + 3], b[:1]),
]


def recurrence(seed):
    """A function from three values, an input and a weight to the next three and a result."""
    rng = random.Random(seed)
    plan = [(rng.choice(STEPS), rng.randrange(4 + i), rng.randrange(4 + i)) for i in range(6)]
    picked = rng.sample(range(4, 10), 4)

    def advance(values, x, weight):
        values = [*values, x]
        for step, a, b in plan:
            values.append(step(values[a], values[b], weight))
        return [values[i] for i in picked]

    return advance


class Stateful(nn.Module):
    def __init__(self, advance):
        super().__init__()
        self.advance, self.weight = advance, nn.Parameter(WEIGHT)
        for name in "abc":
            self.register_buffer(name, torch.randn(4, 4))

    def forward(self, x):
        *updated, result = self.advance([self.a, self.b, self.c], x, self.weight)
        for old, new in zip([self.a, self.b, self.c], updated):
            old.copy_(new)
        return (result,)


@torch.no_grad()
def check_calls(model):
    content = exported(copy.deepcopy(model), rand(4, 4))
    for options in ({}, {"fuse": False}):
        twin = copy.deepcopy(model)
        with load(content, **options) as program:
            for step in range(4):
                (x,) = draw([rand(4, 4)], step)
                poison(program)
                assert_matches(delegate.run(program, [x]), twin(x), context=f"{options} {step}")


@pytest.mark.parametrize(
    "advance",
    [
        lambda s, x, w: (F.linear(s[0], w), s[1] + x, s[2] + x, s[0] + 1),
        lambda s, x, w: (x.clone(), F.linear(s[0], w), s[1].softmax(0), s[2] + 1),
    ],
    ids=["from itself", "from the one before"],
)
def test_a_buffer_that_a_kernel_updates(advance):
    check_calls(Stateful(advance))


@pytest.mark.parametrize("seed", range(8))
def test_random_buffers(seed):
    check_calls(Stateful(recurrence(seed)))


@pytest.mark.parametrize("seed", range(3))
def test_random_loops_and_branches(seed):
    before, advance, after = (recurrence(seed + offset) for offset in (1000, 0, 2000))

    def side(step):
        return lambda a, b, c, other, weight: tuple(step([a, b, c], other, weight)[:3])

    def function(x, steps):
        *first, other = before([x, x.sin(), x.cos()], x, WEIGHT)
        _, *last = while_loop(
            lambda i, *rest: i < rest[-1].shape[0] - 1,
            lambda i, *rest: (i + 1, *side(advance)(*rest[:-1])),
            (torch.tensor(0), *first),
            (other, WEIGHT * 1, steps),
        )
        chosen = cond(steps.sum() > 0, side(before), side(after), (*last, x, WEIGHT * 1))
        return after(chosen, last[0], WEIGHT)

    check(function, rand(4, 4), rand(Dyn(1, 5)), wide=False)


def counting(start, test, step, dtype=torch.int64):
    def function(x):
        first = torch.tensor(start, dtype=dtype), x.clone()
        return while_loop(test, lambda i, y: (step(i), y + i), first, ())

    return function


@pytest.mark.parametrize(
    "function, segments",
    [
        (counting(2, lambda i, y: i <= 8, lambda i: i + 3), 1),
        (counting(2, lambda i, y: i < 8, lambda i: i + 3, torch.int32), 1),
        (counting(9, lambda i, y: i > y.shape[0], lambda i: i - 2), 1),
        (counting(9, lambda i, y: torch.full((), -1) <= i, lambda i: i + -5), 1),
        (counting(9, lambda i, y: i < 3, lambda i: i + 1), 1),
        (counting(1, lambda i, y: i < 9, lambda i: i * 2), 2),
        (counting(0, lambda i, y: i < 2.5, lambda i: i + 1), 2),
        (counting(2**31 - 2, lambda i, y: i > 0, lambda i: i + 1, torch.int32), 2),
    ],
    ids=[
        "at most",
        "below",
        "down to a size",
        "bound first",
        "never",
        "doubling",
        "float",
        "wraps",
    ],
)
def test_a_loop_is_host_driven_only_if_sizes_do_not_give_its_count(function, segments):
    with load(exported(function, rand(Dyn(1, 12)))) as program:
        for length in (12, 1, 6):
            x = torch.randn(length)
            assert_matches(delegate.run(program, [x]), function(x))
        assert len(program._executor("forward").plan.segments) == segments


@pytest.mark.parametrize("precision, tolerance", [("fp32", 1e-4), ("fp16", 1e-2)])
@torch.no_grad()
def test_a_long_lstm_runs_without_the_host(precision, tolerance):
    model = nn.LSTM(6, 8, bidirectional=True).eval()
    with load(exported(model, rand(Dyn(1, 200), 3, 6), precision=precision)) as program:
        assert len(program._executor("forward").plan.segments) == 1
        for length, on_gpu in [(150, False), (1, False), (70, True)]:
            x = torch.randn(length, 3, 6)
            poison(program)
            y, state = model(x)
            found = delegate.run(program, [x], on_gpu=on_gpu)
            assert_matches([np.asarray(part) for part in found], [y, *state], tolerance)
        in_loops = [d for d in dispatches(program, [x]) if d.loop]
        assert len(in_loops) <= 2 * 6
        assert len(program.profile([x]).dispatches) > 70 * len(in_loops)


def test_counted_iterations_have_the_limit_too(monkeypatch):
    function = counting(0, lambda i, y: i < y.shape[0], lambda i: i + 1)
    with load(exported(function, rand(Dyn(1, 12)))) as program:
        monkeypatch.setattr(host, "MOST_LOOP_ITERATIONS", 9)
        with pytest.raises(delegate.InputError, match="within 9 iterations"):
            program(np.ones(10))
        assert program(np.ones(9))[0] == 9


def add_one(i, y):
    return i + 1, y + 1


def with_nonzero(i, y):
    """A size that depends on values keeps the loop on the host."""
    return i + 1, y + y.nonzero().sum()


def nested(i, y):
    return i + 1, while_loop(lambda j, z: j < 999, add_one, (i.new_zeros(()), y.clone()), ())[1]


def looping(start, test, body):
    def function(x, n):
        first = start(), x.clone()
        return while_loop(lambda i, _, n: test(i, n), lambda i, y, _: body(i, y), first, (n,))[1]

    return function


ZERO = partial(torch.tensor, 0)


@pytest.mark.parametrize(
    "function",
    [
        looping(ZERO, lambda i, n: i < 10**9, add_one),
        looping(ZERO, lambda i, n: i >= -(10**12), lambda i, y: (i - 7, y + 1)),
        looping(ZERO, lambda i, n: i < 10**9, with_nonzero),
        looping(ZERO, lambda i, n: i < 1001, nested),
        looping(partial(torch.tensor, 0.0), lambda i, n: i < 1e7, add_one),
        looping(int, lambda i, n: i < 10**9, add_one),
    ],
    ids=["constant", "downwards", "host call", "nested", "float", "python integer"],
)
def test_a_loop_that_must_pass_the_limit_is_refused_before_it_starts(function):
    program = load(exported(function, rand(4), torch.tensor(3)))
    with program, pytest.raises(delegate.InputError, match="would not end within 1,000,000"):
        program(np.ones(4), 3)


def test_a_bound_from_an_input_is_checked_on_each_call():
    function = looping(ZERO, lambda i, n: n > i, add_one)
    with load(exported(function, rand(4), torch.tensor(3))) as program:
        with pytest.raises(delegate.InputError, match="would not end"):
            program(np.ones(4), 10**9)
        assert [program(np.ones(4), n)[0] for n in (5, -(10**9))] == [6, 1]


def on_flag(x, flag):
    def layer(x, weight):
        return F.linear(x, weight).softmax(-1), x.clone()

    return cond(flag[0], layer, lambda x, w: (x.cos(), x.cumsum(0)), (x + 1, WEIGHT * 1))


def test_only_a_branch_s_predicate_reaches_the_host():
    with load(exported(on_flag, rand(Dyn(1, 9), 4), torch.tensor([True]))) as program:
        for rows, flag in [(9, True), (9, False), (1, False), (3, True)]:
            inputs = torch.randn(rows, 4), torch.tensor([flag])
            poison(program)
            assert_matches(delegate.run(program, inputs), on_flag(*inputs))
        first, _ = program._executor("forward").plan.segments
        assert [value.dtype.numpy for value, _ in first.results] == [bool]


def test_a_side_that_is_not_taken_demands_nothing():
    """The method is built by hand, since torch would require six rows of every call."""

    def side(first, row):
        picking = Node("aten.select_copy.int", (Ref(first), 0, row), (Ref(first + 1),))
        return Block((Ref(first),), (picking,), (Ref(first + 1),))

    rows, one = TensorInfo(F32, (9,), sizes=("rows",)), TensorInfo(F32, ())
    values = [rows, NumberInfo("bool"), one, rows, one, rows, one]
    node = Node("cond", (Ref(1), side(3, 5), side(5, 0), (Ref(0),)), (Ref(2),))
    method = Method("forward", values, [node], [Input("x", Ref(0)), Input("far", Ref(1))], [Ref(2)])
    method.symbols["rows"] = Symbol(1, 9, 9)
    with delegate.load(to_bytes(method)) as program:
        assert len(program._executor("forward").plan.segments) == 1
        assert program(np.arange(9) + 1, True) == 6 and program([7, 8], False) == 7
        with pytest.raises(delegate.InputError, match="select_copy"):
            program([7, 8], True)


def test_an_operand_that_was_updated_in_place_outlasts_the_loop():
    def body(i, y, table):
        return i + 1, (y @ table.T).cumsum(0).softmax(1).cumsum(1).softmax(0)

    def function(x):
        table = x.softmax(0).index_put([torch.arange(1)], x[1:2])
        return while_loop(lambda i, *_: i < 3, body, (torch.tensor(0), x.cos()), (table,))

    check(function, rand(4, 4), wide=False)
