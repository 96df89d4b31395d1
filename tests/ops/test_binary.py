import pytest
import torch
from edges import (
    FLOATS,
    FLUSHED,
    INTEGERS,
    all_pairs,
    any_bits,
    any_floats,
    by_name,
    check_edges,
    edge_values,
    exported,
    name_of,
)
from harness import Dyn, check, rand, to_numpy

import delegate

COMPARISONS = by_name("eq", "ne", "lt", "le", "gt", "ge")
EXTREMA = by_name("maximum", "minimum", "fmax", "fmin")
DIVISIONS = by_name("remainder", "fmod", "floor_divide") | {
    "trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc")
}


@pytest.mark.parametrize("dtype", INTEGERS, ids=name_of)
def test_integer_arithmetic_is_exact_and_wraps(dtype):
    functions = by_name("add", "sub", "mul", "pow", "bitwise_left_shift", "bitwise_right_shift")
    functions |= by_name("bitwise_and", "bitwise_or", "bitwise_xor") | EXTREMA | COMPARISONS
    functions["alpha"] = lambda a, b: torch.sub(a, b, alpha=3)
    functions["wraps between ops"] = lambda a, b: (a * b + 100 > 50) ^ (~a < -b)
    check_edges(functions, *all_pairs(edge_values(dtype)))


@pytest.mark.parametrize("dtype", INTEGERS, ids=name_of)
def test_integer_division_is_exact(dtype):
    shifts = torch.arange(4000) % (8 * dtype.itemsize - 1)
    a, b = all_pairs(edge_values(dtype))
    a = torch.cat([a, any_bits(dtype, 4000)])
    b = torch.cat([b, any_bits(dtype, 4000, seed=1) >> shifts.to(dtype)])
    valid = (b != 0) & ((a != torch.iinfo(dtype).min) | (b != -1))  # that one traps on the CPU
    check_edges(DIVISIONS, a[valid], b[valid])


def test_common_divisors():
    check_edges(by_name("gcd", "lcm"), *all_pairs(torch.tensor([0, 1, -6, 35, 3**19, -(2**30)])))


@pytest.mark.parametrize("name", DIVISIONS)
def test_integer_division_by_zero_is_an_input_error(name):
    a, b = torch.tensor([7, -7]), torch.tensor([2, 2])
    with exported({name: DIVISIONS[name]}, a, b) as program:
        with pytest.raises(delegate.InputError, match="division by zero"):
            program(to_numpy(a), to_numpy(torch.tensor([2, 0])))
        assert program(to_numpy(a), to_numpy(b))[name].tolist() == DIVISIONS[name](a, b).tolist()


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_float_arithmetic_with_nan_and_infinity(dtype):
    functions = by_name("add", "sub", "mul", "div", "copysign") | EXTREMA | COMPARISONS
    check_edges(functions, *all_pairs(edge_values(dtype)), atol=FLUSHED)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float64], ids=name_of)
def test_comparisons(dtype):
    check_edges(COMPARISONS, *all_pairs(edge_values(dtype)))


def test_boolean_arithmetic():
    functions = by_name("add", "mul", "div", "maximum", "minimum")
    check_edges(functions, *all_pairs(edge_values(torch.bool)))


def test_whole_quotients_are_whole():
    n = torch.arange(1.0, 65537.0)
    functions = {"div": torch.div, "to integer": lambda a, b: (a / b).long()} | DIVISIONS
    check_edges(functions | {"by a number": lambda a, b: b * 7 / 7.0}, 3 * n, n)


def float_pairs():
    a, b = all_pairs(edge_values(torch.float32))
    return torch.cat([a, any_floats(4000)]), torch.cat([b, any_floats(4000, seed=1)])


def test_float_remainders_are_exact():
    check_edges(by_name("fmod", "remainder"), *float_pairs(), atol=FLUSHED, precise=True)


def test_float_floor_division_agrees_with_the_remainder():
    a, b = all_pairs(edge_values(torch.float32))
    # PyTorch's vectorised fmod gives NaN where the quotient overflows.
    kept = ~((a / b).isinf() & a.isfinite() & (b != 0))
    check_edges({"floor": torch.floor_divide, "trunc": DIVISIONS["trunc"]}, a[kept], b[kept])


def test_functions_of_two_floats():
    functions = by_name("div", "atan2", "hypot")
    check_edges(functions, *float_pairs(), rtol=1e-6, atol=FLUSHED, precise=True)
    check_edges(by_name("nextafter"), *float_pairs())


