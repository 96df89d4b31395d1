"""Equivalents in plain ops of the calls whose backward pass has no kernel or decomposition."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


def _grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    if mode != "bilinear" or padding_mode == "reflection":
        return functional.grid_sample(input, grid, mode, padding_mode, align_corners)
    axes = []  # for each dim, its two neighbours: their index, their weight and the dim's size
    for size, point in zip(input.shape[2:], grid.flatten(1, -2).flip(-1).unbind(-1)):
        point = (point + 1) / 2 * (size - 1) if align_corners else ((point + 1) * size - 1) / 2
        if padding_mode == "border":  # with no gradient on the border itself, as in torch
            is_inside = (point > 0) & (point < size - 1)
            point = torch.where(is_inside, point, point.detach().clamp(0, size - 1))
        low = point.detach().floor()
        axes.append([(low, 1 - (point - low), size), (low + 1, point - low, size)])

    pixels, terms = input.flatten(2), []
    for corner in itertools.product(*axes):
        index: Any = 0
        for place, _, size in corner:
            index = index * size + place.long().clamp(0, size - 1)
        weight: Any = math.prod(share * (at >= 0) * (at < size) for at, share, size in corner)
        terms.append(
            pixels.gather(2, index[:, None].expand(-1, input.shape[1], -1)) * weight[:, None]
        )
    return sum(terms[1:], terms[0]).unflatten(2, grid.shape[1:-1])


DIFFERENTIABLE_FORMS: dict[Any, Callable[..., Any]] = {
    torch.cdist: _cdist,
    functional.grid_sample: _grid_sample,
}
