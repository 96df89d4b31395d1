"""Longer checks of GGUF files and of experts: `pytest tests/llm/weight_sweep.py`.

Those against llama.cpp need its `llama-debug`, `llama-quantize` and `llama-tokenize` on the path.
"""

import json
import subprocess

import numpy as np
import pytest
import torch
from families import check_logits, on_the_grid, tiny
from gguf_files import write_gguf
from test_gguf import ARCHITECTURES, TEXT, gemma4_tokenizer, model_for, trained_tokenizer

from delegate.export import export_llm
from delegate.export.gguf.file import GgufFile
from delegate.export.gguf.model import model_of
from delegate.export.gguf.tokenizer import tokenizer_of

CALLS = [(0, 150), (150, 1), (151, 3)]  # the first takes the tiles
SIZES = {"num_key_value_heads": 2, "num_experts_per_tok": 2, "head_dim": 16}
LOCAL, QWEN = SIZES | {"num_local_experts": 4}, {"num_experts": 16, "moe_intermediate_size": 64}
# Rows that the K types divide, and for Gemma 4 the published heads.
WIDE = {"hidden_size": 256, "initializer_range": 0.05, "max_position_embeddings": 256}
HEADS = WIDE | {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 2}
REQUANTIZED = {
    "gemma4_text/edge": HEADS | {"hidden_size_per_layer_input": 256, "num_key_value_heads": 1},
    "gemma4_text/mixture": HEADS,
    "granitemoehybrid/dense": WIDE,
    "granitemoehybrid/mixture": WIDE,
    "lfm2_moe": WIDE,
}
MIXTURES = {  # with the most dispatches that a layer's second half may take for one token
    "qwen3_moe": (SIZES | QWEN | {"norm_topk_prob": True}, 5),
    "qwen2_moe": (SIZES | QWEN | {"shared_expert_intermediate_size": 64}, 8),
    "mixtral": (LOCAL, 5),
    "granitemoe": (LOCAL, 5),
    "gpt_oss": (LOCAL, 6),
    "llama4_text": (LOCAL | {"intermediate_size_mlp": 64}, 8),
    "glm4_moe": (
        SIZES | {"n_routed_experts": 8, "moe_intermediate_size": 32, "first_k_dense_replace": 0},
        20,
    ),
}


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_llama_cpp_reads_the_same_model(family, tmp_path):
    tokenizer, text = trained_tokenizer(), "some longer words, 12 of them"
    model = model_for(family, vocab_size=len(tokenizer))
    path = write_gguf(tmp_path / "model.gguf", model, lambda name: "F32", tokenizer, "smollm")
    command = [
        "llama-debug",
        "-m",
        path,
        "-p",
        text,
        "--save-logits",
        "--logits-output-dir",
        tmp_path,
    ]
    exact = ["-t", "1", "-c", "64", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    subprocess.run([*command, *exact], check=True, capture_output=True)
    expected = np.fromfile(tmp_path / "llamacpp-model.bin", np.float32)
    with torch.no_grad():
        found = model_of(GgufFile(str(path)))(torch.tensor([tokenizer.encode(text)])).logits[0, -1]
    np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_an_exported_file_matches_its_dequantized_model(family, tmp_path):
    model = model_for(family, max_position_embeddings=64)
    path = write_gguf(
        tmp_path / "model.gguf", model, lambda name: "Q4_1" if "v" in name else "Q5_0"
    )
    with export_llm(path, 48, precision="fp32") as program:
        check_logits(model, program, 1e-3, [(0, 3), (3, 1)])


@pytest.mark.parametrize("family", REQUANTIZED)
def test_a_file_from_llama_quantize_keeps_its_size_and_values(family, tmp_path):
    tokenizer, path = trained_tokenizer(), tmp_path / "Q4_K_M.gguf"
    tokenizer.add_tokens([f"<{n}>" for n in range(len(tokenizer), 512)])
    model = model_for(family, **REQUANTIZED[family], vocab_size=len(tokenizer))
    floats = write_gguf(tmp_path / "F32.gguf", model, lambda name: "F32", tokenizer, "smollm")
    subprocess.run(["llama-quantize", floats, path, "Q4_K_M", "1"], check=True, capture_output=True)
    with export_llm(path, 160, precision="fp32") as program:
        check_logits(model_of(GgufFile(str(path))), program, 1e-3, CALLS)
        program.save(saved := tmp_path / "model.pte")
    tables = 2 * 160 * (256 + 512) * 4  # the most that the rotary embeddings take
    assert saved.stat().st_size < 1.1 * path.stat().st_size + tables


def test_llama_cpp_gives_the_same_tokens_for_gemma4(tmp_path):
    tokenizer, text = gemma4_tokenizer(), f" {TEXT}\n\n\n words<turn|></s><eos>"
    model = model_for("gemma4_text/dense", vocab_size=len(tokenizer))
    path = write_gguf(tmp_path / "model.gguf", model, lambda name: "F32", tokenizer, "gemma4")
    command = ["llama-tokenize", "-m", path, "-p", text, "--ids", "--log-disable"]
    expected = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert tokenizer_of(GgufFile(str(path))).encode(text) == expected


@pytest.mark.parametrize("family", MIXTURES)
def test_a_mixture_in_int4(family, tmp_path):
    settings, most = MIXTURES[family]
    model = on_the_grid(tiny(family, **settings))
    model.save_pretrained(tmp_path)
    with export_llm(tmp_path, 160, "int4", "fp32") as program:
        check_logits(model, program, 1e-3, CALLS)
        profile = program.profile([np.ones((1, 1), np.int64), np.array([0])])
    routes = [dispatch.route for dispatch in profile.dispatches]
    first, second = (i for i, route in enumerate(routes) if route == "attention/decode")
    assert second - first - 4 <= most, routes[first:second]
