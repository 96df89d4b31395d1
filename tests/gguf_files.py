"""Writes a transformers model as a GGUF file, as llama.cpp's converter would."""

import json
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

# Which of a block's 16-bit words are floats, and a size for those that gives weights of about 0.15.
_RANDOM = {"Q4_K": ([0, 1], [4e-4, 3e-3]), "Q5_K": ([0, 1], [2e-4, 3e-3]), "Q6_K": ([104], [1e-4])}
_NAMES = {"gemma3_text": "gemma3", "mixtral": "llama", "mistral": "llama", "olmo3": "olmo2"}
_NAMES |= {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"}
_NAMES |= {"gemma4_text": "gemma4", "granitemoehybrid": "granitehybrid", "ministral3": "mistral3"}
_PERMUTED = ("llama", "mistral3", "granite", "granitemoe", "granitehybrid", "smollm3")
_OFFSET = ("gemma", "gemma2", "gemma3", "qwen35", "qwen35moe")  # these add 1 to their norms
_KEPT_AS_FLOATS = r"gate_inp|\.conv\.|conv1d|ssm_(a|d|norm.weight)$"
_RENAMED = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "feed_forward.expert_bias": "exp_probs_b.bias",
}


def quantized(values, kind):
    """The bytes of an array in that type. The package cannot round to the K types, so those get
    random blocks, whatever the values."""
    if kind not in _RANDOM:
        return gguf.quantize(values, Type[kind])
    places, sizes = _RANDOM[kind]
    shape = *values.shape[:-1], values.shape[-1] // 256, gguf.GGML_QUANT_SIZES[Type[kind]][1]
    blocks = torch.randint(256, shape, dtype=torch.uint8).numpy()
    blocks.view(np.float16)[..., places] = (torch.rand(*shape[:-1], 1).numpy() + 0.5) * sizes
    return blocks.reshape(*shape[:-2], -1)


