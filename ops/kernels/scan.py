"""Running totals along a dim."""

from collections.abc import Iterator
from dataclasses import dataclass

from delegate.ops.ir.build import in_memory_order
from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Kernel, Launch, Scratch, wgsl_type
from delegate.ops.ir.sizes import all_of, any_of, ceil_div, clamp, round_up
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.view import merge, reshape
from delegate.ops.kernels.tuning.costs import first_of

_THREADS = 128
_ITEMS = 4  # for each thread in a tile
_TILE = _THREADS * _ITEMS
_SHORTEST_CHUNK = 8 * _TILE


@dataclass(frozen=True)
class Scan(Kernel):
    """Scans the middle dim of [outer, length, inner]."""

    combine: str
    identity: str

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        outer, length, inner = out.shape
        lines = outer * inner
        x, result = Access(args[0]), Access(out)
        options = {
            "type": wgsl_type(out.dtype),
            "combine": self.combine,
            "identity": self.identity,
        }
        sizes = {"lines": lines, "length": length, "inner": inner}
        plentiful = all_of(length <= 4096, lines >= caps.cores * _THREADS, inner >= 8)
        routes = first_of(
            caps, {"scan/serial": any_of(length <= 32, plentiful), "scan/tiled": True}
        )
        if "scan/serial" in routes:
            yield Launch(
                "scan_serial",
                "scan/serial",
                {"x": x},
                {"out": result},
                ceil_div(lines, _THREADS),
                _THREADS,
                {**options, "width": _THREADS},
                sizes,
                when=routes["scan/serial"],
                loops=length,
            )
        if "scan/tiled" not in routes:
            return

        # A long line is cut into chunks, each of which starts from the totals of those before it.
        chunks = clamp(ceil_div(length, _SHORTEST_CHUNK), 1, _THREADS)
        span = round_up(ceil_div(length, chunks), _TILE)
        totals = Access(Scratch((lines, chunks), out.dtype))
        stages = [
            ("whole", chunks <= 1, {"x": x}, {"out": result}),
            ("totals", chunks > 1, {"x": x}, {"totals": totals}),
            ("resume", chunks > 1, {"x": x, "totals": totals}, {"out": result}),
        ]
        for stage, wanted, reads, writes in stages:
            if (when := all_of(routes["scan/tiled"], wanted)) is not False:
                yield Launch(
                    "scan_tiled",
                    "scan/tiled",
                    reads,
                    writes,
                    lines * chunks,
                    _THREADS,
                    {**options, "stage": stage, "width": _THREADS, "items": _ITEMS},
                    {**sizes, "chunks": chunks, "span": span},
                    when=when,
                    loops=span // _TILE,
                )


def scan(x: Tensor, dim: int, combine: str, identity: str) -> Tensor:
    """The inclusive scan under `combine`: commutative, associative WGSL in `a` and `b`."""
    if x.rank == 0 or x.shape[dim] == 1:
        return x
    place = x.order.index(dim)

    def body(x: Tensor) -> Tensor:
        lines = merge(x, place, 1, x.rank - place - 1)
        return reshape(Tensor(Scan(combine, identity), (lines,), lines.shape, x.dtype), x.shape)

    return in_memory_order(x, body)
