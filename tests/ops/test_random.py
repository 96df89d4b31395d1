import math

import numpy as np
import pytest
import torch
from edges import exported
from harness import to_numpy

import delegate

COUNT = 40_000
# Kolmogorov and Smirnov's bound for two samples; chance exceeds it once in a million times.
BOUND = math.sqrt(-math.log(1e-6 / 2) / COUNT)
SAMPLERS = {
    "rand": torch.rand_like,
    "rand again": lambda p: torch.rand(p.shape),
    "rand float16": lambda p: torch.rand_like(p, dtype=torch.float16),
    "rand bfloat16": lambda p: torch.rand_like(p, dtype=torch.bfloat16),
    "randn": torch.randn_like,
    "uniform": lambda p: torch.empty_like(p).uniform_(-3, 5),
    "normal": lambda p: torch.normal(p, p + 1),
    "normal in place": lambda p: torch.empty_like(p).normal_(2, 3),
    "exponential": lambda p: torch.empty_like(p).exponential_(2),
    "randint": lambda p: torch.randint(-3, 4, p.shape),
    "long randint": lambda p: torch.randint_like(p, 3**35, dtype=torch.int64),
    "bernoulli": torch.bernoulli,
    "fixed bernoulli": lambda p: torch.empty_like(p).bernoulli_(0.2),
    "multinomial": lambda p: p.multinomial(COUNT, replacement=True),
    "second of two": lambda p: (p[:5] * COUNT).expand(COUNT, 5).multinomial(2)[:, 1],
    "rrelu": lambda p: torch.rrelu(p - 0.8, training=True),
    "idle rrelu": lambda p: torch.rrelu(p - 0.8),
    "dropout": lambda p: torch.nn.functional.dropout(p, 0.3, training=True),
}
CHANCES = torch.linspace(0, 1, COUNT)


@pytest.fixture(scope="module")
def program():
    with exported(SAMPLERS, CHANCES) as program:
        yield program


def draw(program, seed=None):
    if seed is not None:
        program.seed(seed)
    return {name: x.astype(np.float64) for name, x in program(to_numpy(CHANCES)).items()}


@pytest.mark.parametrize("name", SAMPLERS)
def test_the_distribution_is_pytorchs(program, name):
    torch.manual_seed(0)
    samples = np.sort(draw(program, 1)[name]), np.sort(SAMPLERS[name](CHANCES).double().numpy())
    ours, theirs = (np.searchsorted(x, np.concatenate(samples), side="right") for x in samples)
    assert np.abs(ours - theirs).max() / COUNT < BOUND


def test_ranges_exclude_their_upper_end(program):
    drawn = draw(program, 2)
    assert all(
        0 <= x.min() <= x.max() < 1 for name, x in drawn.items() if name.split()[0] == "rand"
    )
    assert set(drawn["randint"]) == set(range(-3, 4))
    assert (drawn["bernoulli"][0], drawn["bernoulli"][-1]) == (0, 1)
    assert set(drawn["second of two"]) == {1, 2, 3, 4}


def test_elements_ops_and_calls_are_independent(program):
    first, second = draw(program, 3), draw(program)
    series = [first["rand"], np.roll(first["rand"], 1), first["rand again"], second["rand"]]
    assert np.abs(np.corrcoef(series) - np.eye(4)).max() < 5 / math.sqrt(COUNT)


def test_a_seed_repeats_the_calls(program):
    runs = [[draw(program, seed)["randn"], draw(program)["randn"]] for seed in (4, 4, 5)]
    assert np.array_equal(runs[0], runs[1])
    assert not np.array_equal(runs[0], runs[2])


def test_a_probability_out_of_range_is_an_input_error(program):
    with pytest.raises(delegate.InputError, match="probability"):
        program(to_numpy(CHANCES + 0.5))


def test_single_draws_may_feed_branches():
    singles = {"die": lambda p: torch.randint(6, ()), "sine": lambda p: torch.randn(5)[2].sin()}
    with exported(singles, CHANCES) as program:
        program.seed(0)
        draws = [program(to_numpy(CHANCES)) for _ in range(100)]
    assert {int(draw["die"]) for draw in draws} == set(range(6))
    assert len({float(draw["sine"]) for draw in draws}) > 90
