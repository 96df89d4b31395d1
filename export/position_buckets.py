"""Turns the buckets of relative positions, as in T5, MPNet and WavLM, into a table.

The models truncate a logarithm, which at some distances is a whole number. A GPU's logarithm may
fall just below that, and pick the neighbouring bucket.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

_METHODS = ("_relative_position_bucket", "_relative_positions_bucket", "relative_position_bucket")
_FARTHEST = 2**14  # past the last bucket's start in any model


def has_buckets(model: nn.Module) -> bool:
    return any(hasattr(module, name) for module in model.modules() for name in _METHODS)


def tabulate_buckets(model: nn.Module) -> None:
    """Changes the model, which must then run once in eager mode before it is traced."""
    for module in model.modules():
        for name in _METHODS:
            if hasattr(module, name):
                setattr(module, name, _tabulated(getattr(module, name)))


def _tabulated(buckets: Callable[..., Tensor]) -> Callable[..., Tensor]:
    tables: dict[Hashable, tuple[Tensor, int]] = {}

    def look_up(distances: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        key = args, tuple(kwargs.items())
        if key not in tables:
            every = torch.arange(-_FARTHEST, _FARTHEST + 1)
            table = buckets(every, *args, **kwargs)
            reach = max(every[1:][table.diff() != 0].abs().tolist(), default=0) + 1
            tables[key] = table[every.abs() <= reach], reach
        table, reach = tables[key]
        return table[distances.clamp(-reach, reach) + reach]

    return look_up
