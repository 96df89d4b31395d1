"""Inverses, linear systems and determinants of small matrices."""

import numpy as np
import pytest
import torch
from harness import Dyn, Function, Spec, check, exported, rand

import delegate
from delegate.export import export

linalg = torch.linalg
SINGULAR = torch.tensor([[[2.0, 1, 0], [1, 3, 1], [0, 1, 4]], [[2, 4, 1], [4, 0, 2], [2, 4, 1]]])


def matrices(*shape):
    """Well conditioned, with zeros on the diagonal, so that they need pivoting."""

    def make(sizes, generator):
        n = sizes[-1]
        noise = torch.randn(sizes, generator=generator) * 0.2 / max(n, 1) ** 0.5
        signs = torch.randn(*sizes[:-1], 1, generator=generator).sign()
        return noise * (1 - torch.eye(n)) + torch.eye(n).roll(1, 0) * signs

    return Spec(shape, make)


def everything(a):
    return linalg.inv(a), linalg.det(a), *linalg.slogdet(a)


@pytest.mark.parametrize("shape", [(1, 1), (Dyn(1, 50), 3, 3), (2, 64, 64)], ids=str)
def test_inverse_and_determinants(shape):
    check(everything, matrices(*shape), unfused=shape == (1, 1))


def test_a_size_that_varies_up_to_the_limit():
    n = Dyn(2, 9)
    check(lambda a, b: (a.inverse(), linalg.solve(a, b)), matrices(n, n), rand(n), unfused=False)


def test_solve_broadcasts_and_tells_vectors_from_matrices():
    def solutions(a, b):
        vectors, from_the_right = b[..., 0].expand(2, 3, 4), b.mT
        whole = a.expand(2, 3, 4, 4)
        return (
            linalg.solve(a, b),
            linalg.solve(whole, vectors),
            linalg.solve(a, from_the_right, left=False),
        )

    check(solutions, matrices(2, 1, 4, 4), rand(3, 4, 5), unfused=False)


def test_factors_serve_the_transposed_system_too():
    def solutions(a, b):
        factors = linalg.lu_factor(a)
        return *factors, *(linalg.lu_solve(*factors, b, adjoint=flag) for flag in (False, True))

    check(solutions, matrices(2, 5, 5), rand(5, 3), unfused=False)


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("function", [linalg.inv, lambda a: linalg.solve(a, a[0, 0])])
def test_a_singular_matrix_fails_the_call_as_in_torch(function, decomposed):
    regular = SINGULAR + torch.eye(3)
    traced = torch.export.export(Function(function), (regular,))
    program = export(traced.run_decompositions() if decomposed else traced, fallback=False)
    with pytest.raises(linalg.LinAlgError):
        function(SINGULAR)
    with pytest.raises(delegate.InputError, match="singular"):
        delegate.run(program, [SINGULAR.numpy()])
    (found,) = delegate.run(program, [regular.numpy()])
    np.testing.assert_allclose(found, function(regular), atol=1e-5)


@pytest.mark.parametrize("function", [linalg.cholesky, lambda a: linalg.matrix_power(a, -1)])
def test_an_op_that_export_decomposes_still_fails_for_a_singular_matrix(function):
    program = export(Function(function).eval(), (torch.eye(3),))
    with pytest.raises(delegate.InputError, match="singular"):
        delegate.run(program, [np.zeros((3, 3), np.float32)])


def test_what_does_not_raise_for_a_singular_matrix():
    def results(a):
        return linalg.det(a), *linalg.slogdet(a), a.logdet(), linalg.inv_ex(a).info

    batch = torch.cat([SINGULAR, -SINGULAR, torch.zeros(1, 3, 3)])
    check(results, batch, wide=False, unfused=False)


def test_a_larger_matrix_is_left_to_the_host():
    with pytest.raises(delegate.UnsupportedError, match="larger than 64 x 64"):
        exported(linalg.inv, matrices(65, 65))
