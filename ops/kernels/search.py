"""Binary search in sorted rows."""

from collections.abc import Iterator
from dataclasses import dataclass

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Kernel, Launch, wgsl_type
from delegate.ops.ir.sizes import ceil_div
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.view import reshape
from delegate.schema.dtypes import DType

_THREADS = 64


@dataclass(frozen=True)
class Search(Kernel):
    streams = False

    precedes: str

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        rows, values = args
        yield Launch(
            "search",
            "search",
            {"rows": Access(rows), "values": Access(values)},
            {"out": Access(out)},
            ceil_div(out.numel, _THREADS),
            _THREADS,
            {"type": wgsl_type(rows.dtype), "precedes": self.precedes, "width": _THREADS},
            {"total": out.numel, "count": out.shape[1], "length": rows.shape[1]},
            loops=32,
        )


def search(rows: Tensor, values: Tensor, precedes: str) -> Tensor:
    """For each of `values` [r, m], how many leading elements of `rows` [r, n] precede it.

    `precedes` is WGSL in the element `a` and the value `b`. The result is int32.
    """
    return Tensor(Search(precedes), (rows, values), values.shape, DType.INT32)


def owners(ends: Tensor, positions: Tensor) -> Tensor:
    """Which of the consecutive ranges that stop before `ends` holds each position; all int32."""
    found = search(
        reshape(ends, (1, ends.numel)), reshape(positions, (1, positions.numel)), "b >= a"
    )
    return reshape(found, positions.shape)
