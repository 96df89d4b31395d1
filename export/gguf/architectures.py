"""From a GGUF file's metadata to the configuration of the same model in transformers.

transformers has such a table, but leaves out rotary scaling, Qwen3's head size, the experts' width
and more, and would silently give another model.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from transformers import AutoConfig

from delegate.export.gguf import gemma4, granite_hybrid
from delegate.export.gguf.file import GgufFile, gguf
from delegate.export.gguf.settings import Settings, common, experts, sliding_layers
from delegate.export.messages import warn
from delegate.schema.errors import DelegateError, UnsupportedError

_ENCODERS = ("v.", "a.", "mm.")  # how the tensors of vision and audio encoders are named


def _biases(get: Settings) -> dict[str, Any]:
    return {
        "attention_bias": get.has("blk.0.attn_q.bias"),
        "mlp_bias": get.has("blk.0.ffn_up.bias"),
    }


def _llama(get: Settings) -> dict[str, Any]:
    if get("expert_count", 0):
        return {"model_type": "mixtral", "sliding_window": None, **experts(get)}
    get("expert_used_count", 0)
    return _biases(get)


def _granite(get: Settings) -> dict[str, Any]:
    if not get("rope.scaling.finetuned", True):  # for Granite, this key means rotation at all
        raise UnsupportedError(f"{get.file.path} is a Granite without a rotary embedding")
    for key in ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank"):
        get(f"ssm.{key}", 0)  # Granite 4's files have these even with no Mamba layer
    scales = {
        "attention_multiplier": get("attention.scale"),
        "embedding_multiplier": get("embedding_scale"),
        "residual_multiplier": get("residual_scale"),
        "logits_scaling": get("logit_scale"),
    }
    return scales | _biases(get) | (experts(get) if get("expert_count", 0) else {})


def _qwen_moe(get: Settings) -> dict[str, Any]:
    widths = {"moe_intermediate_size": get.shape("blk.0.ffn_down_exps.weight")[-1]}
    if is_qwen2 := get.has("blk.0.ffn_up_shexp.weight"):
        widths["shared_expert_intermediate_size"] = get.shape("blk.0.ffn_up_shexp.weight")[0]
    return widths | experts(get, "num_experts") | {"norm_topk_prob": not is_qwen2}


def _gemma(get: Settings, layers_of_27b: int) -> dict[str, Any]:
    """No key has the attention's scale, which llama.cpp too tells from the number of layers."""
    width = get("embedding_length") // get("attention.head_count")
    is_27b = get("block_count") == layers_of_27b
    return {
        "query_pre_attn_scalar": width if is_27b else get("attention.key_length", width),
        "sliding_window": get("attention.sliding_window", 4096),
        "attn_logit_softcapping": get("attn_logit_softcapping", None) or None,
        "final_logit_softcapping": get("final_logit_softcapping", None) or None,
    }


def _gemma3(get: Settings) -> dict[str, Any]:
    return _gemma(get, 62) | sliding_layers(get, 6, 10000.0)


def _olmo(get: Settings) -> dict[str, Any]:
    """OLMo 3's files differ from OLMo 2's only by having a window."""
    if not (window := get("attention.sliding_window", 0)):
        return {}
    layers = sliding_layers(get, 4, get("rope.freq_base", 10000.0))
    return {"model_type": "olmo3", "sliding_window": window, **layers}


def _phi3(get: Settings) -> dict[str, Any]:
    original = get("rope.scaling.original_context_length", get("context_length"))
    window = get("attention.sliding_window", 0) or None
    return {"sliding_window": window, "original_max_position_embeddings": original}


