"""Creation ops, and arithmetic on sizes, as sizes grow and shrink on one program."""

import math

import numpy as np
import pytest
import torch
from edges import Together, check_edges, exported
from harness import check, to_numpy

import delegate

LENGTH = ({0: torch.export.Dim("n", max=50)},)


def check_lengths(functions, lengths=(50, 2, 7, 50)):
    with exported(functions, torch.ones(9), dynamic_shapes=LENGTH) as program:
        for length in lengths:
            x = torch.arange(float(length))
            results = program(to_numpy(x))
            for name, wanted in Together(functions)(x).items():
                wanted = to_numpy(wanted) if torch.is_tensor(wanted) else wanted
                assert type(results[name]) is type(wanted), name
                if np.asarray(wanted).dtype.kind == "f":
                    np.testing.assert_allclose(
                        results[name], wanted, 1e-6, 1e-6, err_msg=name, strict=True
                    )
                else:
                    np.testing.assert_array_equal(results[name], wanted, name, strict=True)


def test_fixed_ranges():
    ranges = [(5,), (0,), (2, 9, 3), (9, -2, -4), (2**60, 2**60 + 9, 2), (-(2**40), 2**40, 2**38)]
    ranges += [(0.5, 4), (-1, 1, 0.1), (1, 0, -0.3), (2.5,), (0.0, 3e19, 1e19)]
    functions = {str(bounds): lambda x, bounds=bounds: torch.arange(*bounds) for bounds in ranges}
    for dtype in (torch.uint8, torch.int32, torch.float16, torch.float64):
        functions[str(dtype)] = lambda x, dtype=dtype: torch.arange(3, 250, 7, dtype=dtype)
    for dtype in (torch.int32, torch.int64):
        functions[f"cut {dtype}"] = lambda x, dtype=dtype: torch.arange(-1.5, 5.9, 2.2, dtype=dtype)
    functions["cut end"] = lambda x: torch.arange(1.0, 5.5, 2.0, dtype=torch.int64)
    functions["logspace"] = lambda x: torch.logspace(0, -1, 9, base=500.0)
    for dtype in (torch.float32, torch.int64, torch.float64):
        for steps in (0, 1, 50):
            line = lambda x, n=steps, dtype=dtype: torch.linspace(-2.5, 47, n, dtype=dtype)  # noqa: E731
            functions[f"linspace {steps} {dtype}"] = line
    check_edges(functions, torch.ones(1), rtol=1e-6, atol=1e-6)


def test_filled_tensors():
    values = [-0.0, math.inf, math.nan, 2**63 - 1, -(2**63), True, 1.5 - 2j, -3.4028234e38]
    functions = {repr(value): lambda x, value=value: torch.full((2, 3), value) for value in values}
    functions["negative zero"] = lambda x: torch.full_like(x, -0.0).signbit()
    functions["float64"] = lambda x: torch.scalar_tensor(0.1, dtype=torch.float64)
    functions["no elements"] = lambda x: torch.ones(2, 0)
    check_edges(functions, torch.ones(3))


def test_creation_from_sizes():
    check_lengths(
        {
            "arange": lambda x: torch.arange(x.size(0)),
            "down": lambda x: torch.arange(3 * x.size(0), -4, -2),
            "floats": lambda x: torch.arange(1, x.size(0) + 1, dtype=torch.float32),
            "fractions": lambda x: torch.arange(0, x.size(0), 0.25),
            "eye": lambda x: torch.eye(x.size(0), 4, dtype=torch.bool),
            "full": lambda x: torch.full((x.size(0), 2), x.size(0)),
            "like": lambda x: torch.zeros_like(x, dtype=torch.int8) + torch.ones_like(x),
            "causal": lambda x: x.new_ones(x.size(0), 60).triu(x.size(0) - 3),
        }
    )


def test_arithmetic_on_sizes():
    formulas = {
        "polynomial": lambda n: (n + 3) * (n - 7) * n,
        "floor division": lambda n: (5 - n) // 3 + 100 // n,
        "remainder": lambda n: (5 - n) % 4 + 100 % n,
        "extrema": lambda n: torch.sym_max(n, 6) - torch.sym_min(n, 4),
        "powers": lambda n: n**2 + n**7,
        "quotient": lambda n: 3 / n,
        "root": lambda n: n**-0.5,
        "rounding": lambda n: math.ceil(n / 4) + math.floor(n * 0.3) + torch.sym_int(n * -0.7),
        "choice": lambda n: torch.sym_ite((n > 4) & (n != 50), n, -n),
        "condition": lambda n: torch.sym_not(n <= 7) | (n == 2),
    }
    functions = {name: lambda x, f=f: f(x.size(0)) for name, f in formulas.items()}
    functions["int64 operand"] = lambda x: x.long() + x.size(0) ** 7
    functions["float operand"] = lambda x: x * x.size(0) ** -0.5 + x.numel()
    check_lengths(functions)


@pytest.mark.filterwarnings("ignore:these ops will run in torch")
def test_ranges_between_tensors():
    def lines(x):
        return torch.linspace(x[0], x[1], 7), torch.logspace(0, x[1].long(), 5, base=2.0)

    ends = torch.tensor([4.3, -3.0])
    check(lines, ends, unfused=False, wide=False)
    whole = lambda x: torch.linspace(x[0], x[1], 50, dtype=torch.int64)  # noqa: E731
    check(whole, ends, unfused=False, fallback=True)


def test_items():
    check_lengths(
        {
            "integer": lambda x: x[-1].long().item() * 2**40,
            "bool": lambda x: (x[-1] > 3).item(),
            "float": lambda x: x * (x[-1].item() / 3),
            "size": lambda x: torch.ones(x[-1].long().item() + 1),
        }
    )


def test_a_models_assertions_are_checked():
    def checked(x):
        torch._check(x[0].long().item() < 5)
        torch._assert_async(x[1] > 0, "the second {must} be positive")
        return x + 1

    with exported({"checked": checked}, torch.ones(2)) as program:
        with pytest.raises(delegate.InputError, match="assert"):
            program(np.float32([9, 1]))
        with pytest.raises(delegate.InputError, match=r"the second \{must\} be positive"):
            program(np.float32([1, -1]))
        assert program(np.float32([1, 1]))["checked"].tolist() == [2, 2]
