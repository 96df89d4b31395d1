"""Times decoding from a GGUF file, beside llama.cpp on the same file.

    python benchmarks/gguf_decode.py [--shapes llama-1b qwen3-0.6b ...] [--file model.gguf]

The files have random weights, in the types that llama-quantize picks for Q4_K_M. It needs
`llama-bench`, built for Vulkan, on the path.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from common import hold_clocks
from llm_peers import llama_bench

import delegate.llm
from delegate.export import export_llm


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


SHAPES = {
    "llama-1b": Shape("llama", 2048, 8192, 16, 32, 8, 64, 128256),
    "llama-8b": Shape("llama", 4096, 14336, 32, 32, 8, 128, 128256, False),
    "qwen3-0.6b": Shape("qwen3", 1024, 3072, 28, 16, 8, 128, 151936),
    "gemma3-1b": Shape("gemma3", 1152, 6912, 26, 4, 1, 256, 262144),
    "qwen3-30b-a3b": Shape("qwen3moe", 2048, 768, 48, 32, 4, 128, 151936, False, 128, 8),
}
TINY = {"tiny": Shape("qwen3moe", 256, 96, 2, 2, 1, 64, 512, False, 4, 2)}
# Which of a block's 16-bit words are floats, and values for them that give weights of about 0.02.
_FLOATS = {
    "Q4_K": ([0, 1], [6e-5, 4.5e-4]),
    "Q6_K": ([104], [1.5e-5]),
    "Q5_0": ([0], [2e-3]),
    "Q8_0": ([0], [3e-4]),
}
_FOR_OTHER_WIDTHS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}  # where 256 does not divide a row


def tensors(shape: Shape) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """Each one's name, shape and type."""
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


def write_gguf(path: Path, shape: Shape) -> None:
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
    drawn: dict[Any, np.ndarray[Any, Any]] = {}  # layers repeat their blocks, to save memory
    for name, sizes, kind in tensors(shape):
        if kind == "F32":
            values = random.normal(len(sizes) == 1, 0.05, sizes).astype(np.float32)
            file.add_tensor(f"{name}.weight", values)
            continue
        kind = _FOR_OTHER_WIDTHS[kind] if sizes[-1] % 256 else kind
        length, size = gguf.GGML_QUANT_SIZES[ggml_type := gguf.GGMLQuantizationType[kind]]
        if (key := (name.rpartition(".")[2], kind)) not in drawn:
            blocks = random.integers(256, size=(np.prod(sizes) // length, size), dtype=np.uint8)
            blocks.view(np.float16)[:, _FLOATS[kind][0]] = _FLOATS[kind][1]
            drawn[key] = blocks.reshape(*sizes[:-1], -1)
        file.add_tensor(f"{name}.weight", drawn[key], raw_dtype=ggml_type)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def compare(name: str, path: Path, contexts: list[int], count: int) -> None:
    ours = []
    with delegate.llm.load(export_llm(path, max(contexts) + 2 * count)) as llm:
        for context in contexts:
            prompt = np.random.default_rng(0).integers(256, size=context)
            times = [time.perf_counter() for _ in llm.generate(prompt, 2 * count, stop_ids=())]
            ours.append(count / (times[-1] - times[-1 - count]))
    theirs = llama_bench(path, p=0, n=count, d=",".join(map(str, contexts)))
    for context, rate, peer in zip(contexts, ours, theirs):
        rates = f"{rate:.0f} tokens/s, llama.cpp {peer:.0f}: {rate / peer:.2f}x"
        print(f"{name}, context {context}: {rates}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES | TINY, default=list(SHAPES))
    parser.add_argument("--layers", type=int, help="makes shallower models")
    parser.add_argument("--file", type=Path, help="times this file instead")
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 2048])
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()
    hold_clocks()
    if options.file:
        compare(options.file.name, options.file, options.contexts, options.tokens)
        return
    for name in options.shapes:
        shape = (SHAPES | TINY)[name]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.gguf")
            write_gguf(path, shape._replace(layers=options.layers or shape.layers))
            compare(name, path, options.contexts, options.tokens)


if __name__ == "__main__":
    main()
