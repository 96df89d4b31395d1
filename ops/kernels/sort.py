"""A stable merge sort in which every element works out its own rank, so no thread waits."""

from collections.abc import Iterator
from dataclasses import dataclass

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Kernel, Launch, Scratch, wgsl_type
from delegate.ops.ir.sizes import LARGEST_SIZE, Size, all_of, ceil_div, highest, minimum
from delegate.ops.ir.tensor import Tensor
from delegate.schema.dtypes import DType

_THREADS = 64
_FIRST_RUN = 64  # elements that are ranked by comparing them all
_WAYS = 8  # runs that one pass merges


@dataclass(frozen=True)
class Sort(Kernel):
    """Each run keeps only as many elements as the result has, which makes a small top-k cheap."""

    streams = False

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        (keys,) = args
        (rows, length), keep = keys.shape, out.shape[1]
        less = "i64_less(a, b)" if keys.dtype is DType.INT64 else "b > a"
        buffers = [
            (Access(Scratch(keys.shape, keys.dtype)), Access(Scratch(keys.shape, DType.INT32)))
            for _ in range(2)
        ]
        reads, run, ways = {"keys": Access(keys)}, 1, _FIRST_RUN
        while run == 1 or run < min(highest(length), LARGEST_SIZE):
            merged = buffers[0]
            slots, runs = minimum(run, keep), ceil_div(length, run)
            sizes = {
                "total": rows * runs * slots,
                "length": length,
                "keep": keep,
                "runs": runs,
                "slots": slots,
                # With a dynamic length this is a parameter, so all passes share one shader.
                "run": minimum(run, length),
            }
            endings = [
                (length <= run * ways, {"out": Access(out)}),
                (length > run * ways, {"merged_keys": merged[0], "merged_origins": merged[1]}),
            ]
            for wanted, writes in endings:
                if (when := all_of(wanted, run == 1 or length > run)) is not False:
                    options = {"type": wgsl_type(keys.dtype), "less": less, "width": _THREADS}
                    yield Launch(
                        "sort",
                        "sort",
                        reads,
                        writes,
                        ceil_div(sizes["total"], _THREADS),
                        _THREADS,
                        {**options, "ways": ways, "first": run == 1, "last": "out" in writes},
                        sizes,
                        when=when,
                        loops=_FIRST_RUN,
                    )
            reads, run, ways = {"keys": merged[0], "origins": merged[1]}, run * ways, _WAYS
            buffers.reverse()


def lowest_first(keys: Tensor, keep: Size) -> Tensor:
    """The int32 positions of the `keep` lowest of each row of int32 or int64 `keys`, in order."""
    return Tensor(Sort(), (keys,), (keys.shape[0], keep), DType.INT32)
