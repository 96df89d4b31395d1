"""Reads the MXFP4 experts of gpt-oss, which is published in no other form, one at a time."""

from typing import Any

import torch
from torch import Tensor

from delegate.export.lazy import LazyWeight, Source

_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_VALUES = torch.cat([_MAGNITUDES, -_MAGNITUDES])  # of each 4-bit code
_PAIRS = torch.cartesian_prod(_VALUES, _VALUES).flip(1)  # of each byte, the low half first
_EXPONENT_BIAS = 127


def decoded(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """With one lazy weight in place of each `NAME_blocks` and `NAME_scales`."""
    names = [key.removesuffix("_blocks") for key in weights if key.endswith("_blocks")]
    rest = dict(weights)
    experts = {x: _experts(rest.pop(f"{x}_blocks"), rest.pop(f"{x}_scales")) for x in names}
    return rest | experts


def _experts(blocks: Tensor, exponents: Tensor) -> Tensor:
    """[experts, inputs, outputs], from bytes [experts, outputs, groups, 16]."""

    def read(some: Any) -> Tensor:
        scales = torch.exp2(exponents[some].float() - _EXPONENT_BIAS)
        pairs = torch.embedding(_PAIRS, blocks[some].int())
        return pairs.mul_(scales[..., None, None]).flatten(2)

    count, outputs, groups, width = blocks.shape
    return LazyWeight(Source((count, outputs, 2 * groups * width), read)).mT
