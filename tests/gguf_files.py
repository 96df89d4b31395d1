"""Writes a transformers model as a GGUF file, as llama.cpp's converter would."""

import json
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

# Which of a block's 16-bit words are floats, and a size for those that gives weights of about 0.15.
_RANDOM = {"Q4_K": ([0, 1], [4e-4, 3e-3]), "Q5_K": ([0, 1], [2e-4, 3e-3]), "Q6_K": ([104], [1e-4])}
_NAMES = {"gemma3_text": "gemma3", "mixtral": "llama", "mistral": "llama"}
_PERMUTED = ("llama", "granite", "granitemoe", "smollm3")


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
    for key, value in (_settings(config) | metadata).items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else None
            key = f"{name}.{key.replace('__', '.')}"
            writer.add_key_value(key, value, kind or gguf.GGUFValueType.get_type(value))
    for key, weight in _tensors(model, name):
        rows = torch.arange(len(weight))
        if name in _PERMUTED and re.search(r"attn_[qk]\.", key):
            rows = rows.view(-1, 2, _head_size(config) // 2).mT.flatten()
        offset = float(name.startswith("gemma") and key.endswith("norm.weight"))
        is_matrix = weight.dim() > 1 and not re.search(r"gate_inp|\.conv\.", key)
        kind = type_of(key) if is_matrix else "F32"
        data = quantized((weight[rows] + offset).numpy(), kind)
        weight[rows] = torch.from_numpy(gguf.dequantize(data, Type[kind])) - offset
        writer.add_tensor(key, data, raw_dtype=Type[kind])
    if config.rope_parameters.get("rope_type") == "llama3":
        size = _head_size(config)
        plain = config.rope_parameters["rope_theta"] ** (-torch.arange(0, size, 2) / size)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())
    if tokenizer is not None:
        _add_tokenizer(writer, tokenizer, pre)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _head_size(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _settings(config):
    get = config.to_dict().get
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    heads = config.num_key_value_heads
    if config.model_type == "lfm2":
        heads = [heads * (kind != "conv") for kind in config.layer_types]
    is_scaled = rope["rope_type"] in ("linear", "yarn")
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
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
        "rope__freq_base": float(rope["rope_theta"]),
        "rope__scaling__type": rope["rope_type"] if is_scaled else None,
        "rope__scaling__factor": rope["factor"] if is_scaled else None,
        "rope__scaling__original_context_length": rope.get("original_max_position_embeddings"),
        "shortconv__l_cache": get("conv_L_cache"),
        "expert_count": get("num_local_experts") or get("num_experts"),
        "expert_used_count": get("num_experts_per_tok"),
        "expert_feed_forward_length": get("moe_intermediate_size"),
    }


def _tensors(model, name):
    architecture = next(key for key, value in gguf.MODEL_ARCH_NAMES.items() if value == name)
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    for key, weight in model.named_parameters():
        block = f"blk.{key.split('.')[2]}" if ".layers." in key else ""
        if key.endswith("experts.gate_up_proj"):
            parts = (f"{block}.ffn_{part}_exps.weight" for part in ("gate", "up"))
            yield from zip(parts, weight.data.chunk(2, 1))
        elif key.endswith("experts.down_proj"):
            yield f"{block}.ffn_down_exps.weight", weight.data
        elif key.endswith((".gate.weight", ".router.weight")):
            yield f"{block}.ffn_gate_inp.weight", weight.data
        else:
            yield names.get_name(key, (".weight", ".bias")), weight.data.squeeze()


def _add_tokenizer(writer, tokenizer, pre):
    """For a byte-level BPE."""
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds = {n: 3 if token.special else 4 for n, token in tokenizer.added_tokens_decoder.items()}
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.get(n, 1) for n in range(len(tokens))])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    for name in ("bos", "eos"):
        if (token := getattr(tokenizer, f"{name}_token_id")) is not None:
            getattr(writer, f"add_{name}_token_id")(token)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
