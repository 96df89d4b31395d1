"""Mixtures of experts in a form that can be quantized, and in which a token reads only its own."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

from delegate.export.lazy import LazyWeight
from delegate.ops.kernels.matmul.experts import MOST_EXPERTS


class StackedLinear(nn.Module):
    """One linear layer for each expert."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)  # [experts, outputs, inputs]

    def forward(self, x: Tensor, ids: Tensor, summed: bool = False) -> Tensor:
        return torch.ops.delegate_layers.linear_experts(x, self.weight, ids, summed)


class QuantizableExperts(nn.Module):
    """Stands in for a module with transformers' experts interface, and takes its matrices."""

    def __init__(self, experts: Any, matrices: dict[str, Tensor]) -> None:
        super().__init__()
        for name in {"gate_up_proj", "up_proj", "down_proj"} & experts._parameters.keys():
            delattr(experts, name)
        self.rest = experts  # its activation, biases and norm
        self.matrices = nn.ModuleDict({name: StackedLinear(w) for name, w in matrices.items()})

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        rest, ids, shares = self.rest, top_k_index.long(), top_k_weights[..., None]
        hidden, down = self.activations(hidden_states, ids), self.matrices["down"]
        bias = rest.down_proj_bias[ids] if rest.has_bias else None
        if getattr(rest, "has_post_expert_norm", False):
            y = down(hidden, ids) if bias is None else down(hidden, ids) + bias
            y = rest._apply_post_expert_norm(y.flatten(0, 1), ids.flatten()).view(y.shape)
            return (y * shares).sum(1)
        y = down(hidden * shares, ids, summed=True)
        # A sum of slices is pointwise, and so goes into the product's epilogue.
        for j in () if bias is None else range(ids.shape[1]):
            y = y + rest.down_proj_bias[ids[:, j]] * shares[:, j]
        return y

    def activations(self, x: Tensor, ids: Tensor) -> Tensor:
        """[tokens, k, the experts' width]"""
        rest, up = self.rest, self.matrices["up"](x, ids)
        if "gate" in self.matrices:
            return rest.act_fn(self.matrices["gate"](x, ids)) * up
        if rest.has_bias:
            up = up + (rest.gate_up_proj_bias if rest.has_gate else rest.up_proj_bias)[ids]
        activation = rest._apply_gate if rest.has_gate else rest.act_fn
        return activation(up.flatten(0, 1)).unflatten(0, ids.shape)


class Llama4Experts(nn.Module):
    """Llama 4's block, which as written multiplies every token by every expert, mostly times 0."""

    def __init__(self, block: Any, matrices: dict[str, Tensor]) -> None:
        super().__init__()
        self.router, self.shared_expert = block.router, block.shared_expert
        self.experts = QuantizableExperts(block.experts, matrices)

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.flatten(0, -2)
        logits = nn.functional.linear(x, self.router.weight)
        scores, ids = torch.topk(logits, self.router.top_k)
        hidden = self.experts.activations(x[:, None] * scores.sigmoid()[..., None], ids)
        return self.shared_expert(x) + self.experts.matrices["down"](hidden, ids, True), logits


def make_experts_quantizable(model: nn.Module, may_round: bool) -> None:
    """Replaces the modules in `model`. Without `may_round`, only those quantized already."""
    for name, module in list(model.named_modules()):
        kind: Any = QuantizableExperts
        if type(module) is Llama4TextMoe:
            kind, matrices = Llama4Experts, _matrices(module.experts, True, splits=True)
        elif hasattr(module, "is_transposed") and hasattr(module, "_apply_gate"):
            is_plain = module._apply_gate.__name__ == "_default_apply_gate" and not module.has_bias
            matrices = _matrices(module, module.is_transposed, is_plain)
        else:
            continue
        if matrices and (may_round or all(w.source.blocks for w in matrices.values())):
            model.set_submodule(name, kind(module, matrices))


def _matrices(experts: Any, is_transposed: bool, splits: bool) -> dict[str, Any]:
    """As [experts, outputs, inputs]. A plain gate is split off, to be fused as a dense layer's."""
    has_gate = hasattr(experts, "gate_up_proj")
    stored: list[Any] = [
        getattr(experts, name, None) for name in ("gate_" * has_gate + "up_proj", "down_proj")
    ]
    if not all(isinstance(w, nn.Parameter) and w.dim() == 3 for w in stored):
        return {}
    if not all(type(w) in (nn.Parameter, LazyWeight) and len(w) <= MOST_EXPERTS for w in stored):
        return {}
    up, down = (LazyWeight.of(w).mT if is_transposed else LazyWeight.of(w) for w in stored)
    if has_gate and splits:
        return dict(zip(("gate", "up", "down"), (*up.chunk(2, 1), down)))
    return {"up": up, "down": down}
