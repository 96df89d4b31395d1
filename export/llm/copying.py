"""The float32 copy of a model that export works on."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


def float32_copy(model: Any) -> Any:
    """The copy shares the model's float32 weights."""
    shared: dict[int, Any] = {id(weight): _as_float32(weight) for weight in model.parameters()}
    return copy.deepcopy(model, shared).cpu().float().eval()


def _as_float32(weight: nn.Parameter) -> Tensor:
    if type(weight) is not nn.Parameter:  # a quantized weight, which `.float()` changes in place
        return copy.deepcopy(weight)
    dtype = torch.float32 if weight.is_floating_point() else weight.dtype
    return nn.Parameter(weight.detach().to("cpu", dtype), requires_grad=False)
