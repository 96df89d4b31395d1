"""The kernel for RMS norms of queries, keys and values."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Kernel, Launch
from delegate.ops.ir.sizes import ceil_div
from delegate.ops.ir.tensor import Tensor
from delegate.ops.kernels.folds import Fold, with_folds

_THREADS = 256  # as in the pointwise launch that it joins


@dataclass(frozen=True)
class HeadNorm(Kernel):
    """Divides each row of values[rows, n] by the root mean square of that row of x[rows, n].

    The values are x with its gain and its rotation, so the norm needs no dispatch before those.
    """

    epsilon: float
    half_storage: ClassVar[bool] = True
    joins_pointwise: ClassVar[bool] = True

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        (x, values), (rows, n) = args, out.shape
        assert isinstance(n, int)
        lanes = min(_THREADS, 1 << (-(-n // 4) - 1).bit_length())
        launch = Launch(
            "pointwise",
            "pointwise",
            {"x": Access(x, 1), "values": Access(values, 1)},
            {"y": Access(out, 1)},
            groups=ceil_div(rows * lanes, _THREADS),
            options={"repeats": n > 4 * lanes},
            sizes={"rows": rows, "n": n},
            floats={"epsilon": self.epsilon},
        )
        yield with_folds(caps, launch, along_row=Fold(_THREADS, lanes, 1, caps.subgroup))