def write_gguf(path, model, type_of, tokenizer=None, pre="gpt-2", **metadata):
    """`type_of` gives a matrix's type by its name. The model's weights become what the file holds.
    In the keys of `metadata`, two underscores stand for a dot."""
    config = model.config
    name = _NAMES.get(config.model_type, config.model_type.replace("_", ""))
    writer = gguf.GGUFWriter(path, name)
    settings = _settings(config) | _delta_rule(config) | _mamba(config) | _gemma4(config)
    for key, value in (settings | metadata).items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else None
            key = f"{name}.{key.replace('__', '.')}"
            writer.add_key_value(key, value, kind or gguf.GGUFValueType.get_type(value))
    for key, weight in _tensors(model, name):
        rows = _order(key, len(weight), name, config)
        is_tiled = name.startswith("qwen35") and "ssm_out" in key
        place = (slice(None), _tiled(weight.shape[1], config)) if is_tiled else rows
        is_offset = name in _OFFSET and re.search(r"(?<!ssm_)norm\.", key)
        values = -weight[place].exp() if key.endswith("ssm_a") else weight[place] + bool(is_offset)
        is_matrix = weight.dim() > 1 and not re.search(_KEPT_AS_FLOATS, key)
        kind = type_of(key) if is_matrix else "F32"
        data = quantized(values.numpy(), kind)
        if is_matrix:
            weight[place] = torch.from_numpy(gguf.dequantize(data, Type[kind]))
        writer.add_tensor(key, data, raw_dtype=Type[kind])
    if config.rope_parameters.get("rope_type") == "llama3":
        size = _head_size(config)
        plain = config.rope_parameters["rope_theta"] ** (-torch.arange(0, size, 2) / size)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())
    if name == "gemma4":
        rotates = model.model.rotary_emb.full_attention_inv_freq > 0
        writer.add_tensor("rope_freqs.weight", torch.where(rotates, 1.0, 1e30).numpy())
    if tokenizer is not None:
        _add_tokenizer(writer, tokenizer, pre)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _order(key, count, name, config):
    """The rows of a tensor, in the file's order."""
    if name in _PERMUTED and re.search(r"attn_[qk]\.", key):
        return torch.arange(count).view(-1, 2, _head_size(config) // 2).mT.flatten()
    if name.startswith("qwen35") and re.search(r"ssm_(a|beta|dt|conv)|attn_(qkv|gate)", key):
        return _tiled(count, config)
    return torch.arange(count)


def _tiled(count, config):
    """The last value heads or their channels, with every key head's first one first."""
    heads, rows = config.linear_num_value_heads, torch.arange(count)
    width = 1 if count == heads else config.linear_value_head_dim
    values = rows[-heads * width :].view(config.linear_num_key_heads, -1, width)
    return torch.cat([rows[: -heads * width], values.transpose(0, 1).flatten()])


def _head_size(config):
    return config.to_dict().get("head_dim") or config.hidden_size // config.num_attention_heads


def _settings(config):
    get = config.to_dict().get
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    heads = get("num_key_value_heads") or config.num_attention_heads
    if config.model_type in ("lfm2", "lfm2_moe", "granitemoehybrid"):
        heads = [heads * (kind == "full_attention") for kind in config.layer_types]
    is_scaled = rope["rope_type"] in ("linear", "yarn")
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": get("intermediate_size"),
        "attention__head_count": config.num_attention_heads,
        "attention__head_count_kv": heads,
        "attention__key_length": _head_size(config),
        "attention__value_length": _head_size(config),
        "attention__layer_norm_rms_epsilon": get("rms_norm_eps") or get("norm_eps"),
        "attention__sliding_window": get("sliding_window"),
        "attention__scale": get("attention_multiplier"),
        "embedding_scale": get("embedding_multiplier"),
        "residual_scale": get("residual_multiplier"),
        "logit_scale": get("logits_scaling"),
        "attn_logit_softcapping": get("attn_logit_softcapping"),
        "final_logit_softcapping": get("final_logit_softcapping"),
        "rope__dimension_count": int(rope.get("partial_rotary_factor", 1) * _head_size(config)),
        "rope__freq_base": float(rope["rope_theta"]),
        "rope__scaling__type": rope["rope_type"] if is_scaled else None,
        "rope__scaling__factor": rope["factor"] if is_scaled else None,
        "rope__scaling__original_context_length": rope.get("original_max_position_embeddings"),
        "rope__scaling__yarn_log_multiplier": rope.get("mscale_all_dim"),
        "attention__temperature_scale": rope.get("llama_4_scaling_beta"),
        "leading_dense_block_count": get("num_dense_layers"),
        "expert_gating_func": 2 if config.model_type == "lfm2_moe" else None,
        "shortconv__l_cache": get("conv_L_cache"),
        "expert_count": get("num_local_experts") or get("num_experts"),
        "expert_used_count": get("num_experts_per_tok") or get("top_k_experts"),
        "expert_shared_feed_forward_length": get("shared_expert_intermediate_size"),
        "expert_feed_forward_length": get("moe_intermediate_size"),
    }


