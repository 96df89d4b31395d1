"""Gemma 4, whose sliding and global layers have heads of different sizes and counts."""

from typing import Any

from delegate.export.gguf.settings import Settings, sliding_layers

_SLIDING, _GLOBAL = "sliding_attention", "full_attention"


def settings(get: Settings) -> dict[str, Any]:
    layers, head_size = sliding_layers(get, 6, 10000.0), get("attention.key_length_swa")
    kinds, shared = layers["layer_types"], get("attention.shared_kv_layers", 0)
    own = len(kinds) - shared  # how many layers have a cache
    get("attention.value_length_swa", None)  # the tensors' shapes say it as well
    get.shape("rope_freqs.weight")  # it stops most frequencies of the global layers
    if get("rope.dimension_count_swa", head_size) != head_size:
        raise get.unsupported("sliding layers that rotate only part of each head")
    if kinds[-1] != _GLOBAL:  # transformers would make it global
        raise get.unsupported("a last layer that slides")
    if shared and kinds[:own][-2:] != [_SLIDING, _GLOBAL]:  # llama.cpp would share other caches
        raise get.unsupported("shared caches that are not those of a sliding, then a global layer")

    heads, widths = get.each("attention.head_count_kv"), get.each("feed_forward_length")
    heads_of = dict(zip(kinds, heads))
    if heads != [heads_of[kind] for kind in kinds]:
        raise get.unsupported("different head counts in layers of one kind")
    is_doubled = len(set(widths)) > 1
    if is_doubled and widths != [widths[0]] * own + [2 * widths[0]] * shared:
        raise get.unsupported("MLPs of different widths")
    return (layers | _mixture(get)) | {
        "sliding_window": get("attention.sliding_window"),
        "head_dim": head_size,
        "global_head_dim": get("attention.key_length"),
        "num_key_value_heads": heads_of.get(_SLIDING, heads[-1]),
        "num_global_key_value_heads": heads[-1],
        "attention_k_eq_v": not get.has(f"blk.{kinds.index(_GLOBAL)}.attn_v.weight"),
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": is_doubled,
        "hidden_size_per_layer_input": get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": get.shape("token_embd.weight")[0],
        "final_logit_softcapping": get("final_logit_softcapping", None) or None,
    }


def _mixture(get: Settings) -> dict[str, Any]:
    if not get("expert_count", 0):
        return {}
    return {
        "enable_moe_block": True,
        "num_experts": get("expert_count"),
        "top_k_experts": get("expert_used_count"),
        "moe_intermediate_size": get.shape("blk.0.ffn_down_exps.weight")[-1],
    }


def unused_tensors(config: Any) -> list[str]:
    """How their names start. Files may keep K and V for the layers that read another's cache."""
    layers = config.num_hidden_layers
    sharing = range(layers - getattr(config, "num_kv_shared_layers", 0), layers)
    return [f"blk.{layer}.attn_{part}." for layer in sharing for part in ("k", "k_norm", "v")]
