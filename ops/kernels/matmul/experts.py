"""What a mixture of experts adds to the quantized matmul: tiles whose rows share an expert."""

from dataclasses import dataclass

from delegate.ops.ir.kernel import Access, Launch, Scratch
from delegate.ops.ir.sizes import Condition, Size, highest, minimum
from delegate.ops.ir.tensor import Tensor
from delegate.schema.dtypes import DType

MOST_EXPERTS = 1024  # their counts must fit in workgroup memory
_LOW_TILE, _HIGH_TILE = 32, 64


@dataclass(frozen=True)
class Experts:
    """The weights are `count` matrices, and each token has `chosen` of them. A row of x belongs
    to one such pair, token by token."""

    count: int
    chosen: int
    summed: bool  # whether the result has a row for each token: the sum of its pairs'

    def height(self, pairs: Size) -> int:
        """The rows of a tile: more where the longest prompt would fill them."""
        return _HIGH_TILE if highest(pairs) >= _HIGH_TILE * self.count else _LOW_TILE

    def tiles(self, pairs: Size) -> Size:
        """The most that the pairs can take."""
        return minimum(pairs, pairs // self.height(pairs) + self.count)

    def grouping(self, ids: Tensor, when: Condition) -> Launch:
        """Sorts the pairs into the tiles' `slots`."""
        pairs = ids.numel
        height, tiles = self.height(pairs), self.tiles(pairs)
        return Launch(
            "matmul/group_by_expert",
            "quantized/group",
            {"ids": Access(ids)},
            {"slots": Access(Scratch((tiles, height + 1), DType.INT32))},
            groups=1,
            options={"experts": self, "height": height},
            sizes={"pairs": pairs, "tiles": tiles},
            when=when,
            loops=pairs // 32 + 2 * self.count + 8 * height,
        )
