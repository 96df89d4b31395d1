"""From a GGUF file's metadata to the configuration of the same model in transformers.

transformers has such a table, but leaves out rotary scaling, Qwen3's head size, the experts' width
and more, and would silently give another model.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from transformers import AutoConfig

from delegate.export.gguf.file import GgufFile
from delegate.export.messages import warn
from delegate.schema.errors import DelegateError, UnsupportedError

_REQUIRED = object()
# What the tensors' shapes say as well, or what has no bearing on the results.
_REDUNDANT = {"vocab_size", "attention.value_length", "rope.scaling.finetuned"}
_REDUNDANT |= {"expert_feed_forward_length", "expert_shared_feed_forward_length"}


class _Settings:
    """The architecture's own keys, with a note of those that have been read."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file, self._prefix = file, f"{architecture}."
        self.unread = {key for key in file.metadata if key.startswith(self._prefix)}
        self.unread -= {self._prefix + key for key in _REDUNDANT}

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(self._prefix + key)
        value = self.file.metadata.get(self._prefix + key, default)
        if value is _REQUIRED:
            raise self.file.damaged(f"its metadata lacks {self._prefix}{key}")
        return value

    def size(self, key: str, default: Any = _REQUIRED) -> Any:
        """One that a file may repeat for each layer."""
        value = self(key, default)
        return value[0] if isinstance(value, list) and len(set(value)) == 1 else value

    def shape(self, tensor: str) -> tuple[int, ...]:
        if tensor not in self.file.tensors:
            raise self.file.damaged(f"it lacks the tensor {tensor}")
        return self.file.tensors[tensor].shape

    def has(self, tensor: str) -> bool:
        return tensor in self.file.tensors


