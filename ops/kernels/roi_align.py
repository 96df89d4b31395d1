"""Averages bilinear samples over the bins of regions. A region's size may decide their number."""

from collections.abc import Iterator
from dataclasses import dataclass

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Kernel, Launch
from delegate.ops.ir.sizes import ceil_div, maximum
from delegate.ops.ir.tensor import Tensor

_THREADS = 128


@dataclass(frozen=True)
class RoiAlign(Kernel):
    """From maps [N, H, W, C], each region's int32 map [K] and its corners [K, 4], in pixels of the
    map, to [K, rows, columns, C]."""

    streams = False

    samples: int  # along each side of a bin; 0 takes about one for each pixel
    least_side: float | None  # of a region

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        maps, owners, corners = args
        regions, rows, columns, channels = out.shape
        _, height, width, _ = maps.shape
        vectors = ceil_div(channels, 4)
        total = regions * rows * columns * vectors
        # For each bin of a region as large as the map.
        samples = self.samples**2 or (height // maximum(rows, 1) + 1) * (
            width // maximum(columns, 1) + 1
        )
        yield Launch(
            "roi_align",
            "roi_align",
            {"x": Access(maps, 3), "owner": Access(owners), "corners": Access(corners, 1)},
            {"y": Access(out, 3)},
            ceil_div(total, _THREADS),
            _THREADS,
            {"samples": self.samples, "least_side": self.least_side, "threads": _THREADS},
            {
                "total": total,
                "vectors": vectors,
                "rows": rows,
                "columns": columns,
                "height": height,
                "width": width,
            },
            # Samples outside the map are skipped, so even a huge region takes no more than this.
            loops=(self.samples or height + 6) * ((self.samples or width + 6) + 1),
            flops=8 * samples * out.numel,
        )
