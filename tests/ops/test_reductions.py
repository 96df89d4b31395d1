import math

import pytest
import torch
from harness import Dyn, check, rand

N, M = Dyn(1, 9), Dyn(1, 70)
ROUTES = ["reduce/serial", "reduce/columns", "reduce/short-rows", "reduce/long-rows"]


@pytest.mark.parametrize("dim", [0, 1, -1, (0, 2), None], ids=str)
def test_sum_mean_and_extrema(dim):
    dims = () if dim is None else dim
    check(lambda x: (x.sum(dim), x.mean(dim, True), x.amax(dims), x.amin(dims)), rand(N, 33, 5))


@pytest.mark.parametrize("dim", [0, 1])
def test_every_route(dim):
    check(lambda x: (x.sum(dim), x.argmax(dim)), rand(M, 67), routes=ROUTES)


@pytest.mark.parametrize("shape, dim", [((2, 300_001), 1), ((70_001, 3), 0)], ids=str)
def test_long_reductions_are_split(shape, dim):
    check(lambda x: (x.mean(dim), x.argmin(dim)), rand(*shape), count=4)


def test_a_length_that_varies_across_routes():
    check(lambda x: (x.sum(1), x.max(1)), rand(2, Dyn(1, 20_000)))


def test_nan_wins_and_the_first_of_equals():
    x = torch.zeros(4, 600)
    x[0, [400, 77]] = math.nan
    x[1, [5, 300]] = 2.0
    x[2] = -math.inf
    x[3, 599] = math.inf
    check(lambda x: (*x.max(1), *x.min(1), x.argmax(), x.t().argmax()), x, routes=ROUTES)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.float16], ids=str)
def test_dtypes(dtype):
    check(lambda x: (x.sum(1), x.amax(0), x.any(1), x.all()), rand(N, 37, dtype=dtype))


def test_int64_is_exact():
    x = rand(5, 41, dtype=torch.int64, low=-(2**56), high=2**56)
    check(lambda x: (x.sum(1), x.prod(0), *x.max(0), *x.min(1)), x)


def test_empty_and_scalar():
    check(lambda x: (x.sum(1), x.prod(1), x.mean(1), x.any(1), x.all(1), x.sum(0)), rand(3, 0))
    check(lambda x: (x.sum(), x.amax(0), x.argmax(), x.prod(-1)), rand())


def test_variance_is_of_centred_values():
    x = rand(N, 50, low=1000, high=1001)
    check(lambda x: (x.var(1), x.std(1, correction=0), *torch.var_mean(x)), x, tolerance=1e-4)
