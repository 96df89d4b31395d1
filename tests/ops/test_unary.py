import math

import pytest
import torch
from edges import (
    FLUSHED,
    INTEGERS,
    any_floats,
    by_name,
    check_edges,
    edge_values,
    name_of,
)

EXACT = by_name(
    "neg", "abs", "sign", "floor", "ceil", "trunc", "round", "isnan", "isinf", "signbit"
)
ACCURATE = by_name(
    *("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal", "erf", "erfinv"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "tanh", "asinh", "acosh", "atanh"),
)
# The rounding of the exponent grows with the argument.
EXPONENTIAL = by_name("exp", "exp2", "expm1", "sinh", "cosh", "erfc", "sigmoid")


def every_kind_of_float():
    near_one = 1 + torch.logspace(-7, -1, 100) * torch.tensor([[1], [-1]])
    ordinary = [torch.linspace(-scale, scale, 2001) for scale in (1.1, 12, 90)]
    return torch.cat([edge_values(torch.float32), any_floats(8000), near_one.flatten(), *ordinary])


def test_functions_keep_their_relative_accuracy_for_every_float():
    check_edges(ACCURATE, every_kind_of_float(), rtol=2e-6, atol=FLUSHED, precise=True)


def test_exponentials_keep_their_relative_accuracy_and_overflow_with_pytorch():
    check_edges(EXPONENTIAL, every_kind_of_float(), rtol=2e-5, atol=FLUSHED, precise=True)


def test_gamma_functions():
    x = torch.cat([edge_values(torch.float32), torch.linspace(-9, 30, 2497)])
    check_edges(by_name("lgamma", "digamma"), x, rtol=1e-5, atol=1e-5, precise=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, *INTEGERS], ids=name_of)
def test_exact_functions(dtype):
    check_edges(EXACT, edge_values(dtype))


def test_parts_of_floats():
    functions = {
        "mantissa": lambda x: torch.frexp(x)[0],
        "exponent": lambda x: torch.frexp(x)[1],
        "angle": torch.angle,
        "tenths": lambda x: torch.round(x.clamp(-1e6, 1e6), decimals=1),
        "tens": lambda x: torch.round(x.clamp(-1e6, 1e6), decimals=-1),
    }
    check_edges(functions, edge_values(torch.float32), rtol=1e-7)


def test_whole_results_are_whole():
    n = torch.arange(1.0, 4097.0)
    check_edges({"root": torch.sqrt}, n * n)
    check_edges(
        {"log2": torch.log2}, 2.0 ** torch.arange(-149.0, 128.0, dtype=torch.float64).float()
    )
    check_edges({"log10": torch.log10}, torch.tensor([float(f"1e{n}") for n in range(-10, 11)]))


def test_logarithms_of_powers_of_two_are_correctly_rounded():
    check_edges(
        {"log": torch.log}, (2.0 ** torch.arange(-149.0, 128.0).double()).float(), precise=True
    )


def test_truncated_logarithms_fall_in_pytorch_s_buckets():
    def buckets(exact, farthest):  # as for relative positions in T5, MPNet and WavLM
        return lambda n: (torch.log(n / exact) / math.log(farthest / exact) * exact).long()

    sizes = [(8, 128), (16, 128), (80, 800), (16, 100), (32, 200), (64, 144), (1, 2)]
    check_edges({str(pair): buckets(*pair) for pair in sizes}, torch.arange(1.0, 8193.0))


def test_angles_next_to_multiples_of_a_quarter_turn():
    x = (torch.arange(1, 20000, 7, dtype=torch.float64) * math.pi / 2).float()
    check_edges(by_name("sin", "cos", "tan"), x, rtol=2e-6, precise=True)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64], ids=name_of)
def test_integers_give_floats(dtype):
    check_edges(
        by_name("sqrt", "log", "sigmoid", "reciprocal"), edge_values(dtype), rtol=1e-5, atol=FLUSHED
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=name_of)
def test_narrow_floats_are_rounded_once(dtype):
    functions = by_name("exp", "log", "tanh", "rsqrt")
    check_edges(functions, edge_values(dtype), rtol=torch.finfo(dtype).eps, atol=FLUSHED)


def test_complex():
    functions = by_name("abs", "angle", "neg", "exp", "reciprocal", "square")
    torch.manual_seed(0)
    check_edges(functions, torch.randn(99, dtype=torch.complex64) * 3, rtol=1e-5, atol=1e-5)