def _delta_rule(config):
    if not hasattr(config, "linear_num_value_heads"):
        return {}
    rope = config.rope_parameters
    return {
        "rope__dimension_sections": [*rope["mrope_section"], 0],
        "full_attention_interval": config.layer_types.index("full_attention") + 1,
        "ssm__conv_kernel": config.linear_conv_kernel_dim,
        "ssm__group_count": config.linear_num_key_heads,
        "ssm__state_size": config.linear_key_head_dim,
        "ssm__time_step_rank": config.linear_num_value_heads,
        "ssm__inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }


def _mamba(config):
    if config.model_type != "granitemoehybrid":
        return {}
    return {
        "rope__scaling__finetuned": config.position_embedding_type == "rope",
        "expert_shared_feed_forward_length": config.shared_intermediate_size,
        "ssm__conv_kernel": config.mamba_d_conv,
        "ssm__group_count": config.mamba_n_groups,
        "ssm__state_size": config.mamba_d_state,
        "ssm__time_step_rank": config.mamba_n_heads,
        "ssm__inner_size": config.mamba_expand * config.hidden_size,
    } | ({} if config.num_local_experts else {"expert_count": 0, "expert_used_count": 0})


def _gemma4(config):
    if config.model_type != "gemma4_text":
        return {}
    layers = [config.per_layer_config[n] for n in range(config.num_hidden_layers)]
    shared, width = config.num_kv_shared_layers, config.intermediate_size
    widths = [width] * (len(layers) - shared) + [2 * width] * shared
    sized = ("attention__key_length", "attention__value_length", "rope__dimension_count")
    return {
        **dict.fromkeys(sized, layers[-1].head_dim),
        **{f"{key}_swa": layers[0].head_dim for key in sized},
        "feed_forward_length": widths if config.use_double_wide_mlp else width,
        "attention__head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention__shared_kv_layers": shared,
        "attention__sliding_window_pattern": [x == "sliding_attention" for x in config.layer_types],
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "rope__freq_base_swa": config.rope_parameters["sliding_attention"]["rope_theta"],
    }


def _tensors(model, name):
    architecture = next(key for key, value in gguf.MODEL_ARCH_NAMES.items() if value == name)
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    buffers = [(key, x) for key, x in model.named_buffers() if key in model.state_dict()]
    shared = "_shexp" if getattr(model.config, "num_local_experts", 0) else ""
    for key, weight in [*model.named_parameters(), *buffers]:
        block = f"blk.{key.split('.')[2]}" if ".layers." in key else ""
        if (leaf := key.split(".", 3)[-1]) in _RENAMED:
            yield f"{block}.{_RENAMED[leaf]}", weight.data
        elif leaf == "shared_mlp.input_linear.weight":
            parts = (f"{block}.ffn_{part}{shared}.weight" for part in ("gate", "up"))
            yield from zip(parts, weight.data.chunk(2))
        elif leaf == "shared_mlp.output_linear.weight":
            yield f"{block}.ffn_down{shared}.weight", weight.data
        elif leaf in ("mamba.A_log", "mamba.D"):
            yield names.get_name(key), weight.data[:, None]
        elif leaf == "mamba.norm.weight":
            yield f"{block}.ssm_norm.weight", weight.data.view(model.config.mamba_n_groups, -1)
        elif key.endswith("experts.gate_up_proj") and name == "gemma4":
            yield f"{block}.ffn_gate_up_exps.weight", weight.data
        elif key.endswith("experts.gate_up_proj"):
            parts = (f"{block}.ffn_{part}_exps.weight" for part in ("gate", "up"))
            yield from zip(parts, weight.data.chunk(2, 1))
        elif key.endswith("experts.down_proj"):
            yield f"{block}.ffn_down_exps.weight", weight.data
        elif key.endswith((".gate.weight", ".router.weight")):
            yield f"{block}.ffn_gate_inp.weight", weight.data
        else:
            key = key.replace("dt_bias", "dt_proj.bias")
            yield names.get_name(key, (".weight", ".bias")), weight.data.squeeze()


def _add_tokenizer(writer, tokenizer, pre):
    """For a byte-level BPE, or Gemma 4's."""
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds = {n: 3 if token.special else 4 for n, token in tokenizer.added_tokens_decoder.items()}
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    if pre == "gemma4":
        kinds |= {n: 6 for n, token in enumerate(tokens) if re.fullmatch("<0x..>", token)}
        writer.add_tokenizer_model("gemma4")
        writer.add_token_scores([-1000.0] * len(tokens))
        writer.add_add_space_prefix(False)
        writer.add_add_bos_token(False)  # as in the first files
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.get(n, 1) for n in range(len(tokens))])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    for name in ("bos", "eos"):
        if (token := getattr(tokenizer, f"{name}_token_id")) is not None:
            getattr(writer, f"add_{name}_token_id")(token)
    if isinstance(named := tokenizer.chat_template, dict):
        writer.add_chat_template([{"name": name, "template": x} for name, x in named.items()])
    elif tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
