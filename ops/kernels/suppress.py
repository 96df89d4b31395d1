"""Greedy non-maximum suppression, with one dispatch for each block of boxes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Kernel, Launch, Scratch
from delegate.ops.ir.sizes import ceil_div
from delegate.ops.ir.tensor import Tensor
from delegate.schema.dtypes import DType

_BLOCK = 256
_FLOPS_PER_PAIR = 16


@dataclass(frozen=True)
class Suppress(Kernel):
    """From boxes [n, 4], best first, to an int32 [n] that is 1 for those that survive.

    No table of all pairs is stored, so memory grows only with n.
    """

    streams = False

    threshold: float

    def is_fixed(self) -> bool:
        return False  # a launch at load cannot have `repeats`

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        (boxes,) = args
        n, blocks = out.numel, ceil_div(out.numel, _BLOCK)
        alive, steps = (Access(Scratch((size,), DType.INT32)) for size in (n, blocks))
        start = Launch(
            "suppress",
            "suppress/start",
            {},
            {"alive": alive, "step": steps},
            blocks,
            _BLOCK,
            {"starts": True, "block": _BLOCK},
            {"n": n},
        )
        yield start
        yield replace(
            start,
            route="suppress",
            reads={"boxes": Access(boxes, 1), "was_alive": alive, "counter": steps},
            writes={**start.writes, "kept": Access(out)},
            options={"starts": False, "block": _BLOCK},
            floats={"threshold": self.threshold},
            loops=(_BLOCK // 32 + 4) * _BLOCK,
            flops=2 * _BLOCK * n * _FLOPS_PER_PAIR,
            repeats=blocks,
        )
