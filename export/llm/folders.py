"""Loads a language model from a folder or hub name, and leaves its matrices in their files."""

import contextlib
import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from delegate.export.checkpoints import (
    ADAPTER_CONFIG,
    Checkpoint,
    foreign_weights,
    gguf_files_in,
    has_file,
    model_with,
    read_config,
)
from delegate.export.lazy import READ_ONLY, LazyWeight
from delegate.export.llm import mxfp4
from delegate.export.llm.adapters import import_peft, merged
from delegate.schema.errors import InputError

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# Older checkpoints of these kinds do not say so in config.json.
_FOREIGN_TENSORS = {".qweight": "GPTQ or AWQ", "_proj.biases": "MLX", ".q_invperm": "EXL2"}


def load_folder(name: str) -> Checkpoint:
    """With its adapter merged, if it is one's folder."""
    if not has_file(name, ADAPTER_CONFIG) and (files := gguf_files_in(name)):
        raise InputError(f"model: {name} holds GGUF files: name one, such as {files[0]}")
    try:
        return _with_adapter(name, lazily=True)
    except Exception as error:  # torch and transformers wrap the errors that they meet
        if READ_ONLY not in str(error):
            raise
    # Loading writes to the weights, as it does for an adapter that replaces whole layers.
    return _with_adapter(name, lazily=False)


def _with_adapter(name: str, lazily: bool) -> Checkpoint:
    if not has_file(name, ADAPTER_CONFIG):
        return _base(name, lazily)
    peft = import_peft()
    config = peft.PeftConfig.from_pretrained(name)
    base = config.base_model_name_or_path
    if has_file(name, "config.json") and _weight_files(name):
        base = name
    elif config.revision not in (None, "main") and not os.path.isdir(base or ""):
        raise InputError(
            f"the adapter {name} is for revision {config.revision} of {base}: load that with "
            "transformers and peft, and pass the PeftModel to export_llm"
        )
    elif not base or not has_file(base, "config.json"):
        raise InputError(
            f"the adapter {name} is for the model {base!r}, which cannot be found; correct "
            f"base_model_name_or_path in its {ADAPTER_CONFIG}"
        )
    # An adapter names the layers as the class that it was trained on does.
    keys = _adapter_keys(name)
    checkpoint = _base(base, lazily, with_encoders=any(".language_model." in key for key in keys))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*adapter keys")  # these become the error below
        adapted = peft.PeftModel.from_pretrained(checkpoint.model, name, torch_device="cpu")
        misfit = None if config.is_prompt_learning else _misfit(adapted, name)
    if misfit:
        raise InputError(f"the adapter {name} does not fit {base}: {misfit:.250}")
    return checkpoint._replace(model=merged(adapted))


def _misfit(adapted: Any, name: str) -> str | None:
    """Loads the weights once more, since only `load_adapter` tells which of them found no place."""
    renamed = getattr(adapted.get_base_model(), "_checkpoint_conversion_mapping", {})
    result = adapted.load_adapter(name, "default", torch_device="cpu", key_mapping=renamed)
    if result.unexpected_keys:
        return f"the model has no place for {result.unexpected_keys[0]}"
    # VB-LoRA's layers share one bank, which is stored once.
    missing = [key for key in result.missing_keys if "vblora_vector_bank" not in key]
    return f"it lacks {missing[0]}" if missing else None


def _adapter_keys(name: str) -> list[str]:
    """The names of an adapter's weights, whose values are not read."""
    for file in _ADAPTER_FILES:
        if has_file(name, file):
            return [*load_state_dict(str(cached_file(name, file)), map_location="meta")]
    raise InputError(f"the adapter {name} has no weights: {_ADAPTER_FILES[0]} is missing")


def _base(name: str, lazily: bool, with_encoders: bool = False) -> Checkpoint:
    config = read_config(name)
    auto = AutoModelForCausalLM
    is_multimodal = type(config) in AutoModelForImageTextToText._model_mapping
    if type(config) not in auto._model_mapping or (with_encoders and is_multimodal):
        if config.is_encoder_decoder or not is_multimodal:
            raise InputError(f"model: {name} is a {config.model_type}, not a causal language model")
        auto = AutoModelForImageTextToText
    files = _weight_files(name)
    settings = getattr(config, "quantization_config", None)
    method = settings and settings.get("quant_method", "bitsandbytes")
    if not files:
        return Checkpoint.load(auto, name)
    if method and method != "mxfp4":
        try:
            return Checkpoint.load(auto, name)
        except ImportError as error:  # of the method's own library
            raise foreign_weights(name, f"{method} (whose library is missing)") from error
    weights = {key: x for file in files for key, x in load_state_dict(file).items()}
    for suffix, library in _FOREIGN_TENSORS.items():
        if any(key.endswith(suffix) for key in weights):
            raise foreign_weights(name, library)
    if method:
        del config.quantization_config
        weights = mxfp4.decoded(weights)
    for key, x in weights.items():
        is_lazy = lazily and x.is_floating_point() and x.dim() > 1
        weights[key] = LazyWeight.of(x) if is_lazy else x
    checkpoint = model_with(auto, config, weights)
    _name_after(checkpoint.model, name)
    return checkpoint


def _weight_files(name: str) -> list[str]:
    """Downloads them, for a hub name."""
    for single in _WEIGHT_FILES:
        if has_file(name, single):
            return [str(cached_file(name, single))]
        if has_file(name, index := f"{single}.index.json"):
            listed = json.loads(Path(str(cached_file(name, index))).read_text("utf-8-sig"))
            return [str(cached_file(name, f)) for f in sorted({*listed["weight_map"].values()})]
    return []


def _name_after(model: Any, name: str) -> None:
    """What `from_pretrained` does only where it reads the weights itself."""
    model.name_or_path = name
    if has_file(name, "generation_config.json"):
        with contextlib.suppress(OSError):  # as transformers does, for one that is not JSON
            model.generation_config = GenerationConfig.from_pretrained(name)
    for key, buffer in list(model.named_buffers()):
        if isinstance(buffer, LazyWeight):  # a model may write to its buffers
            owner, _, attribute = key.rpartition(".")
            setattr(model.get_submodule(owner), attribute, torch.clone(buffer))
