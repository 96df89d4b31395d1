"""Writes a GGUF file of a language model's shape, with random weights."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

# Which of a block's 16-bit words are floats, and values for them that give weights of about 0.02.
_FLOATS = {
    "Q4_K": ([0, 1], [6e-5, 4.5e-4]),
    "Q6_K": ([104], [1.5e-5]),
    "Q4_0": ([0], [4e-3]),
    "Q5_0": ([0], [2e-3]),
    "Q8_0": ([0], [3e-4]),
}
_FOR_OTHER_WIDTHS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}  # where 256 does not divide a row


class Shape(NamedTuple):
    architecture: str
    hidden: int
    mlp: int
    layers: int
    heads: int
    key_heads: int
    head: int
    vocabulary: int
    tied: bool = True
    experts: int = 0
    chosen: int = 0


def _tensors(shape: Shape) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """Each one's name and shape, and the type that llama-quantize picks for it in Q4_K_M."""
    hidden, queries, keys = shape.hidden, shape.heads * shape.head, shape.key_heads * shape.head
    yield "token_embd", (shape.vocabulary, hidden), "Q6_K" if shape.tied else "Q4_K"
    yield "output_norm", (hidden,), "F32"
    if not shape.tied:
        yield "output", (shape.vocabulary, hidden), "Q6_K"
    norms = {"attn_norm": hidden, "ffn_norm": hidden}
    if shape.architecture != "llama":
        norms |= {"attn_q_norm": shape.head, "attn_k_norm": shape.head}
    if shape.architecture == "gemma3":
        norms |= {"post_attention_norm": hidden, "post_ffw_norm": hidden}
    stack, suffix = ((shape.experts,), "_exps") if shape.experts else ((), "")
    for layer in range(shape.layers):
        eighth = shape.layers // 8
        is_finer = not eighth <= layer < 7 * shape.layers // 8 or (layer - eighth) % 3 == 2
        finer = "Q6_K" if is_finer else "Q4_K"
        own = [
            *((name, (size,), "F32") for name, size in norms.items()),
            ("attn_q", (queries, hidden), "Q4_K"),
            ("attn_k", (keys, hidden), "Q4_K"),
            ("attn_v", (keys, hidden), finer),
            ("attn_output", (hidden, queries), "Q4_K"),
            (f"ffn_gate{suffix}", (*stack, shape.mlp, hidden), "Q4_K"),
            (f"ffn_up{suffix}", (*stack, shape.mlp, hidden), "Q4_K"),
            (f"ffn_down{suffix}", (*stack, hidden, shape.mlp), finer),
            *[("ffn_gate_inp", (shape.experts, hidden), "F32")] * bool(shape.experts),
        ]
        yield from ((f"blk.{layer}.{name}", sizes, kind) for name, sizes, kind in own)


def write_gguf(path: Path, shape: Shape, only_type: str | None = None) -> None:
    """As Q4_K_M, or with every matrix in `only_type`."""
    file, random = gguf.GGUFWriter(path, shape.architecture), np.random.default_rng(0)
    file.add_tokenizer_model("none")
    file.add_vocab_size(shape.vocabulary)
    file.add_context_length(32768)
    file.add_block_count(shape.layers)
    file.add_embedding_length(shape.hidden)
    file.add_feed_forward_length(shape.mlp)
    file.add_head_count(shape.heads)
    file.add_head_count_kv(shape.key_heads)
    file.add_key_length(shape.head)
    file.add_value_length(shape.head)
    file.add_layer_norm_rms_eps(1e-5)
    if shape.architecture == "gemma3":
        file.add_sliding_window(512)
    if shape.experts:
        file.add_expert_count(shape.experts)
        file.add_expert_used_count(shape.chosen)
        file.add_expert_feed_forward_length(shape.mlp)
    stored = []
    for name, sizes, kind in _tensors(shape):
        if kind != "F32":
            kind = only_type or (_FOR_OTHER_WIDTHS[kind] if sizes[-1] % 256 else kind)
        length, size = gguf.GGML_QUANT_SIZES[ggml_type := gguf.GGMLQuantizationType[kind]]
        nbytes = math.prod(sizes) // length * size
        file.add_tensor_info(f"{name}.weight", sizes, np.dtype("f4"), nbytes, ggml_type)
        stored.append((sizes, kind, nbytes, size))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_ti_data_to_file()
    # No two tensors are equal: our file would hold them once, and the GPU could cache them.
    for sizes, kind, nbytes, size in stored:
        if kind == "F32":
            file.write_tensor_data(random.normal(len(sizes) == 1, 0.05, sizes).astype(np.float32))
            continue
        words = random.integers(2**64, size=-(-nbytes // 8), dtype=np.uint64)
        blocks = words.view(np.uint8)[:nbytes].reshape(-1, size)
        blocks.view(np.float16)[:, _FLOATS[kind][0]] = _FLOATS[kind][1]
        file.write_tensor_data(blocks)
    file.close()
