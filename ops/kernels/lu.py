"""LU factorization of batches of small matrices, and the substitution that solves with it."""

from collections.abc import Iterator
from dataclasses import dataclass

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Kernel, Launch
from delegate.ops.ir.sizes import ceil_div, highest
from delegate.ops.ir.tensor import Tensor

# A thread has one column, and 64 columns of 64 rows fill the 16 KiB that every workgroup has.
LARGEST_MATRIX = _THREADS = 64


@dataclass(frozen=True)
class Factorize(Kernel):
    """From [batch, n, n] to [batch, n + 1, n]: L and U in one matrix, as LAPACK packs them, and
    then the row that each step swapped in."""

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        (matrices,) = args
        batch, n, _ = matrices.shape
        largest = max(highest(n), 1)
        yield Launch(
            "lu_factor",
            "lu_factor",
            {"a": Access(matrices)},
            {"factors": Access(out)},
            ceil_div(batch, _THREADS // largest),
            _THREADS,
            {"largest": largest, "threads": _THREADS},
            {"batch": batch, "n": n},
            loops=2 * n * (n + 2),
        )


@dataclass(frozen=True)
class Substitute(Kernel):
    """Solves A x = b, given A's packed factors, its int32 pivots, and b as [batch, n, columns]."""

    streams = False

    transposed: bool  # solves for A's transpose instead

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        factors, pivots, sides = args
        batch, n, columns = out.shape
        yield Launch(
            "lu_solve",
            "lu_solve",
            {"factors": Access(factors), "pivots": Access(pivots), "b": Access(sides)},
            {"x": Access(out)},
            ceil_div(batch * columns, _THREADS),
            _THREADS,
            {"largest": max(highest(n), 1), "threads": _THREADS, "transposed": self.transposed},
            {"total": batch * columns, "n": n, "columns": columns},
            loops=n * (n + 7),
        )
