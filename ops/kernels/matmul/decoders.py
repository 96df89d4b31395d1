"""How one matrix of a quantized matmul is stored, for the templates that decode it."""

from dataclasses import dataclass

from delegate.ops.kernels.matmul.block_types import QUAD, BlockType


@dataclass(frozen=True)
class Decoder:
    """Without a `kind`, the matrix is two tensors: codes as int32 words [rows, K * bits / 32], and
    scales [groups, at least rows]. With one, it is a table of `rows` rows of `blocks` blocks."""

    bits: int  # of each code, leaving out any high bits
    group_blocks: int = 1  # how many blocks share a scale
    high_first: bool = False  # whether a byte's high nibble is the earlier column
    kind: BlockType | None = None
    rows: int = 0
    blocks: int = 0

    @staticmethod
    def of(kind: BlockType, rows: int, blocks: int) -> "Decoder":
        return Decoder(kind.low_bits, kind=kind, rows=rows, blocks=blocks)

    @property
    def quads(self) -> int:
        return -(-self.rows // QUAD)

    @property
    def high_bits(self) -> int:
        return self.kind.high_bits if self.kind else 0

    @property
    def has_offsets(self) -> bool:
        return self.kind is not None and self.kind.has_offsets

    @property
    def has_halves(self) -> bool:
        return self.kind is not None and self.kind.has_halves

    @property
    def suits_int8(self) -> bool:
        """Whether the tiles on packed dot products can take it."""
        return self.bits == 4 and not self.has_halves
