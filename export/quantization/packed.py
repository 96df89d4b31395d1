"""Quantized matrices [outputs, inputs] in the layouts that the ops take.

What is made from a lazy weight goes to a temporary file, a few rows at a time.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from delegate.export.lazy import LazyWeight
from delegate.export.quantization.blocks import Fields, as_quads
from delegate.export.quantization.rounding import GROUP, Quantized, quantize_in_parts, round_blocks
from delegate.export.spool import spooled
from delegate.ops.kernels.matmul.block_types import BLOCK_TYPES, QUAD


class Packed:
    """Either of the two forms below."""


class PackedRows(Packed):
    """4-bit or 8-bit levels row by row, and their scales apart."""

    def __init__(
        self, parts: Iterable[Tensor], scales: Tensor, bits: int, columns: int, spools: bool = False
    ) -> None:
        """`parts` are the levels of consecutive rows."""
        self.bits, self.group_size, self._spools = bits, columns // scales.shape[1], spools
        stored = (Quantized(part, scales).nibbles() if bits == 4 else part for part in parts)
        shape = len(scales), columns * bits // 8
        self.levels = _joined(stored, shape, torch.uint8 if bits == 4 else torch.int8, spools)
        self.scales = _joined([scales], scales.shape, scales.dtype, spools)

    @staticmethod
    def rounded(weight: Tensor, bits: int, importance: Tensor | None) -> "PackedRows":
        parts, scales = quantize_in_parts(weight, bits, importance)
        return PackedRows(parts, scales, bits, weight.shape[1], isinstance(weight, LazyWeight))

    def dequantized(self) -> Tensor:
        levels = self.levels
        if self.bits == 4:
            levels = torch.stack([levels & 15, levels >> 4], -1).flatten(1).to(torch.int8) - 8
        groups = levels.unflatten(1, (-1, self.group_size)).float()
        return groups.mul_(self.scales[..., None]).flatten(1)

    @functools.cached_property
    def scales_by_group(self) -> Tensor:
        """[groups, outputs rounded up to a multiple of 4]"""
        table = torch.nn.functional.pad(self.scales.t(), (0, -len(self.scales) % 4)).contiguous()
        return _joined([table], table.shape, table.dtype, self._spools)


class PackedBlocks(Packed):
    """A matrix, or one for each expert, in one of GGUF's block types."""

    def __init__(self, type_name: str, shape: Sequence[int], quads: Iterable[Tensor]) -> None:
        self.type_name, (*stack, self.rows, self.columns) = type_name, shape
        self.count = stack[0] if stack else 1
        width = BLOCK_TYPES[type_name].words(-(-self.columns // GROUP))
        self.words = spooled(quads, (self.count * -(-self.rows // QUAD), width), torch.int32)

    @staticmethod
    def kept(weight: LazyWeight) -> "PackedBlocks":
        """A weight from a GGUF file, with its exact values."""
        blocks = weight.source.blocks
        assert blocks is not None
        return PackedBlocks(blocks.type_name, weight.shape, blocks.quads(weight.shape[-1]))

    @staticmethod
    def rounded(experts: Tensor, bits: int, importance: Tensor | None) -> "PackedBlocks":
        kind = BLOCK_TYPES[f"Q{bits}_0"]

        def quads() -> Iterator[Tensor]:
            for expert in range(len(experts)):
                levels, scales = round_blocks(experts[expert], bits, importance)
                codes = (levels + 8 if bits == 4 else levels).view(torch.uint8)
                yield as_quads(kind, Fields(codes, scales[..., None].view(torch.uint8)))

        return PackedBlocks(kind.name, experts.shape, quads())


def _joined(
    parts: Iterable[Tensor], shape: Sequence[int], dtype: torch.dtype, spools: bool
) -> Tensor:
    if spools:
        return spooled(parts, shape, dtype)
    first, *rest = parts
    return torch.cat([first, *rest]) if rest else first
