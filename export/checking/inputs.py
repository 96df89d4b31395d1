"""Makes inputs like the example, at other sizes and with other values."""

import enum
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from delegate.export.checking.sizes import Point, evaluate
from delegate.export.memory import is_expanded, strided_copy
from delegate.selftest.distance import MASK_MAGNITUDE


class Values(enum.Enum):
    """An example of zeros or ones hides differences, but other values may be invalid."""

    NOISE = enum.auto()  # floats are random, at the example's scale
    OPPOSITE = enum.auto()  # that noise negated, so that a single element takes both signs
    EXAMPLE = enum.auto()
    ZERO_INDICES = enum.auto()  # the example, with integers that are valid indices at any size
    SAFE = enum.auto()  # for a graph that must never get a value that may be invalid


def traced_inputs(program: ExportedProgram) -> dict[str, Any]:
    """The fake tensor, symbol or constant of each input, by its placeholder's name."""
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    return {
        node.name: getattr(spec.arg, "value", node.meta.get("val"))
        for node, spec in pairs
        if spec.kind == InputKind.USER_INPUT
    }


class Inputs:
    def __init__(self, program: ExportedProgram, example_sizes: Point) -> None:
        self._traced, self._example_sizes = traced_inputs(program), example_sizes
        if program.example_inputs is None:
            self.example = [self._made_up(traced) for traced in self._traced.values()]
        else:
            args, kwargs = program.example_inputs
            names = program.call_spec.in_spec.child(1).context
            self.example = pytree.tree_leaves((args, [kwargs[name] for name in names]))

    def make(self, point: Point, values: Values, call: int = 0) -> list[Any]:
        """The flat inputs of one of several consecutive calls."""
        generator = torch.Generator().manual_seed(call)
        inputs = []
        for (name, traced), example in zip(self._traced.items(), self.example, strict=True):
            if not isinstance(example, Tensor):
                inputs.append(_size(traced, point) if isinstance(traced, torch.SymInt) else example)
                continue
            x = _resized(example, [_size(size, point) for size in traced.shape])
            if x.is_floating_point() or x.is_complex():
                inputs.append(_replaced(x, _floats(x, values, generator)))
            elif values in (Values.ZERO_INDICES, Values.SAFE):
                is_mask = "mask" in name or x.dtype == torch.bool  # zeros may be an invalid mask
                is_valid = is_mask or (values is Values.SAFE and point == self._example_sizes)
                inputs.append(x if is_valid else _replaced(x, torch.zeros_like(x)))
            else:
                inputs.append(_replaced(x, _integers(x, values, call)))
        return inputs

    def _made_up(self, traced: Any) -> Any:
        if not isinstance(traced, Tensor):
            return traced
        shape = [_size(size, self._example_sizes) for size in traced.shape]
        return torch.zeros(shape, dtype=traced.dtype, device=traced.device)


def nudged(inputs: list[Any]) -> Iterator[Any]:
    """The inputs, with each float moved by about a rounding error."""
    generator = torch.Generator().manual_seed(0)
    for x in inputs:
        if isinstance(x, Tensor) and x.is_floating_point():
            noise = torch.randn(x.shape, generator=generator).to(x) * torch.finfo(x.dtype).eps
            x = _replaced(x, torch.where(x.abs() < torch.finfo(x.dtype).max / 2, x + x * noise, x))
        yield x


def _size(size: int | torch.SymInt, point: Point) -> int:
    return size if isinstance(size, int) else int(evaluate(size.node.expr, point))


def _resized(example: Tensor, shape: list[int]) -> Tensor:
    """Cropped or tiled, with its dims in the same order in memory."""
    x = example.detach()
    if list(x.shape) == shape:
        return x
    for dim, size in enumerate(shape):
        x = x.index_select(dim, torch.arange(size, device=x.device) % x.shape[dim])
    return torch.empty_permuted(shape, example.dim_order(), dtype=x.dtype, device=x.device).copy_(x)


def _replaced(x: Tensor, values: Tensor) -> Tensor:
    """`values` with the strides of `x`, where those hold each element once."""
    if values is x or is_expanded(x):
        return x
    return strided_copy(x).copy_(values)


def _floats(x: Tensor, values: Values, generator: torch.Generator) -> Tensor:
    if values in (Values.EXAMPLE, Values.ZERO_INDICES) or not x.numel():
        return x
    if values is Values.SAFE:  # a fraction is valid as a probability, a scale or an index
        fractions = torch.rand(x.shape, generator=generator).to(x) / 2 + 0.25
        return fractions if (x == 0).all() or (x == 1).all() else x
    magnitudes = x.abs().float()
    is_mask = ~(magnitudes < min(MASK_MAGNITUDE, torch.finfo(x.dtype).max))
    scale = magnitudes.masked_fill(is_mask, 0).mean().item() or 1.0
    noise = torch.randn(x.shape, generator=generator) * (
        scale if values is Values.NOISE else -scale
    )
    return torch.where(is_mask, x, noise.to(x))


def _integers(x: Tensor, values: Values, call: int) -> Tensor:
    """Consecutive calls get different ones, from the example's range if it has one."""
    if values is Values.EXAMPLE or (values is Values.NOISE and not call):
        return x
    if not x.any():
        return x if call % 2 else torch.ones_like(x)
    return (x.roll(call) // (1 + call % 2)).to(x.dtype) if call else x
