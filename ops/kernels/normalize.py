"""The kernel for softmax, layer norm and RMS norm over the rows of x[rows, n]."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Kernel, Launch, Scratch
from delegate.ops.ir.sizes import Condition, all_of, ceil_div
from delegate.ops.ir.tensor import Tensor
from delegate.ops.kernels.folds import Fold, with_folds
from delegate.ops.kernels.tuning.costs import first_of

# A safe softmax gives zeros, not NaN, for a row that is all -inf.
Kind: TypeAlias = Literal["softmax", "safe_softmax", "log_softmax", "layer", "rms"]

LONGEST_HELD_ROW = 256 * 4 * 8
_LENGTH_CLASSES = (64, 256, 1024, 4096, LONGEST_HELD_ROW)
_STREAMED = "normalize/streamed"


@dataclass(frozen=True)
class Normalize(Kernel):
    kind: Kind
    epsilon: float = 0.0
    half_storage: ClassVar[bool] = True

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        return self.of(caps, args[0], out, True)

    def of(
        self,
        caps: Caps,
        x: Tensor,
        y: Tensor | Scratch,
        when: Condition,
        gain: Tensor | None = None,
    ) -> Iterator[Launch]:
        """The launches, also for another kernel's prologue. Only an RMS norm takes a `gain`."""
        rows, n = x.shape
        lengths = [n] if isinstance(n, int) and n <= LONGEST_HELD_ROW else _LENGTH_CLASSES
        longest = {f"normalize/{length}": length for length in lengths}
        routes: dict[str, Condition] = {name: n <= length for name, length in longest.items()}
        for route, suits in first_of(caps, {**routes, _STREAMED: True}).items():
            lanes, held = 256, 0
            if route != _STREAMED:
                vectors = -(-longest[route] // 4)
                lanes = min(256, 1 << (-(-vectors // 4) - 1).bit_length())
                held = -(-vectors // lanes)
            threads = max(lanes, 128)
            is_norm = self.kind in ("layer", "rms")
            masked = 0.0 if self.kind == "safe_softmax" else math.nan
            reads = {"x": Access(x, 1, 0.0 if is_norm else -math.inf)}
            launch = Launch(
                "normalize",
                route,
                reads | ({"gain": Access(gain, 0)} if gain else {}),
                {"y": Access(y, 1)},
                groups=ceil_div(rows, threads // lanes),
                threads=threads,
                options={"kind": self.kind, "held": held, "gain": bool(gain)},
                sizes={"rows": rows, "n": n},
                floats={"epsilon": self.epsilon}
                if is_norm
                else {"lowest": -math.inf, "nan": math.nan, "masked": masked},
                when=all_of(when, suits),
                loops=0 if held else 3 * ceil_div(n, 4 * lanes) + 3,
                flops=5 * rows * n,
            )
            yield with_folds(caps, launch, along_row=Fold(threads, lanes, 1, caps.subgroup))
