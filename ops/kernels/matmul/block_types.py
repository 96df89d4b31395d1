"""GGUF's block types, and how our files lay them out for the quantized matmul."""

from dataclasses import dataclass

QUAD = 4  # rows that are stored together
SUPER_BLOCK = 8  # blocks that share a super scale


@dataclass(frozen=True)
class BlockType:
    """A matrix is int32 words [quads, words]. A quad holds four rows, in these tables:

    - codes: row after row; the low 4 bits of each weight, the even one first, or all 8.
    - high bits: `high_bits` words for each block of 32 weights.
    - scales: for each block a float16 scale, and with `has_offsets` a float16 offset. With
      `has_supers`, two int8 values instead: a scale, then a minimum or the second half's scale.
    - supers: for each eight blocks, the two float16 factors of those values.

    In all but the codes, a vector has one word of each row. `parts/blocks.wgsl` decodes them.
    """

    name: str
    bits: int
    has_offsets: bool = False  # weight = code * scale + offset; otherwise the middle code is 0
    has_supers: bool = False

    @property
    def low_bits(self) -> int:
        return 8 if self.bits == 8 else 4

    @property
    def high_bits(self) -> int:
        return self.bits - self.low_bits

    @property
    def has_halves(self) -> bool:
        """Whether each half of a block has its own scale."""
        return self.has_supers and not self.has_offsets

    @property
    def scale_bytes(self) -> int:
        return 4 if self.has_offsets and not self.has_supers else 2

    def starts(self, blocks: int) -> tuple[int, int, int, int]:
        """Where a quad's high bits, scales and supers start and where it ends, in vectors."""
        high = self.low_bits * blocks
        scales = high + self.high_bits * blocks
        supers = scales + -(-self.scale_bytes * blocks // 4)
        return high, scales, supers, supers + self.has_supers * -(-blocks // SUPER_BLOCK)

    def words(self, blocks: int) -> int:
        return 4 * self.starts(blocks)[-1]


BLOCK_TYPES = {
    kind.name: kind
    for kind in (
        BlockType("Q4_0", 4),
        BlockType("Q4_1", 4, has_offsets=True),
        BlockType("Q5_0", 5),
        BlockType("Q8_0", 8),
        BlockType("Q4_K", 4, has_offsets=True, has_supers=True),
        BlockType("Q5_K", 5, has_offsets=True, has_supers=True),
        BlockType("Q6_K", 6, has_supers=True),
    )
}
