"""Granite 4's hybrids of Mamba 2 and attention, with or without experts."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear, silu

from delegate.export.gguf.file import Stored
from delegate.export.gguf.settings import Settings, common, experts


def settings(get: Settings) -> dict[str, Any]:
    heads = get.each("attention.head_count_kv")  # a Mamba layer has none
    is_mixture = bool(get("expert_count", 0))
    if is_mixture and not get.has("blk.0.ffn_up_shexp.weight"):
        raise get.unsupported("a mixture without a shared expert")
    get("expert_used_count", 0)
    return (experts(get) if is_mixture else {"num_local_experts": 0}) | {
        "layer_types": ["full_attention" if count else "linear_attention" for count in heads],
        "num_key_value_heads": max(heads),
        "shared_intermediate_size": get.shape(f"blk.0.ffn_up{'_shexp' * is_mixture}.weight")[0],
        # For Granite, this key means rotation at all.
        "position_embedding_type": "rope" if get("rope.scaling.finetuned", True) else "nope",
        "attention_bias": any(get.has(f"blk.{layer}.attn_q.bias") for layer in range(len(heads))),
        "attention_multiplier": get("attention.scale", 0) or common(get)["head_dim"] ** -0.5,
        "embedding_multiplier": get("embedding_scale", 0) or 1.0,
        "residual_multiplier": get("residual_scale", 0) or 1.0,
        "logits_scaling": get("logit_scale", 0) or 1.0,
        "mamba_expand": get("ssm.inner_size") // get("embedding_length"),
        "mamba_n_heads": get("ssm.time_step_rank"),
        "mamba_n_groups": get("ssm.group_count"),
        "mamba_d_state": get("ssm.state_size"),
        "mamba_d_conv": get("ssm.conv_kernel"),
    }


def restored(name: str, stored: Stored) -> Tensor | None:
    """The weight as transformers has it, or None if the converter has not changed it."""
    if name.endswith(".ssm_a"):
        return stored.weight().neg().log()
    return stored.weight().clone().flatten() if name.endswith(".ssm_norm.weight") else None


class SplitMlp(nn.Module):
    """transformers joins the gate and up matrices, which would take them out of their blocks."""

    def __init__(self, gate: Tensor, up: Tensor, down: nn.Module) -> None:
        super().__init__()
        self.gate, self.up = (nn.Parameter(weight, requires_grad=False) for weight in (gate, up))
        self.down = down

    def forward(self, x: Tensor) -> Tensor:
        return self.down(silu(linear(x, self.gate)) * linear(x, self.up))
