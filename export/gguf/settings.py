"""Reads a GGUF file's keys, and the settings that architectures have in common."""

from typing import Any

from delegate.export.gguf.file import GgufFile
from delegate.schema.errors import UnsupportedError

_REQUIRED = object()
# What the tensors' shapes say as well, or what has no bearing on the results.
_REDUNDANT = {"vocab_size", "attention.value_length", "rope.scaling.finetuned"}
_REDUNDANT |= {"expert_feed_forward_length", "expert_shared_feed_forward_length"}


class Settings:
    """The architecture's own keys, with a note of those that have been read."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file, self._prefix = file, f"{architecture}."
        self.unread = {key for key in file.metadata if key.startswith(self._prefix)}
        self.unread -= {self._prefix + key for key in _REDUNDANT}
        self.unread |= file.metadata.keys() & {"tokenizer.ggml.suppress_tokens"}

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

    def each(self, key: str) -> list[Any]:
        """For each layer, though a file may give one for all."""
        value = self(key)
        return value if isinstance(value, list) else [value] * self("block_count")

    def shape(self, tensor: str) -> tuple[int, ...]:
        if tensor not in self.file.tensors:
            raise self.file.damaged(f"it lacks the tensor {tensor}")
        return self.file.tensors[tensor].shape

    def has(self, tensor: str) -> bool:
        return tensor in self.file.tensors

    def unsupported(self, form: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.file.path} has {form}, which is not read from a GGUF file; "
            "export the model's own folder or hub name instead"
        )


def common(get: Settings) -> dict[str, Any]:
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


def _rotary(get: Settings, head_size: int) -> dict[str, Any]:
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


def experts(get: Settings, count: str = "num_local_experts") -> dict[str, Any]:
    return {count: get("expert_count"), "num_experts_per_tok": get("expert_used_count")}


def sliding_layers(get: Settings, period: int, base: float) -> dict[str, Any]:
    """Rotary scaling applies only to the other layers."""
    local = {"rope_type": "default", "rope_theta": get("rope.freq_base_swa", base)}
    rope = {"full_attention": common(get)["rope_parameters"], "sliding_attention": local}
    has_window = get("attention.sliding_window", 0)
    pattern = get("attention.sliding_window_pattern", period) if has_window else 1
    layers = range(1, get("block_count") + 1)
    slides = pattern if isinstance(pattern, list) else [layer % pattern for layer in layers]
    kinds = ["sliding_attention" if is_local else "full_attention" for is_local in slides]
    return {"rope_parameters": rope, "layer_types": kinds}
