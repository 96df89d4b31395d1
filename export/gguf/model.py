"""Gives a transformers model the tensors of a GGUF file."""

import re
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from delegate.export.checkpoints import model_with
from delegate.export.gguf import delta_rule, gemma4, granite_hybrid
from delegate.export.gguf.architectures import ARCHITECTURES, architecture_of, config_of
from delegate.export.gguf.file import GgufFile, gguf
from delegate.export.gguf.tokenizer import stop_ids
from delegate.schema.errors import UnsupportedError

# Weights of a layer, which the package's table has under older names, or not at all.
_IN_LAYERS = {
    r"experts\.gate_up_proj": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
    r"experts\.down_proj": ("ffn_down_exps.weight",),
    r"(gate|router)\.weight": ("ffn_gate_inp.weight",),
    r"router\.scale": ("ffn_gate_inp.scale",),
    r"router\.per_expert_scale": ("ffn_down_exps.scale",),
    r"expert_bias": ("exp_probs_b.bias",),
    r"layer_scalar": ("layer_output_scale.weight",),
    r"dt_bias": ("ssm_dt.bias",),
    r"shared_mlp\.input_linear\.weight": ("ffn_gate{shared}.weight", "ffn_up{shared}.weight"),
    r"shared_mlp\.output_linear\.weight": ("ffn_down{shared}.weight",),
}
_FREQUENCY_DIVISORS = "rope_freqs.weight"  # Llama 3's rotary scaling, and Gemma 4's
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def model_of(file: GgufFile) -> Any:
    """Every parameter must be in the file, and every tensor of the file must be used."""
    config, name = config_of(file), architecture_of(file)
    try:
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(config)
    except Exception as error:  # sizes may be anything
        raise file.damaged(f"its metadata describes no model: {error}") from error
    architecture = next(key for key, value in gguf.MODEL_ARCH_NAMES.items() if value == name)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    unrun = range(config.num_hidden_layers, file.metadata[f"{name}.block_count"])
    others = "rope_f", *(f"blk.{layer}." for layer in unrun), *gemma4.unused_tensors(config)
    weights, unused = {}, {key for key in file.tensors if not key.startswith(others)}
    joined_mlps: dict[str, list[Tensor]] = {}
    for key, parameter in _stored_parts(skeleton).items():
        sources = _sources(key, names, config)
        parts = [_weight(file, source, config) for source in sources]
        are_alike = len({part.shape for part in parts}) == 1 and parts[0].dim() > 1
        weight = torch.cat(parts, -2) if len(parts) > 1 and are_alike else parts[0]
        if [n for n in weight.shape if n != 1] != [n for n in parameter.shape if n != 1]:
            shapes = f"{list(weight.shape)}, but the metadata asks for {list(parameter.shape)}"
            raise file.damaged(f"{' with '.join(sources)} has the shape {shapes}")
        is_matrix = weight.dim() > 1 and weight.shape == parameter.shape
        weights[key] = weight if is_matrix else weight.clone().view(parameter.shape)
        unused -= set(sources)
        if key.endswith(".input_linear.weight"):
            joined_mlps[key.removesuffix(".input_linear.weight")] = parts
    if unused:
        raise UnsupportedError(f"{file.path} has the tensor {min(unused)}, which {name} has not")
    model = model_with(AutoModelForCausalLM, config, weights).model
    for key, (gate, up) in joined_mlps.items():
        down = model.get_submodule(key).output_linear
        model.set_submodule(key, granite_hybrid.SplitMlp(gate, up, down))
    if _has_delta_rule(config):
        delta_rule.tile_output_heads(model)
    if _FREQUENCY_DIVISORS in file.tensors:
        _divide_frequencies(file, model.model.rotary_emb)
    model.generation_config.eos_token_id = stop_ids(file) or None
    for ours, theirs in _SAMPLING.items():
        if isinstance(value := file.metadata.get(f"general.sampling.{theirs}"), int | float):
            setattr(model.generation_config, ours, value)
            model.generation_config.do_sample = True
    return model


def _has_delta_rule(config: Any) -> bool:
    return hasattr(config, "linear_num_value_heads")


def _stored_parts(model: Any) -> dict[str, Tensor]:
    """The parameters, a tied one once, and the buffers that a checkpoint holds."""
    saved = model.state_dict()
    buffers = {key: buffer for key, buffer in model.named_buffers() if key in saved}
    return dict(model.named_parameters()) | buffers


def _sources(key: str, names: Any, config: Any) -> list[str]:
    """The file's tensors that make up a weight."""
    shared = "_shexp" if getattr(config, "num_local_experts", 0) else ""
    for pattern, leaves in _IN_LAYERS.items():
        if found := re.fullmatch(rf"model\.layers\.(\d+)\.(\w+\.)?{pattern}", key):
            return [f"blk.{found[1]}.{leaf.format(shared=shared)}" for leaf in leaves]
    if key == "lm_head.weight":
        return ["output.weight"]
    return [names.get_name(key, (".weight", ".bias")) or key]


def _weight(file: GgufFile, name: str, config: Any) -> Tensor:
    """Undoes what llama.cpp's converter did to it."""
    if name not in file.tensors:
        raise file.damaged(f"it lacks the tensor {name}")
    stored, architecture = file.tensors[name], ARCHITECTURES[architecture_of(file)]
    if (
        _has_delta_rule(config)
        and (weight := delta_rule.restored(name, stored, config)) is not None
    ):
        return weight
    has_mamba = architecture_of(file) == "granitehybrid"
    if has_mamba and (weight := granite_hybrid.restored(name, stored)) is not None:
        return weight
    rows, is_rotated = stored.shape[0], re.fullmatch(r"blk\.\d+\.attn_[qk]\.\w+", name)
    if architecture.pairs_rotary and is_rotated and rows % config.head_dim == 0:
        return stored.weight(torch.arange(rows).view(-1, config.head_dim // 2, 2).mT.flatten())
    if architecture.norm_offset and name.endswith("norm.weight"):
        return stored.weight() - architecture.norm_offset
    return stored.weight()


def _divide_frequencies(file: GgufFile, rotary: Any) -> None:
    divisors = file.tensors[_FREQUENCY_DIVISORS].weight().clone()
    kind = "full_attention_" if architecture_of(file) == "gemma4" else ""
    frequencies = getattr(rotary, f"{kind}inv_freq", divisors[:0])
    if divisors.shape != frequencies.shape or not divisors.all():
        raise file.damaged(f"{_FREQUENCY_DIVISORS} does not fit the rotary embedding")
    for name in ("inv_freq", "original_inv_freq"):
        setattr(rotary, kind + name, frequencies / divisors)
