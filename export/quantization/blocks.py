"""Matrices in GGUF's block types: unpacks them, and packs them in the order of our kernels."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from delegate.ops.kernels.matmul.block_types import BLOCK_TYPES, QUAD, SUPER_BLOCK, BlockType
from delegate.ops.kernels.matmul.quantized_tiles import BLOCK

_CHUNK = 2**20  # weights that are repacked at a time
_WORDS = {1: torch.uint8, 4: torch.int32, 8: torch.int64}


class Fields(NamedTuple):
    """Rows of a quantized matrix. The last two hold bytes, which `BlockType` explains."""

    codes: Tensor  # uint8 [rows, columns]; as int8 for 8 bits
    scales: Tensor  # [rows, blocks, 2 or 4]
    supers: Tensor | None = None  # [rows, super blocks, 4]


class Blocks(NamedTuple):
    """A tensor's bytes [..., rows, bytes of a row], as a GGUF file holds them."""

    type_name: str
    data: Tensor
    order: Tensor | None = None  # the row of `data` that each row is, if they are shuffled

    def values(self, rows: Any) -> Tensor:
        """Those rows of dim 0, in float32."""
        data = self.data[rows if self.order is None else self.order[rows]]
        fields = _unpacked(self.type_name, data.flatten(0, -2))
        return dequantized(BLOCK_TYPES[self.type_name], fields).unflatten(0, data.shape[:-1])

    def is_finite(self) -> bool:
        size, factors, _ = _GGML_BLOCKS[self.type_name]
        return bool(self.data.view(-1, size).view(torch.half)[:, factors].isfinite().all())

    def quads(self, columns: int) -> Iterator[Tensor]:
        """The words for the kernels, in parts."""
        step = max(1, _CHUNK // columns // QUAD) * QUAD
        for matrix in self.data.view(-1, *self.data.shape[-2:]):
            for start in range(0, len(matrix), step):
                rows = slice(start, start + step)
                data = matrix[rows if self.order is None else self.order[rows]]
                yield as_quads(BLOCK_TYPES[self.type_name], _unpacked(self.type_name, data))


def dequantized(kind: BlockType, fields: Fields) -> Tensor:
    codes = fields.codes.view(torch.int8).float()
    if fields.supers is None:
        factors = fields.scales.view(torch.half).float()
    else:
        factors = fields.scales.view(torch.int8).float().view(len(codes), -1, SUPER_BLOCK, 2)
        factors = (factors * fields.supers.view(torch.half)[:, :, None]).flatten(1, 2)
    if kind.has_offsets:
        sign = 1 if fields.supers is None else -1
        codes = codes.view(len(codes), -1, BLOCK)
        return codes.mul_(factors[..., :1]).add_(factors[..., 1:], alpha=sign).flatten(1)
    levels = codes if kind.bits == 8 else codes.sub_(2 ** (kind.bits - 1))
    return levels.view(*factors.shape, -1).mul_(factors[..., None]).flatten(1)


def as_quads(kind: BlockType, fields: Fields) -> Tensor:
    """int32 [quads, words], laid out as `BlockType` describes. Rows of zeros fill the last."""

    def by_quads(rows: Tensor) -> Tensor:
        rows = rows.flatten(1)
        return pad(rows, (0, -rows.shape[1] % 4, 0, -len(rows) % QUAD)).view(
            -1, QUAD, -(-rows.shape[1] // 4), 4
        )

    codes = fields.codes
    low = codes if kind.bits == 8 else (codes[:, 0::2] & 15) | (codes[:, 1::2] << 4)
    tables = [_high_bits(codes, kind.high_bits)] if kind.high_bits else []
    tables += [table for table in (fields.scales, fields.supers) if table is not None]
    parts = [by_quads(low), *(by_quads(table).transpose(1, 2) for table in tables)]
    return torch.cat([part.flatten(1) for part in parts], 1).view(torch.int32)


def _high_bits(codes: Tensor, bits: int) -> Tensor:
    """Each pair of weights has its high bits in the byte whose place its nibbles have in a word."""
    high = (codes >> 4).view(len(codes), -1, 4 // bits, 4, 2)
    words = high.new_zeros((*high.shape[:2], 4))
    for word in range(4 // bits):
        for parity in range(2):
            words |= high[:, :, word, :, parity] << (bits * (2 * word + parity))
    return words


def _unpacked(type_name: str, data: Tensor) -> Fields:
    size, _, unpack = _GGML_BLOCKS[type_name]
    codes, scales, supers = unpack(data.reshape(-1, size))
    rows, width = len(data), BLOCK_TYPES[type_name].scale_bytes
    supers = None if supers is None else supers.contiguous().view(rows, -1, 4)
    return Fields(codes.reshape(rows, -1), scales.contiguous().view(rows, -1, width), supers)


def _digits(packed: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold that many codes in their lowest bits, then as many in the next."""
    width = min(run, 8)  # torch shifts a word as fast as a byte
    words = packed.clone(memory_format=torch.contiguous_format).view(_WORDS[width])
    runs, mask = words.unflatten(1, (-1, run // width)), _in_every_byte(2**bits - 1, width)
    digits = [(runs >> shift) & mask for shift in range(0, 8, bits)]
    return torch.stack(digits, 2).flatten(1).view(torch.uint8)


def _in_every_byte(value: int, width: int) -> int:
    return int.from_bytes([value] * width)


def _q5_0(blocks: Tensor) -> Fields:
    high = _digits(blocks[:, 2:6], 1, 1)
    return Fields(_digits(blocks[:, 6:], 4, 16) | (high * 16), blocks[:, :2])


def _q4_k(blocks: Tensor) -> Fields:
    """Twelve bytes hold eight scales and eight minimums, of six bits each."""
    first, rest = blocks[:, 4:12].unflatten(1, (2, 4)), _digits(blocks[:, 12:16], 4, 4)
    last = rest.view(-1, 2, 4) | (first >> 6 << 4)
    scales = torch.cat([first & 63, last], 2).transpose(1, 2)
    return Fields(_digits(blocks[:, -128:], 4, 32), scales, blocks[:, :4])


def _q5_k(blocks: Tensor) -> Fields:
    fields = _q4_k(blocks)
    return fields._replace(codes=fields.codes | (_digits(blocks[:, 16:48], 1, 32) * 16))


def _q6_k(blocks: Tensor) -> Fields:
    codes = _digits(blocks[:, :128], 4, 64) | (_digits(blocks[:, 128:192], 2, 32) * 16)
    return Fields(codes, blocks[:, 192:208], blocks[:, 208:].repeat(1, 2))


# The bytes in one of ggml's blocks, which of its 16-bit words are floats, and what unpacks it.
_GGML_BLOCKS: dict[str, tuple[int, list[int], Callable[[Tensor], Fields]]] = {
    "Q4_0": (18, [0], lambda blocks: Fields(_digits(blocks[:, 2:], 4, 16), blocks[:, :2])),
    "Q4_1": (20, [0, 1], lambda blocks: Fields(_digits(blocks[:, 4:], 4, 16), blocks[:, :4])),
    "Q5_0": (22, [0], _q5_0),
    "Q8_0": (34, [0], lambda blocks: Fields(blocks[:, 2:], blocks[:, :2])),
    "Q4_K": (144, [0, 1], _q4_k),
    "Q5_K": (176, [0, 1], _q5_k),
    "Q6_K": (210, [104], _q6_k),
}