def _common(get: _Settings) -> dict[str, Any]:
    hidden, heads = get("embedding_length"), get.size("attention.head_count")
    layers, head_size = get("block_count"), get("attention.key_length", hidden // heads)
    if layers > len(get.file.tensors):
        raise get.file.damaged(f"it has too few tensors for {layers} layers")
    return {
        "vocab_size": get.shape("token_embd.weight")[0],
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "intermediate_size": get.size("feed_forward_length", 0),
        "num_attention_heads": heads,
        "num_key_value_heads": get.size("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": get("context_length"),
        "rms_norm_eps": get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rotary(get, head_size),
        "tie_word_embeddings": not get.has("output.weight"),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _rotary(get: _Settings, head_size: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": get("rope.freq_base", 10000.0)}
    if (rotated := get("rope.dimension_count", head_size)) != head_size:
        rope["partial_rotary_factor"] = rotated / head_size
    factor = get("rope.scaling.factor", get("rope.scale_linear", 0)) or 1.0
    kind = get("rope.scaling.type", "linear")
    original = get("rope.scaling.original_context_length", get("context_length"))
    if get.has("rope_factors_long.weight"):
        for span in ("long", "short"):
            stored = get.file.tensors[f"rope_factors_{span}.weight"]
            rope[f"{span}_factor"] = stored.weight().clone().tolist()
        rope["attention_factor"] = get("rope.scaling.attn_factor", 1.0)
        rope["factor"] = get("context_length") / original
        return rope | {"rope_type": "longrope", "original_max_position_embeddings": original}
    if kind == "yarn":
        betas = (("beta_fast", 32.0), ("beta_slow", 1.0))
        rope |= {name: get(f"rope.scaling.yarn_{name}", default) for name, default in betas}
        rope["original_max_position_embeddings"] = original
    elif kind not in ("linear", "none"):
        raise UnsupportedError(f"{get.file.path} has the rotary scaling {kind!r}")
    return rope if kind == "none" or factor == 1 else rope | {"rope_type": kind, "factor": factor}


def _experts(get: _Settings, count: str = "num_local_experts") -> dict[str, Any]:
    return {count: get("expert_count"), "num_experts_per_tok": get("expert_used_count")}


def _biases(get: _Settings) -> dict[str, Any]:
    return {
        "attention_bias": get.has("blk.0.attn_q.bias"),
        "mlp_bias": get.has("blk.0.ffn_up.bias"),
    }


def _llama(get: _Settings) -> dict[str, Any]:
    if get("expert_count", 0):
        return {"model_type": "mixtral", "sliding_window": None, **_experts(get)}
    get("expert_used_count", 0)
    return _biases(get)


def _granite(get: _Settings) -> dict[str, Any]:
    if not get("rope.scaling.finetuned", True):  # for Granite, this key means rotation at all
        raise UnsupportedError(f"{get.file.path} is a Granite without a rotary embedding")
    scales = {
        "attention_multiplier": get("attention.scale"),
        "embedding_multiplier": get("embedding_scale"),
        "residual_multiplier": get("residual_scale"),
        "logits_scaling": get("logit_scale"),
    }
    return scales | _biases(get) | (_experts(get) if get("expert_count", 0) else {})


def _qwen_moe(get: _Settings) -> dict[str, Any]:
    widths = {"moe_intermediate_size": get.shape("blk.0.ffn_down_exps.weight")[-1]}
    if is_qwen2 := get.has("blk.0.ffn_up_shexp.weight"):
        widths["shared_expert_intermediate_size"] = get.shape("blk.0.ffn_up_shexp.weight")[0]
    return widths | _experts(get, "num_experts") | {"norm_topk_prob": not is_qwen2}


def _gemma(get: _Settings, layers_of_27b: int) -> dict[str, Any]:
    """No key has the attention's scale, which llama.cpp too tells from the number of layers."""
    width = get("embedding_length") // get("attention.head_count")
    is_27b = get("block_count") == layers_of_27b
    return {
        "query_pre_attn_scalar": width if is_27b else get("attention.key_length", width),
        "sliding_window": get("attention.sliding_window", 4096),
        "attn_logit_softcapping": get("attn_logit_softcapping", None) or None,
        "final_logit_softcapping": get("final_logit_softcapping", None) or None,
    }


def _sliding_layers(get: _Settings, period: int, base: float) -> dict[str, Any]:
    """Rotary scaling applies only to the other layers."""
    local = {"rope_type": "default", "rope_theta": get("rope.freq_base_swa", base)}
    rope = {"full_attention": _common(get)["rope_parameters"], "sliding_attention": local}
    has_window = get("attention.sliding_window", 0)
    pattern = get("attention.sliding_window_pattern", period) if has_window else 1
    layers = range(1, get("block_count") + 1)
    slides = pattern if isinstance(pattern, list) else [layer % pattern for layer in layers]
    kinds = ["sliding_attention" if is_local else "full_attention" for is_local in slides]
    return {"rope_parameters": rope, "layer_types": kinds}


def _gemma3(get: _Settings) -> dict[str, Any]:
    return _gemma(get, 62) | _sliding_layers(get, 6, 10000.0)


def _olmo(get: _Settings) -> dict[str, Any]:
    """OLMo 3's files differ from OLMo 2's only by having a window."""
    if not (window := get("attention.sliding_window", 0)):
        return {}
    layers = _sliding_layers(get, 4, get("rope.freq_base", 10000.0))
    return {"model_type": "olmo3", "sliding_window": window, **layers}


def _phi3(get: _Settings) -> dict[str, Any]:
    original = get("rope.scaling.original_context_length", get("context_length"))
    window = get("attention.sliding_window", 0) or None
    return {"sliding_window": window, "original_max_position_embeddings": original}


def _lfm2(get: _Settings) -> dict[str, Any]:
    heads = get("attention.head_count_kv")  # for each layer; a convolution has none
    return {
        "num_key_value_heads": max(heads),
        "layer_types": ["full_attention" if count else "conv" for count in heads],
        "conv_L_cache": get("shortconv.l_cache"),
        "norm_eps": get("attention.layer_norm_rms_epsilon"),
        "block_auto_adjust_ff_dim": False,
    }


def _qwen35(get: _Settings) -> dict[str, Any]:
    sections = [section for section in get("rope.dimension_sections") if section]
    rope = {"partial_rotary_factor": 1.0, "mrope_section": sections, "mrope_interleaved": True}
    return {
        # Layers that predict further tokens come last, and are not run.
        "num_hidden_layers": get("block_count") - get("nextn_predict_layers", 0),
        "rope_parameters": rope | _common(get)["rope_parameters"],
        "full_attention_interval": get("full_attention_interval", 4),
        "linear_conv_kernel_dim": get("ssm.conv_kernel"),
        "linear_num_key_heads": get("ssm.group_count"),
        "linear_key_head_dim": get("ssm.state_size"),
        "linear_num_value_heads": get("ssm.time_step_rank"),
        "linear_value_head_dim": get("ssm.inner_size") // get("ssm.time_step_rank"),
    } | (_qwen_moe(get) if get("expert_count", 0) else {})


class Architecture(NamedTuple):
    model_type: str
    settings: Callable[[_Settings], dict[str, Any]] = lambda get: {}
    pairs_rotary: bool = False  # whether Q's and K's rows are shuffled, to rotate as neighbours
    norm_offset: float = 0.0  # what has been added to the norms' weights
    rotates_a_part: bool = False  # whether it can rotate only part of each head


ARCHITECTURES = {
    "llama": Architecture("llama", _llama, pairs_rotary=True),
    "smollm3": Architecture("smollm3", _biases, pairs_rotary=True),
    "granite": Architecture("granite", _granite, pairs_rotary=True),
    "granitemoe": Architecture("granitemoe", _granite, pairs_rotary=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3", _biases),
    "qwen2moe": Architecture("qwen2_moe", _qwen_moe),
    "qwen3moe": Architecture("qwen3_moe", _qwen_moe),
    "qwen35": Architecture("qwen3_5_text", _qwen35, norm_offset=1, rotates_a_part=True),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen35, norm_offset=1, rotates_a_part=True),
    "gemma": Architecture("gemma", norm_offset=1),
    "gemma2": Architecture("gemma2", lambda get: _gemma(get, 46), norm_offset=1),
    "gemma3": Architecture("gemma3_text", _gemma3, norm_offset=1),
    "phi3": Architecture("phi3", _phi3, rotates_a_part=True),
    "olmo2": Architecture("olmo2", _olmo),
    "olmoe": Architecture("olmoe", lambda get: _experts(get, "num_experts")),
    "lfm2": Architecture("lfm2", _lfm2),
}


def architecture_of(file: GgufFile) -> str:
    name = file.metadata.get("general.architecture")
    if not isinstance(name, str):
        raise file.damaged("its metadata names no architecture")
    if name not in ARCHITECTURES:
        raise UnsupportedError(
            f"{file.path} has the architecture {name!r:.60}, and GGUF files are read for "
            f"{', '.join(sorted(ARCHITECTURES))}; export the model's own folder or hub name instead"
        )
    return name


def config_of(file: GgufFile) -> Any:
    name = architecture_of(file)
    get, architecture = _Settings(file, name), ARCHITECTURES[name]
    if not get("attention.causal", True):
        raise UnsupportedError(f"{file.path} is not a causal model: its tokens see later ones")
    try:
        settings = {"model_type": architecture.model_type} | _common(get)
        config = AutoConfig.for_model(**settings | architecture.settings(get))
    except DelegateError:
        raise
    except Exception as error:  # a value may have any type, and transformers has its own errors
        raise file.damaged(f"its metadata describes no model: {error}") from error
    if "partial_rotary_factor" in settings["rope_parameters"] and not architecture.rotates_a_part:
        raise UnsupportedError(f"{file.path} rotates only part of each head, which {name} cannot")
    if unread := sorted(key for key in get.unread if file.metadata[key]):
        warn(f"{file.path} has settings that are not applied: {', '.join(unread)}")
    return config
