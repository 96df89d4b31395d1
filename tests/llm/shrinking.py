"""Makes a tiny random model of any causal family from its defaults, keeping each kind of layer."""

import dataclasses
import re

import torch
import transformers as hf
from families import CONTEXT, VOCABULARY

_MOST_LAYERS = 4
_MOST_WEIGHTS = 8_000_000
# The first pattern that matches the name of an integer field gives its value.
_SIZES = {
    r"(?!make).*vocab(_size.*)?": VOCABULARY,
    r"hidden_size|d_model|n_embd|emb_dim|embedding_dim|word_embed_proj_dim|lru_width": 64,
    r"(moe|shared|.*expert).*(intermediate|hidden)_size": 32,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_inner|dff|dim_ff|feed_forward_size": 96,
    r".*key_value_heads|(num_)?kv_n?_?heads|linear_num_key_heads": 2,
    r"mamba_(n|num)_heads": 8,
    r".*attention_heads|n_head|.*num_(value_)?heads|.*n_heads|n_mamba_heads|heads_per_ngram": 4,
    r"qk_rope_head_dim|rotary_dim": 8,
    r"qk_head_dim": 24,
    r".*head_(dim|size)|.*d_head|dim_head|kv_channels|.*(d_state|state_size)": 16,
    r"mamba_d_ssm": 128,
    r".*_rank|.*lowrank|.*embed(ding)?_(size|dim)|hidden_size_per_layer_input|prompt_mid_dim": 32,
    r"num_experts_per_tok|moe_k|moe_top_?k|top_k_experts|n_groups?|o_groups": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"topk_group": 1,
    r"sliding_window(_size)?|.*window_size|attention_chunk_size|local_attention|floor_scale": 6,
    r"(mamba_)?chunk_size|block_size|block_multiple_of": 8,
    r"index_topk|indexer_budget": CONTEXT,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r"n_(input|output|recurrent)_layers|num_layers_per_stack|(num_)?(en|de)coder_layers": 2,
}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_blocks")
_FIXED = {"initializer_range": 0.2, "init_std": 0.2, "is_decoder": True}
_FIXED |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "forced_eos_token_id": None}
_MAMBA = ["linear_attention", "full_attention"]
_SHARED = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
_SHARED |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_SECTIONS = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 2]}
# What the patterns cannot tell, by the config's `model_type`.
SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "falcon_h1": {"mamba_n_groups": 2},
    "granitemoehybrid": {"layer_types": _MAMBA},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _SECTIONS}},
    "dots3_note_text": {"per_layer_config": None, "head_dim": 24},
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None, "num_key_value_heads": 1},
    "minimax_m3_vl_text": {"layer_types": ["indexed_attention"] * 2, "index_n_heads": 2},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": CONTEXT, "indexer_compress_ratio": 4},
    "dbrx": {"d_model": 64, "attn_config": {"kv_n_heads": 2, "rope_theta": 100.0, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "doge": {"keep_window_size": CONTEXT},
    "dory": {"num_hidden_layers": 6, "layer_types": None},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "hrm_text": {"num_layers_per_stack": None, "num_hidden_layers": 1, "L_cycles": 1},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "longcat_flash": {"head_dim": 8, "num_layers": 2, "num_hidden_layers": 4},
    "ministral": {"head_dim": 16},
    "moshi": {"sliding_window": CONTEXT},  # past it, `generate` and `forward` disagree
    "nemotron": {"num_key_value_heads": 2},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", *["hybrid"] * 2]},
    "gemma3n_text": _SHARED,
    "gemma4_text": _SHARED,
    "gemma4_unified_text": _SHARED,
}
_MIXTURE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
_SCALED = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "llama_4_scaling_beta": 0.5}
# Settings that published models have, and their family's defaults lack.
VARIANTS = {
    "falcon/alibi": {"alibi": True, "multi_query": False, "num_kv_heads": 4},
    "falcon_h1/norm": {"mamba_rms_norm": True, "ssm_multipliers": [0.5, 2.0, 0.7, 1.5, 0.8]},
    "gemma4_text/dense": {"use_double_wide_mlp": True, "final_logit_softcapping": 5.0},
    "gemma4_text/mixture": _MIXTURE
    | {"moe_intermediate_size": 32, "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"use_bidirectional_attention": "vision"},
    "granitemoehybrid/dense": {"num_local_experts": 0, "position_embedding_type": "rope"}
    | {"mamba_n_groups": 2, "mamba_proj_bias": True, "residual_multiplier": 0.5},
    "ministral3/scaled": {"rope_parameters": _SCALED | {"original_max_position_embeddings": 8}},
    "zamba2/adapters": {"use_shared_attention_adapter": True, "use_mem_rope": True}
    | {"num_key_value_heads": 4},
}


def tiny_model(name, **changes):
    """Its weights are drawn anew, since the stock ones leave some layers almost without effect."""
    kind = name.partition("/")[0]
    config = _shrunk(hf.AutoConfig.for_model(kind), VARIANTS.get(name, {}) | changes)
    with torch.device("meta"):
        count = hf.AutoModelForCausalLM.from_config(config).num_parameters()
    assert count <= _MOST_WEIGHTS, f"it still has {count} weights"
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, weight in model.named_parameters():
        if re.search("A_log|dt_(proj.)?bias", name):  # so that a state lasts for several tokens
            weight.data.normal_(-1.0, 0.5)
        elif weight.dim() > 1:
            weight.data.normal_(0, 0.5 if "conv" in name and weight.dim() == 3 else 0.15)
        elif weight.is_floating_point():
            weight.data += 0.2 * torch.randn_like(weight)
    return model


def _shrunk(default, changes):
    given = {field.name: vars(default).get(field.name) for field in dataclasses.fields(default)}
    settings = _layers(given)
    for name, value in given.items():
        size = next((n for pattern, n in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if size is not None and type(value) is int and value > size:
            settings[name] = size
        elif size is not None and isinstance(settings.get(name), list):
            settings[name] = [size] * len(settings[name])
    settings |= {name: value for name, value in _FIXED.items() if name in given}
    if given.get("kv_lora_rank"):  # latent attention has a key for each head
        settings["num_key_value_heads"] = 4
    for name in default.sub_configs:
        part = getattr(default, name, None)
        if isinstance(part, hf.PreTrainedConfig):
            settings[name] = _shrunk(part, changes if name == "text_config" else {})
    own = {} if "text_config" in settings else changes
    return type(default)(**settings | SPECIAL.get(default.model_type, {}) | own)


def _layers(given):
    """The depth, and each list with an entry for every layer, cut to the first of each kind."""
    depths = {name: given[name] for name in _DEPTHS if type(given.get(name)) is int}
    depth = next(iter(depths.values()), len(given.get("layers_block_type") or ()))
    lists = {name: x for name, x in given.items() if isinstance(x, list) and len(x) == depth > 0}
    kinds = [repr(kind) for kind in zip(*(x for x in lists.values() if len(set(map(str, x))) < 6))]
    kept = sorted({kinds.index(kind) for kind in kinds})[:_MOST_LAYERS]
    kept = kept if len(kept) > 1 else [0, min(1, depth - 1)]
    return dict.fromkeys(depths, len(kept)) | {n: [x[i] for i in kept] for n, x in lists.items()}
