"""The torch ops that stand for a mixture's products and its routing while a model is traced."""

import torch
from torch import Tensor

from delegate.export.lazy import BY_ROWS, matrix_of

_OPS = torch.library.Library("delegate_layers", "DEF")
_OPS.define("linear_experts(Tensor x, Tensor weight, Tensor ids, bool summed) -> Tensor")
LINEAR_EXPERTS = torch.ops.delegate_layers.linear_experts.default


@torch.library.register_fake("delegate_layers::linear_experts")
def _result(x: Tensor, weight: Tensor, ids: Tensor, summed: bool) -> Tensor:
    return x.new_empty((*ids.shape[: 1 if summed else 2], weight.shape[1]))


def _linear_experts(x: Tensor, weight: Tensor, ids: Tensor, summed: bool) -> Tensor:
    """As `delegate.linear_experts`, on float weights, of which it reads one expert at a time."""
    pairs = x[:, None].expand(*ids.shape, -1) if x.dim() == 2 else x
    y = x.new_empty((*ids.shape, weight.shape[1]))
    for expert in ids.unique().tolist():
        y[ids == expert] = pairs[ids == expert] @ matrix_of(weight, expert).t()
    return y.sum(1) if summed else y


_OPS.impl("linear_experts", _linear_experts, "CPU")
BY_ROWS[LINEAR_EXPERTS] = BY_ROWS[LINEAR_EXPERTS.overloadpacket] = _linear_experts
