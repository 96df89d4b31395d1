"""Models near the file format's limits export, or are refused as unsupported."""

import functools

import pytest
import torch
from modules import AUTO, assert_matches, module_of

import delegate
from delegate.export import export


def test_a_size_may_be_the_sum_of_many():
    model, count = module_of(lambda *parts: torch.cat(parts) * 2), 40
    example = tuple(torch.ones(4) for _ in range(count))
    program = export(model, example, dynamic_shapes=(({0: AUTO},) * count,), fallback=False)
    assert_matches(program, model, *(torch.randn(1 + index % 5) for index in range(count)))


@pytest.mark.filterwarnings("ignore:these ops will run in torch")
def test_a_size_may_have_a_deeply_nested_formula():
    def resampled(x):
        for _ in range(6):
            x = x.repeat(3)[::2].repeat(2)[::3]
        return x * 2, x.double().sin()

    model = module_of(resampled)
    program = export(model, (torch.ones(40),), dynamic_shapes=(({0: AUTO},),))
    assert_matches(program, model, torch.randn(51))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.view(*[1] * 16, 3) * 2, "rank is 17"),
        (lambda x: x.expand(2**20, 2**20, 3)[:2, :2] * 2, "elements"),
        (lambda x: functools.reduce(lambda inner, _: [inner], range(40), x * 2), "nested"),
    ],
    ids=["rank", "elements", "nesting"],
)
def test_a_model_past_a_limit_is_unsupported(function, reason):
    with pytest.raises(delegate.UnsupportedError, match=reason):
        export(module_of(function), (torch.ones(3),))
