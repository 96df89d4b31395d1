"""Times llama.cpp's Vulkan back end and ONNX Runtime's WebGPU provider on a Llama's shape.

Both get random 4-bit weights in groups of 32, and read the logits back on every step.
llama.cpp needs `llama-bench` on the path, and the `gguf` package.
"""

import json
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import median_ms
from peers import open_webgpu_session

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


def llama_cpp_decode(shape: Shape, contexts: Sequence[int], tokens: int) -> dict[int, float]:
    """Tokens a second at each context: the median repetition, since the first one compiles."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "llama.gguf")
        _write_gguf(path, shape, max(contexts) + tokens)
        flags = {"m": path, "ngl": 99, "fa": 1, "p": 0, "n": tokens, "r": 7, "o": "json"}
        flags["d"] = ",".join(map(str, contexts))
        command = [word for flag, value in flags.items() for word in (f"-{flag}", str(value))]
        done = subprocess.run(["llama-bench", *command], capture_output=True, check=True)
    return {row["n_depth"]: float(np.median(row["samples_ts"])) for row in json.loads(done.stdout)}


class _OnnxLlama:
    """In f16 with int8 activations, from embeddings to the last token's logits, with the fused
    ops that ONNX Runtime's own model builder uses."""

    def __init__(self, shape: Shape, tokens: int) -> None:
        self.nodes: list[Any] = []
        self.weights: dict[str, np.ndarray[Any, Any]] = {}
        hidden, gain = shape.hidden, np.ones(shape.hidden, np.float16)
        table = np.full((tokens, shape.head // 2), 0.7, np.float16)
        heads = {"num_heads": shape.heads, "kv_num_heads": shape.key_heads, "do_rotary": 1}
        stream, (x,) = "x", self._add("SimplifiedLayerNormalization", "x", gain)
        self.caches: dict[str, str] = {}
        for layer in range(shape.layers):
            qkv = self._linear(x, hidden + 2 * shape.key_heads * shape.head, hidden)
            past = f"keys{layer}", f"values{layer}"
            given = qkv, "", "", *past, "last", "total", table, table
            x, *present = self._add("com.microsoft.GroupQueryAttention", *given, count=3, **heads)
            self.caches.update(zip(past, present))
            x, stream = self._add_and_norm(stream, self._linear(x, hidden, hidden), gain)
            gate, up = (self._linear(x, shape.mlp, hidden) for _ in range(2))
            (x,) = self._add("Mul", *self._add("Mul", gate, *self._add("Sigmoid", gate)), up)
            x, stream = self._add_and_norm(stream, self._linear(x, hidden, shape.mlp), gain)
        (x,) = self._add("Slice", x, *np.array([[tokens - 1], [tokens], [1]]))
        self.logits = self._linear(x, shape.vocabulary, hidden)

    def _add(self, kind: str, *given: Any, count: int = 1, **attributes: Any) -> list[str]:
        from onnx import helper

        inputs = [x if isinstance(x, str) else f"weight{id(x)}" for x in given]
        self.weights.update((name, x) for name, x in zip(inputs, given) if not isinstance(x, str))
        outputs = [f"result{len(self.nodes)}_{index}" for index in range(count)]
        domain, _, name = kind.rpartition(".")
        self.nodes.append(helper.make_node(name, inputs, outputs, domain=domain, **attributes))
        return outputs

    def _linear(self, x: str, rows: int, columns: int) -> str:
        scales = np.full(rows * columns // 32, _SCALE, np.float16)
        given = x, _random_bytes(rows, columns // 32, 16), scales
        form = {"N": rows, "K": columns, "bits": 4, "block_size": 32, "accuracy_level": 4}
        return self._add("com.microsoft.MatMulNBits", *given, **form)[0]

    def _add_and_norm(self, stream: str, x: str, gain: Any) -> tuple[str, str]:
        kind = "com.microsoft.SkipSimplifiedLayerNormalization"
        normed, _, _, total = self._add(kind, stream, x, gain, count=4)
        self.nodes[-1].output[1:3] = "", ""  # statistics that inference has no use for
        return normed, total

    def serialized(self, inputs: dict[str, Any], outputs: dict[str, Any]) -> Any:
        from onnx import helper, numpy_helper

        def declared(arrays: dict[str, Any]) -> list[Any]:
            kinds = [helper.np_dtype_to_tensor_dtype(array.dtype) for array in arrays.values()]
            shapes = [array.shape for array in arrays.values()]
            return list(map(helper.make_tensor_value_info, arrays, kinds, shapes))

        weights = [numpy_helper.from_array(array, name) for name, array in self.weights.items()]
        graph = helper.make_graph(self.nodes, "llama", declared(inputs), declared(outputs), weights)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()


def onnx_runtime_prefill(shape: Shape, tokens: int) -> float:
    """Tokens a second. The model must fit in one protobuf message, 2 GB."""
    import onnxruntime as ort

    model = _OnnxLlama(shape, tokens)
    x = np.random.default_rng(0).standard_normal((1, tokens, shape.hidden)).astype(np.float16)
    cache = np.zeros((1, shape.key_heads, tokens, shape.head), np.float16)
    logits, total = np.zeros((1, 1, shape.vocabulary), np.float16), np.array([tokens], np.int32)
    inputs = {"x": x, "last": total - 1} | dict.fromkeys(model.caches, cache)
    outputs = {model.logits: logits} | dict.fromkeys(model.caches.values(), cache)
    session = open_webgpu_session(model.serialized(inputs | {"total": total}, outputs), False)
    binding, on_gpu = session.io_binding(), {}
    for name, array in (*inputs.items(), (model.logits, logits)):
        make = session.create_ortvalue_from_shape_and_type
        on_gpu[name] = make(array.shape, array.dtype.type, "webgpu")
        on_gpu[name].update_inplace(array)
    for name in inputs:
        binding.bind_ortvalue_input(name, on_gpu[name])
    binding.bind_cpu_input("total", total)
    for source, name in (*model.caches.items(), (model.logits, model.logits)):
        binding.bind_ortvalue_output(name, on_gpu[source])
    on_host = ort.OrtValue.ortvalue_from_numpy(logits)

    def call() -> None:
        on_gpu["x"].update_inplace(x)
        session.run_with_iobinding(binding)
        ort.copy_tensors([on_gpu[model.logits]], [on_host])

    rate = 1e3 * tokens / median_ms(call)
    assert np.isfinite(on_host.numpy()).all() and on_host.numpy().any()
    return rate
