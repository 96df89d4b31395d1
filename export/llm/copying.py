"""The float32 copy of a model that export works on."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from delegate.export.lazy import LazyWeight, written_by
from delegate.export.memory import storage_key
from delegate.schema.errors import UnsupportedError


class ReadOnlyWeights(TorchDispatchMode):
    """Around a run of a copy, whose writes to its weights would change the caller's model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._shared = {storage_key(x) for x in model.parameters() if type(x) is nn.Parameter}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in written_by(func, args, kwargs or {}):
            if isinstance(x, LazyWeight) or storage_key(x) in self._shared:
                raise UnsupportedError("it writes to its weights when it runs")
        return func(*args, **kwargs or {})


def float32_copy(model: Any) -> Any:
    """The copy shares the model's float32 weights, and those that are read lazily."""
    return _copy(model, _as_float32)


def lazy_copy(model: Any) -> Any:
    """As `float32_copy`, but matrices of other types, or on a GPU, are converted on use."""

    def convert(weight: nn.Parameter) -> Tensor:
        is_matrix = type(weight) is nn.Parameter and weight.is_floating_point() and weight.dim() > 1
        if not is_matrix or (weight.dtype == torch.float32 and weight.is_cpu):
            return _as_float32(weight)
        return nn.Parameter(LazyWeight.of(weight), requires_grad=False)

    return _copy(model, convert)


def _copy(model: Any, convert: Callable[[nn.Parameter], Tensor]) -> Any:
    shared: dict[int, Any] = {id(weight): convert(weight) for weight in model.parameters()}
    return copy.deepcopy(model, shared).cpu().float().eval()


def _as_float32(weight: nn.Parameter) -> Tensor:
    if isinstance(weight, LazyWeight):
        return nn.Parameter(LazyWeight.of(weight), requires_grad=False)
    if type(weight) is not nn.Parameter:  # a quantized weight, which `.float()` changes in place
        return copy.deepcopy(weight)
    dtype = torch.float32 if weight.is_floating_point() else weight.dtype
    return nn.Parameter(weight.detach().to("cpu", dtype), requires_grad=False)
