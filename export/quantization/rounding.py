"""Rounds a weight matrix to 8 or 4 bits, symmetrically, with the scales of least error."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from delegate.export.lazy import row_chunks
from delegate.schema.errors import UnsupportedError

GROUP = 32  # how many 4-bit weights of a row share a scale
_CHUNK = 2**18  # elements rounded at a time, which keeps the search in the cache
_EXACT = 1e-12  # a mean squared error, relative to the peak, that is only float32's rounding

# A candidate scale sends the weight of largest magnitude to one of these levels. Going past the
# last level clips that weight, and rounds all the others more finely.
_PEAK_LEVELS = {
    4: (-8.0, -7.0, -7.4, -7.7, -8.3, -8.6, -9.0, -9.5, 7.0, 7.5),
    8: (127.0, 129.0, 132.0, 136.0),
}


class Quantized(NamedTuple):
    """A matrix [rows, columns] as `levels` times one scale for each group of a row."""

    levels: Tensor  # int8
    scales: Tensor  # [rows, groups]; may be negative

    def nibbles(self) -> Tensor:
        """4-bit levels plus 8, two to a byte, the even column in the low half."""
        unsigned = (self.levels + 8).view(torch.uint8)
        return unsigned[:, 0::2] | (unsigned[:, 1::2] << 4)


def quantize(weight: Tensor, bits: int, importance: Tensor | None = None) -> Quantized:
    """4-bit rows go in groups of `GROUP`, which must divide them; an 8-bit row is one group.

    `importance` weighs each column's squared error.
    """
    parts, scales = quantize_in_parts(weight, bits, importance)
    return Quantized(torch.cat(list(parts)), scales)


def quantize_in_parts(
    weight: Tensor, bits: int, importance: Tensor | None
) -> tuple[Iterator[Tensor], Tensor]:
    """As `quantize`, with the levels a few rows at a time."""
    scales = _scales(weight, bits, GROUP if bits == 4 else weight.shape[1], importance)
    halved = scales.half()
    if bits == 4 and (halved - scales).abs().max() <= scales.abs().max() * 2**-9:
        scales = halved
    return _levels(weight, scales, bits), scales


def round_blocks(weight: Tensor, bits: int, importance: Tensor | None) -> Quantized:
    """In groups of `GROUP` with float16 scales, as Q4_0 and Q8_0 are. Zeros fill the last group."""
    margin = 0, -weight.shape[1] % GROUP
    weight = pad(weight, margin)
    scales = _scales(weight, bits, GROUP, None if importance is None else pad(importance, margin))
    if not (weight.isfinite().all() and (scales := scales.half()).isfinite().all()):
        raise UnsupportedError("an expert's weights are too large to quantize; pass weights=None")
    return Quantized(torch.cat(list(_levels(weight, scales, bits))), scales)


def _float_rows(weight: Tensor) -> Iterator[Tensor]:
    return (rows.to("cpu", torch.float32) for rows in row_chunks(weight.detach(), _CHUNK))


def _scales(weight: Tensor, bits: int, group: int, importance: Tensor | None) -> Tensor:
    costs = torch.ones(weight.shape[1]) if importance is None else importance
    scales, start = torch.empty(weight.numel() // group, 1), 0
    for rows in _float_rows(weight):
        groups = rows.reshape(-1, group)
        scales[start : start + len(groups)] = _best_scales(groups, bits, costs)
        start += len(groups)
    return scales.view(len(weight), -1)


def _levels(weight: Tensor, scales: Tensor, bits: int) -> Iterator[Tensor]:
    start = 0
    for rows in _float_rows(weight):
        own = scales[start : start + len(rows), :, None].float()
        yield _round(rows.reshape(*own.shape[:2], -1), own, bits).to(torch.int8).flatten(1)
        start += len(rows)


def _best_scales(groups: Tensor, bits: int, costs: Tensor) -> Tensor:
    costs = costs.repeat(groups.numel() // len(costs)).reshape(groups.shape)
    peak = groups.gather(1, groups.abs().argmax(1, keepdim=True))
    unit = (groups / peak).nan_to_num_(0)  # so that no square overflows or vanishes
    best, least = torch.zeros_like(peak), torch.full_like(peak, torch.inf)
    for level in _PEAK_LEVELS[bits]:
        levels = _round(unit, torch.tensor(1 / level), bits)
        # The least-squares scale for these levels.
        weighed = levels * costs
        scale = (weighed * unit).sum(1, True) / (weighed * levels).sum(1, True).clamp_min(1e-9)
        error = (levels * scale - unit).square_().mul_(costs).sum(1, True)
        best, least = torch.where(error < least, scale, best), torch.minimum(error, least)
        if least.max() <= _EXACT * costs[0].sum():  # as in a checkpoint that was trained rounded
            break
    return best * peak


def _round(groups: Tensor, scales: Tensor, bits: int) -> Tensor:
    top = 2 ** (bits - 1)
    return (groups / scales).nan_to_num_(0).round_().clamp_(-top, top - 1)
