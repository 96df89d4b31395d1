"""Forms of torch's calls whose backward ops the GPU has. Torch still derives every gradient."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.export._trace import _ignore_backend_decomps
from torch.nn import attention, functional

from delegate.export.names import aten
from delegate.export.torch_compat.forms import Forms
from delegate.export.torch_compat.patches import Patch, patched
from delegate.schema.errors import UnsupportedError


def _view(x: Tensor, *args: Any, **named: Any) -> Tensor:
    """Written-out attention has other strides than the fused kernel that the model was run with."""
    try:
        return x.view(*args, **named)
    except (RuntimeError, ValueError):
        return x.reshape(*args, **named)


def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


def _pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    if mode != "replicate":
        return functional.pad(input, pad, mode, value)
    return decomposition_table[getattr(aten, f"replication_pad{len(pad) // 2}d").default](
        input, pad
    )


def _interpolate(input: Tensor, size: Any = None, scale_factor: Any = None, **named: Any) -> Tensor:
    sizes, factors = (
        x if isinstance(x, Sequence) else [x] * (input.dim() - 2) for x in (size, scale_factor)
    )
    if named.get("antialias"):
        return _resized_by_products(input, sizes, factors, named)
    # For other factors, torch's float32 positions may round to another neighbour.
    if named.get("mode", "nearest") == "nearest" and all(n in (1, 2, 4, 8) for n in factors):
        return _repeated(input, factors)
    return functional.interpolate(input, size, scale_factor, **named)


def _resized_by_products(x: Tensor, sizes: Any, factors: Any, options: Any) -> Tensor:
    """Resizing an identity matrix along one axis gives that axis's weights."""
    for dim, size, factor in zip((2, 3), sizes, factors):
        identity = torch.eye(x.shape[dim], dtype=x.dtype, device=x.device)[None, None]
        target = ((x.shape[dim], size), None) if factor is None else (None, (1, factor))
        weights = functional.interpolate(identity, *target, **options)[0, 0]
        x = (x.transpose(dim, 3) @ weights).transpose(dim, 3)
    return x


def _repeated(x: Tensor, factors: Any) -> Tensor:
    """A broadcast has a sum as its gradient, where torch's gather has a scatter."""
    for dim, factor in enumerate(factors, 2):
        shape = (*x.shape[: dim + 1], int(factor), *x.shape[dim + 1 :])
        x = x.unsqueeze(dim + 1).expand(shape).flatten(dim, dim + 1)
    return x


def _grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    if mode == "bilinear" and padding_mode != "reflection":
        return _sampled_linearly(input, grid, padding_mode, bool(align_corners))
    if input.dim() != 4:
        return functional.grid_sample(input, grid, mode, padding_mode, align_corners)
    kind = ("bilinear", "nearest", "bicubic").index(mode)
    padding = ("zeros", "border", "reflection").index(padding_mode)
    rule = decomposition_table[aten.grid_sampler_2d.default]
    return rule(input, grid, kind, padding, bool(align_corners))


def _sampled_linearly(
    input: Tensor, grid: Tensor, padding_mode: str, align_corners: bool
) -> Tensor:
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


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


def _embedding(input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """A dense gradient gives the update that a sparse one does."""
    return functional.embedding(input, weight, **options | {"sparse": False})


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    **options: Any,
) -> Tensor:
    if options.get("scale_grad_by_freq"):
        raise UnsupportedError("an EmbeddingBag with scale_grad_by_freq cannot be trained")
    words = input.flatten()
    rows = _embedding(words, weight, **options)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(-1, 1)
    places = torch.arange(words.shape[0], device=words.device)
    if offsets is None or input.dim() == 2:
        count, bags = input.shape[0], places // input.shape[1]
    else:
        count = offsets.shape[0] - include_last_offset
        bags = torch.searchsorted(offsets.long(), places, right=True) - 1
    if options.get("padding_idx") is not None:  # padding goes to a spare bag
        bags = bags.masked_fill(words == options["padding_idx"] % weight.shape[0], count)
    empty, kind = rows.new_zeros(count + 1, rows.shape[1]), "amax" if mode == "max" else mode
    if mode == "max":  # torch's gradient counts the start among equal maxima
        empty = empty.index_fill(0, bags, -math.inf)
    index = bags.unsqueeze(1).expand_as(rows)
    return empty.scatter_reduce(0, index, rows, kind, include_self=False)[:count]


_FORMS: dict[Any, Callable[..., Any]] = {
    functional.embedding: _embedding,
    functional.embedding_bag: _embedding_bag,
    functional.grid_sample: _grid_sample,
    functional.interpolate: _interpolate,
    functional.pad: _pad,
    torch._weight_norm: _weight_norm,
    torch.cdist: _cdist,
}


def _any_requires_grad(arguments: list[Any]) -> bool:
    return any(isinstance(x, Tensor) and x.requires_grad for x in arguments)


# Checkpointing would run a block again, and its dropout would then draw other numbers.
_NO_CHECKPOINTS = (
    Patch(
        "torch.utils.checkpoint",
        "_checkpoint_without_reentrant_generator",
        lambda _: lambda *args, **named: iter([None]),
    ),
    Patch(
        "torch.utils.checkpoint:CheckpointFunction",
        "apply",
        lambda _: lambda block, preserves_seed, *args: block(*args),
    ),
)


@contextlib.contextmanager
def differentiable_forms() -> Iterator[None]:
    with (
        patched(_NO_CHECKPOINTS),
        _ignore_backend_decomps(),
        attention.sdpa_kernel(attention.SDPBackend.MATH),  # the fused backward has no decomposition
        Forms(lambda _: True, {Tensor.view: _view}),
        Forms(_any_requires_grad, _FORMS),
    ):
        yield
