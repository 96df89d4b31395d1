"""Gives a transformers model the tensors of a GGUF file."""

import re
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from delegate.export.checkpoints import model_with
from delegate.export.gguf import delta_rule
from delegate.export.gguf.architectures import ARCHITECTURES, architecture_of, config_of
from delegate.export.gguf.file import GgufFile, gguf
from delegate.export.gguf.tokenizer import stop_ids
from delegate.schema.errors import UnsupportedError

# Parameters of a mixture, which the package's table has under older names, or not at all.
_MIXTURE = {
    r"experts\.gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"),
    r"experts\.down_proj": ("ffn_down_exps",),
    r"(gate|router)\.weight": ("ffn_gate_inp",),
}
_FREQUENCY_DIVISORS = "rope_freqs.weight"  # Llama 3's rotary scaling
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
    others = "rope_f", *(f"blk.{layer}." for layer in unrun)
    weights, unused = {}, {key for key in file.tensors if not key.startswith(others)}
    for key, parameter in skeleton.named_parameters():
        sources = _mixture_names(key) or [_name(names, key)]
        parts = [_weight(file, source, config) for source in sources]
        are_alike = len({part.shape for part in parts}) == 1
        weight = torch.cat(parts, 1) if len(parts) > 1 and are_alike else parts[0]
        if [n for n in weight.shape if n != 1] != [n for n in parameter.shape if n != 1]:
            shapes = f"{list(weight.shape)}, but the metadata asks for {list(parameter.shape)}"
            raise file.damaged(f"{' with '.join(sources)} has the shape {shapes}")
        is_matrix = weight.dim() > 1 and weight.shape == parameter.shape
        weights[key] = weight if is_matrix else weight.clone().view(parameter.shape)
        unused -= set(sources)
    if unused:
        raise UnsupportedError(f"{file.path} has the tensor {min(unused)}, which {name} has not")
    model = model_with(AutoModelForCausalLM, config, weights).model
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


def _name(names: Any, key: str) -> str:
    return names.get_name(key.replace(".dt_bias", ".dt_proj.bias"), (".weight", ".bias")) or key


def _mixture_names(key: str) -> list[str]:
    for pattern, names in _MIXTURE.items():
        if found := re.fullmatch(rf"model\.layers\.(\d+)\.\w+\.{pattern}", key):
            return [f"blk.{found[1]}.{name}.weight" for name in names]
    return []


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
    rows, head_size = stored.shape[0], config.head_dim
    is_rotated = re.fullmatch(r"blk\.\d+\.attn_[qk]\.\w+", name) and rows % head_size == 0
    if architecture.pairs_rotary and is_rotated:
        return stored.weight(torch.arange(rows).view(-1, head_size // 2, 2).mT.flatten())
    if architecture.norm_offset and name.endswith("norm.weight"):
        return stored.weight() - architecture.norm_offset
    return stored.weight()


def _divide_frequencies(file: GgufFile, rotary: Any) -> None:
    divisors = file.tensors[_FREQUENCY_DIVISORS].weight().clone()
    if divisors.shape != getattr(rotary, "inv_freq", divisors[:0]).shape or not divisors.all():
        raise file.damaged(f"{_FREQUENCY_DIVISORS} does not fit the rotary embedding")
    rotary.inv_freq = rotary.original_inv_freq = rotary.inv_freq / divisors
