"""Times llama.cpp's Vulkan back end on a Llama's shape.

It gets random 4-bit weights in groups of 32, and reads the logits back on every step.
It needs `llama-bench` and `llama-batched-bench` on the path, and the `gguf` package.
"""

import json
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_SCALE = 0.002


class Shape(NamedTuple):
    hidden: int
    mlp: int
    layers: int
    heads: int
    key_heads: int
    vocabulary: int
    tied: bool

    @property
    def head(self) -> int:
        return self.hidden // self.heads


def _random_bytes(*shape: int) -> np.ndarray[Any, Any]:
    words = np.random.default_rng(0).integers(2**64, size=np.prod(shape) // 8, dtype=np.uint64)
    return words.view(np.uint8).reshape(shape)


def _matrices(shape: Shape) -> Iterator[tuple[str, int, int]]:
    """llama.cpp's name for each, its rows and its columns."""
    hidden, keys = shape.hidden, shape.key_heads * shape.head
    for name in ("token_embd",) if shape.tied else ("token_embd", "output"):
        yield name, shape.vocabulary, hidden
    for layer in range(shape.layers):
        rows = {"attn_q": hidden, "attn_k": keys, "attn_v": keys, "attn_output": hidden}
        for name, count in (rows | {"ffn_gate": shape.mlp, "ffn_up": shape.mlp}).items():
            yield f"blk.{layer}.{name}", count, hidden
        yield f"blk.{layer}.ffn_down", hidden, shape.mlp


def _write_gguf(path: Path, shape: Shape, context: int) -> None:
    import gguf

    file = gguf.GGUFWriter(path, "llama")
    file.add_tokenizer_model("none")
    file.add_vocab_size(shape.vocabulary)
    file.add_context_length(context)
    file.add_block_count(shape.layers)
    file.add_embedding_length(shape.hidden)
    file.add_feed_forward_length(shape.mlp)
    file.add_head_count(shape.heads)
    file.add_head_count_kv(shape.key_heads)
    file.add_rope_dimension_count(shape.head)
    file.add_layer_norm_rms_eps(1e-5)
    for name, rows, columns in _matrices(shape):
        blocks = _random_bytes(rows, columns // 32, 18)  # a scale, then 32 nibbles
        blocks.view(np.float16)[..., 0] = _SCALE
        kind = gguf.GGMLQuantizationType.Q4_0
        file.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=kind)
    places = [f"blk.{layer}.{part}" for layer in range(shape.layers) for part in ("attn", "ffn")]
    for place in (*places, "output"):
        file.add_tensor(f"{place}_norm.weight", np.ones(shape.hidden, np.float32))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def llama_bench(path: Path, **flags: object) -> list[float]:
    """Tokens a second in each of its tests: the median repetition, since the first one compiles."""
    flags |= {"m": path, "ngl": 99, "fa": 1, "r": 7, "o": "json"}
    command = [word for flag, value in flags.items() for word in (f"-{flag}", str(value))]
    done = subprocess.run(["llama-bench", *command], capture_output=True, check=True)
    return [float(np.median(row["samples_ts"])) for row in json.loads(done.stdout)]


def llama_cpp(shape: Shape, contexts: Sequence[int], tokens: int, prompt: int) -> dict[str, float]:
    """Tokens a second, to decode at each context and to prefill."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "llama.gguf")
        _write_gguf(path, shape, max(*contexts, prompt) + tokens)
        found = llama_bench(path, p=0, n=tokens, d=",".join(map(str, contexts)))
        found += llama_bench(path, p=prompt, n=0)
    return dict(zip([*(f"decode-{context}" for context in contexts), f"prefill-{prompt}"], found))


def llama_cpp_batched(
    shape: Shape, counts: Sequence[int], prompt: int, tokens: int
) -> dict[int, tuple[float, float]]:
    """For each number of sequences, generated tokens a second without and with the prompts' time.
    Each is the median of five repetitions."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "llama.gguf")
        _write_gguf(path, shape, prompt + tokens)
        flags = {"m": path, "ngl": 99, "fa": "on", "c": max(counts) * (prompt + tokens)}
        flags |= {"npp": prompt, "ntg": tokens, "npl": ",".join(map(str, [*counts] * 5))}
        command = [word for flag, value in flags.items() for word in (f"-{flag}", str(value))]
        command = ["llama-batched-bench", *command, "--output-format", "jsonl"]
        done = subprocess.run(command, capture_output=True, check=True, text=True)
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]

    def rate(count: int, seconds: str) -> float:
        return count * tokens / float(np.median([x[seconds] for x in rows if x["pl"] == count]))

    return {count: (rate(count, "t_tg"), rate(count, "t")) for count in counts}