def _lfm2(get: Settings) -> dict[str, Any]:
    heads = get("attention.head_count_kv")  # for each layer; a convolution has none
    return {
        "num_key_value_heads": max(heads),
        "layer_types": ["full_attention" if count else "conv" for count in heads],
        "conv_L_cache": get("shortconv.l_cache"),
        "norm_eps": get("attention.layer_norm_rms_epsilon"),
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_moe(get: Settings) -> dict[str, Any]:
    if get("expert_gating_func") != gguf.ExpertGatingFuncType.SIGMOID:
        raise get.unsupported("a router that does not score by sigmoid")
    return (_lfm2(get) | experts(get, "num_experts")) | {
        "num_dense_layers": get("leading_dense_block_count", 0),
        "moe_intermediate_size": get("expert_feed_forward_length"),
    }


def _mistral3(get: Settings) -> dict[str, Any]:
    """Without the queries' scale, which grows with the position, it is a Llama."""
    if get("expert_count", 0):
        raise get.unsupported("experts in the architecture mistral3")
    if get("rope.scaling.beta_fast", None) is not None or get("rope.scaling_beta", 0):
        raise get.unsupported("Ollama's own form of the architecture mistral3")
    rope = common(get)["rope_parameters"]
    if rope["rope_type"] == "yarn":
        rope |= {"mscale": 1.0, "mscale_all_dim": get("rope.scaling.yarn_log_multiplier", 0.0)}
    if not (beta := get("attention.temperature_scale", 0)):
        return {"model_type": "llama", "rope_parameters": rope}
    original = get("rope.scaling.original_context_length", get("context_length"))
    rope |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": original}
    return {"rope_parameters": rope}


def _qwen35(get: Settings) -> dict[str, Any]:
    sections = [section for section in get("rope.dimension_sections") if section]
    rope = {"partial_rotary_factor": 1.0, "mrope_section": sections, "mrope_interleaved": True}
    return {
        # Layers that predict further tokens come last, and are not run.
        "num_hidden_layers": get("block_count") - get("nextn_predict_layers", 0),
        "rope_parameters": rope | common(get)["rope_parameters"],
        "full_attention_interval": get("full_attention_interval", 4),
        "linear_conv_kernel_dim": get("ssm.conv_kernel"),
        "linear_num_key_heads": get("ssm.group_count"),
        "linear_key_head_dim": get("ssm.state_size"),
        "linear_num_value_heads": get("ssm.time_step_rank"),
        "linear_value_head_dim": get("ssm.inner_size") // get("ssm.time_step_rank"),
    } | (_qwen_moe(get) if get("expert_count", 0) else {})


class Architecture(NamedTuple):
    model_type: str
    settings: Callable[[Settings], dict[str, Any]] = lambda get: {}
    pairs_rotary: bool = False  # whether Q's and K's rows are shuffled, to rotate as neighbours
    norm_offset: float = 0.0  # what has been added to the norms' weights
    rotates_a_part: bool = False  # whether it can rotate only part of each head


ARCHITECTURES = {
    "llama": Architecture("llama", _llama, pairs_rotary=True),
    "mistral3": Architecture("ministral3", _mistral3, pairs_rotary=True),
    "smollm3": Architecture("smollm3", _biases, pairs_rotary=True),
    "granite": Architecture("granite", _granite, pairs_rotary=True),
    "granitemoe": Architecture("granitemoe", _granite, pairs_rotary=True),
    "granitehybrid": Architecture("granitemoehybrid", granite_hybrid.settings, pairs_rotary=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3", _biases),
    "qwen2moe": Architecture("qwen2_moe", _qwen_moe),
    "qwen3moe": Architecture("qwen3_moe", _qwen_moe),
    "qwen35": Architecture("qwen3_5_text", _qwen35, norm_offset=1, rotates_a_part=True),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen35, norm_offset=1, rotates_a_part=True),
    "gemma": Architecture("gemma", norm_offset=1),
    "gemma2": Architecture("gemma2", lambda get: _gemma(get, 46), norm_offset=1),
    "gemma3": Architecture("gemma3_text", _gemma3, norm_offset=1),
    "gemma4": Architecture("gemma4_text", gemma4.settings),
    "phi3": Architecture("phi3", _phi3, rotates_a_part=True),
    "olmo2": Architecture("olmo2", _olmo),
    "olmoe": Architecture("olmoe", lambda get: experts(get, "num_experts")),
    "lfm2": Architecture("lfm2", _lfm2),
    "lfm2moe": Architecture("lfm2_moe", _lfm2_moe),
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
    get, architecture = Settings(file, name), ARCHITECTURES[name]
    if not get("attention.causal", True):
        raise UnsupportedError(f"{file.path} is not a causal model: its tokens see later ones")
    if any(tensor.startswith(_ENCODERS) for tensor in file.tensors):
        raise UnsupportedError(
            f"{file.path} also holds a vision or audio encoder, as Ollama's own files do, and that "
            "layout is not read; use a file from llama.cpp's converter"
        )
    try:
        settings = {"model_type": architecture.model_type} | common(get)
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