def test_powers():
    a, b = all_pairs(torch.logspace(-3, 4, 60), torch.linspace(-9, 9, 73))
    pairs = [torch.cat(parts) for parts in zip(float_pairs(), (a, b), (-a, b))]
    check_edges(by_name("pow"), *pairs, rtol=2e-5, atol=FLUSHED, precise=True)
    check_edges(by_name("pow"), a, b / 9, rtol=1e-6, precise=True)


def test_whole_powers_are_whole():
    check_edges(by_name("pow"), *all_pairs(torch.arange(-10.0, 11.0), torch.arange(8.0)))
    check_edges({"of two": lambda x: 2**x}, torch.arange(-126.0, 129.0))
    check_edges(by_name("ldexp"), *all_pairs(torch.tensor([0.0, -1.5, 3.0]), torch.arange(-99, 99)))


def test_fixed_exponents():
    exponents = (0, 1, 2, 3, 0.5, -0.5, -1, -2, 5, 1.7)
    functions = {str(e): lambda x, e=e: x**e for e in exponents}
    check_edges(functions, edge_values(torch.float32), rtol=2e-6, atol=FLUSHED)
    check_edges({str(e): functions[str(e)] for e in (0, 1, 2, 3, 5)}, edge_values(torch.int64))


def test_the_shader_compiler_folds_nothing_away():
    functions = {
        "x - x": lambda x, y: x - x,
        "x / x": lambda x, y: x / x,
        "x * 0": lambda x, y: x * 0.0,
        "x != x": lambda x, y: x != x,
        "not less": lambda x, y: ~(x < y),
        "x + y - y": lambda x, y: (x + y) - y,
        "y + (x - y)": lambda x, y: y + (x - y),
        "round by adding": lambda x, y: (x + 12582912.0) - 12582912.0,
        "times a mask": lambda x, y: x * (y > 0),
    }
    check_edges(functions, *all_pairs(edge_values(torch.float32)))


def test_sixteen_bit_floats_round_and_overflow_between_ops():
    functions = {
        "overflow": lambda x: (x * 1000) / 1000,
        "rounding": lambda x: (x + 1024).float(),
        "a factor beyond float16": lambda x: x * 1e-9 + x / 1e5,
        "a rounded bound": lambda x: x == 0.1,
    }
    check_edges(functions, edge_values(torch.float16))


def test_complex_arithmetic():
    torch.manual_seed(0)
    a, b = torch.randn(2, 99, dtype=torch.complex64)
    functions = by_name("add", "sub", "mul", "div", "eq", "ne")
    functions["with numbers"] = lambda a, b: (a * 2j + 1.5) / b.abs()
    functions["conjugates"] = lambda a, b: a.conj() * b + a.conj().imag + b.conj_physical()
    functions["from parts"] = lambda a, b: torch.complex(a.imag, b.real)
    functions["polar"] = lambda a, b: torch.polar(a.real, b.imag * 1000)
    check_edges(functions, a, b, rtol=1e-5, atol=1e-5)


def test_float64_arithmetic_is_declined():
    with pytest.raises(delegate.UnsupportedError, match="float64"):
        exported(by_name("mul"), *torch.ones(2, 3, dtype=torch.float64))


ROWS, COLUMNS = Dyn(1, 7), Dyn(1, 70)


@pytest.mark.parametrize(
    "shapes",
    [
        [(ROWS, COLUMNS), (ROWS, COLUMNS)],
        [(ROWS, 1), (3, 1, COLUMNS)],
        [(2, 1, 3, 1, 2, 1, ROWS, 1), (3, 1, 2, 1, 3, 1, 5)],
        [(), (COLUMNS,)],
        [(), ()],
        [(4, 0), (4, 1)],
    ],
    ids=["same", "mixed ranks", "rank 8", "one scalar", "scalars", "empty"],
)
def test_broadcasting(shapes):
    def every_family(a, b):
        return (
            a + b,
            b / a,
            torch.maximum(a, b),
            a < b,
            a.abs() ** b,
            a.long() * 3**30 // 7 - b.long(),
        )

    check(every_family, *(rand(*shape, low=-4, high=4) for shape in shapes))


def test_an_integer_that_equals_a_float_elsewhere_still_compares_exactly():
    functions = {
        "floats": lambda n, small: n.float() * float(2**40) + 300.0,
        "integer": lambda n, small: n > 2**40,
        "float": lambda n, small: n > float(2**40),
        "wrapped": lambda n, small: small == 300,
        "not wrapped": lambda n, small: small == 300.0,
    }
    small = torch.tensor([44, 45], dtype=torch.uint8)
    check_edges(functions, torch.tensor([2**40, 2**40 + 1]), small)
