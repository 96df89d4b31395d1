"""Inverses, linear systems and determinants of small matrices, by LU with partial pivoting."""

from dataclasses import dataclass

from delegate.ops.aten.casts import cast
from delegate.ops.aten.numbers import assert_tensor
from delegate.ops.aten.summing import reduce_last
from delegate.ops.ir.addressing import checked, count_up, flags, flat, integers, take_at
from delegate.ops.ir.arguments import Ignored
from delegate.ops.ir.build import compute, pad, require
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import Size, all_of, equal, highest, select
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import need, need_equal, supported
from delegate.ops.ir.view import broadcast_shape, expand, merge, move, narrow, reshape, unsqueeze
from delegate.ops.kernels.lu import LARGEST_MATRIX, Factorize, Substitute
from delegate.schema.dtypes import DType

_SINGULAR = "the matrix is singular"


@dataclass(frozen=True)
class _LU:
    packed: Tensor  # [..., n, n]: L below the diagonal, and U on and above it
    swaps: Tensor  # [..., n], int32: the row that each step swapped in

    @property
    def n(self) -> Size:
        return self.packed.shape[-1]

    @property
    def pivots(self) -> Tensor:
        """`swaps` counted from 1, as in LAPACK."""
        return integers("a + 1", self.swaps)

    @property
    def signed_diagonal(self) -> Tensor:
        """U's diagonal, negated for each swap of rows, so that its product is the determinant."""
        step = count_up(self.n)
        diagonal = take_at(self.packed, self.packed.rank - 2, step, step)
        return compute("negate_if(a, b != c)", diagonal, self.swaps, step, cheap=True)

    @property
    def info(self) -> Tensor:
        """The first zero on U's diagonal, counted from 1, or else 0."""
        code = "select(0, c - b, is_zero(a))"
        from_end = integers(code, self.signed_diagonal, count_up(self.n), self.n)
        first = reduce_last(pad(from_end, [*[(0, 0)] * (from_end.rank - 1), (0, 1)]), 1, "max")
        return integers("select(b - a + 1, 0, a == 0)", first, self.n)

    def solve(self, b: Tensor, left: bool = True, transposed: bool = False) -> Tensor:
        """x such that a x = b, or without `left`, x a = b."""
        fits = b.rank >= 2 and b.dtype is DType.FLOAT32
        need(fits, "the right-hand side must be float32 matrices, but it is {}", b)
        if not left:
            return move(self.solve(move(b, -1, -2), True, not transposed), -1, -2)
        n = need_equal(self.n, b.shape[-2], "the rows of the matrix and of the right-hand side")
        batch = broadcast_shape(self.packed.shape[:-2], b.shape[:-2])
        operands = tuple(
            merge(expand(x, (*batch, *sizes)), len(batch), *[1] * len(sizes))
            for x, sizes in ((self.packed, (n, n)), (self.swaps, (n,)), (b, (n, b.shape[-1])))
        )
        x = Tensor(Substitute(transposed), operands, operands[2].shape, b.dtype)
        return reshape(x, (*batch, *x.shape[1:]))


def _square(a: Tensor) -> Tensor:
    """`a`, if the kernels take it."""
    need(a.rank >= 2, "expected matrices, found {}", a)
    supported(a.dtype is DType.FLOAT32, f"{a.dtype} matrices are not factorized")
    n = need_equal(a.shape[-2], a.shape[-1], "the matrix's rows and columns")
    limit = f"{LARGEST_MATRIX} x {LARGEST_MATRIX}"
    supported(highest(n) <= LARGEST_MATRIX, f"the matrix may be larger than {limit}")
    return expand(a, (*a.shape[:-2], n, n))


def _factorized(a: Tensor, check_errors: bool = False) -> _LU:
    """With `check_errors`, a singular matrix fails the call."""
    # By this name, `store_as_half` knows not to round the matrix.
    a = compute("a", _square(a), name="factorize", cheap=True)
    rows, n = merge(a, a.rank - 2, 1, 1), a.shape[-1]
    factors = Tensor(Factorize(), (rows,), (rows.shape[0], n + 1, n), a.dtype)
    if check_errors:
        valid = flags("(b != c) | !is_zero(a)", factors, count_up(n + 1, 1), count_up(n))
        factors = require(factors, valid, _SINGULAR)
    swaps = reshape(narrow(factors, 1, n, 1), a.shape[:-1])
    return _LU(reshape(narrow(factors, 1, 0, n), a.shape), integers("i32(a)", swaps))


@op("aten.linalg_lu_factor_ex.default")
def factors_and_info(
    a: Tensor, pivot: bool = True, check_errors: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    supported(pivot, "matrices are only factorized with pivoting")
    supported(a.shape[-2:-1] == a.shape[-1:], "only square matrices are factorized")
    lu = _factorized(a, check_errors)
    return lu.packed, lu.pivots, lu.info


@op("aten.linalg_lu_solve.default")
def lu_solve(
    packed: Tensor, pivots: Tensor, b: Tensor, left: bool = True, adjoint: bool = False
) -> Tensor:
    packed = _square(packed)
    swaps = integers("a - 1", cast(pivots, DType.INT32))
    swaps = checked(swaps, packed.shape[-1], problem="a pivot is out of range")
    return _LU(packed, swaps).solve(b, left, adjoint)


@op("aten.linalg_inv_ex.default")
def inverse_and_info(a: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    lu = _factorized(a, check_errors)
    identity = cast(flags("a == b", count_up(lu.n, 1), count_up(lu.n)), a.dtype)
    return lu.solve(identity), lu.info


@op("aten.linalg_inv.default", "aten.inverse.default")
def inverse(a: Tensor) -> Tensor:
    return inverse_and_info(a, check_errors=True)[0]


@op("aten._linalg_solve_ex.default")
def solution_and_factors(
    a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    is_vector = b.rank == 1 or b.shape == a.shape[:-1]
    if not is_vector and b.rank == a.rank - 1:  # torch tells vectors from matrices by their sizes
        are_vectors = all_of(*map(equal, a.shape, b.shape))
        need(equal(select(are_vectors, 1, 0), 0), "export took {} for matrices", b.shape)
    need(left or not is_vector, "a vector can only be solved for from the left")
    lu = _factorized(a, check_errors)
    x = lu.solve(unsqueeze(b, -1) if is_vector else b, left)
    return reshape(x, x.shape[:-1]) if is_vector else x, lu.packed, lu.pivots, lu.info


@op("aten.linalg_solve.default")
def solve(a: Tensor, b: Tensor, left: bool = True) -> Tensor:
    return solution_and_factors(a, b, left, check_errors=True)[0]


# The determinants' factors are left out: torch's are those of the transpose, for some strides.
@op("aten._linalg_det.default")
def determinant(a: Tensor) -> tuple[Tensor, None, None]:
    return reduce_last(_factorized(a).signed_diagonal, 1, "prod"), None, None


@op("aten._linalg_slogdet.default")
def log_determinant(a: Tensor) -> tuple[Tensor, Tensor, None, None]:
    diagonal = _factorized(a).signed_diagonal
    sign = reduce_last(compute("f32_sign(a)", diagonal), 1, "prod")
    return sign, reduce_last(compute("safe_log(abs(a))", diagonal), 1), None, None


@op("aten._linalg_check_errors.default")
def check_info(info: Tensor, *ignored: Ignored) -> None:
    """Only decomposed graphs have this op. With no result to carry the check, it reads back."""
    failures = reduce_last(flat(integers("i32(a != 0)", cast(info, DType.INT32))), 1)
    assert_tensor(flags("a == 0", failures), _SINGULAR)
