"""Times decode and prefill for a Llama's shape, with random weights.

    python benchmarks/llm.py [--shape 1b] [--layers N] [--file llama.pte] [--peers]

Most of the time goes to quantizing. `--file` keeps the export for the next run, and `--layers`
makes a shallower model, whose rates are not the full model's.
"""

import argparse
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import hold_clocks, median_ms
from llm_peers import llama_cpp
from random_gguf import Shape

import delegate.llm

SHAPES = {
    "tiny": Shape("llama", 128, 256, 2, 4, 2, 32, 512),
    "1b": Shape("llama", 2048, 8192, 16, 32, 8, 64, 128256),
    "8b": Shape("llama", 4096, 14336, 32, 32, 8, 128, 128256, False),
}
PREFILL = 512
GENERATED = 64
SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {},
    "temperature": {"temperature": 0.8},
    "top-k": {"temperature": 0.8, "top_k": 40},
    "top-p": {"temperature": 0.8, "top_p": 0.9},
}


def llama_config(shape: str, layers: int | None) -> Any:
    from transformers import LlamaConfig

    sizes = SHAPES[shape]
    return LlamaConfig(
        hidden_size=sizes.hidden,
        intermediate_size=sizes.mlp,
        num_hidden_layers=layers or sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.key_heads,
        vocab_size=sizes.vocabulary,
        tie_word_embeddings=sizes.tied,
        max_position_embeddings=131072,
    )


def random_llama(shape: str, layers: int | None) -> Any:
    from transformers import LlamaForCausalLM

    config = llama_config(shape, layers)
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    model.to_empty(device="cpu").requires_grad_(False).tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    parts = [part for weight in model.parameters() for part in weight.data.split(4096)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(_draw, (part.numpy() for part in parts), itertools.count()))
    return model.eval()


def _draw(weight: np.ndarray, seed: int) -> None:
    """Draws values that int4 holds exactly, so the model itself is the dequantized reference."""
    random = np.random.default_rng(seed)
    if weight.ndim == 1:
        weight[:] = random.uniform(0.5, 1.5, weight.shape)
        return
    groups = weight.reshape(-1, 32)
    groups[:] = random.integers(-7, 8, groups.shape, np.int8)
    groups[:, 0] = -8
    groups *= random.choice(np.float32([-5, -4, -3, 3, 4, 5]) / 1024, (len(groups), 1))


def exported(model: Any, context: int, options: argparse.Namespace) -> delegate.Program:
    from delegate.export import export_llm

    weights = None if options.weights == "none" else options.weights
    return export_llm(model, context, weights, options.precision)


def inputs(tokens: np.ndarray, start: int, count: int) -> list[np.ndarray]:
    return [tokens[None, start : start + count], np.array([start])]


def check_slice(tokens: np.ndarray, options: argparse.Namespace) -> None:
    model = random_llama(options.shape, 2)
    calls = [(0, 130), (130, 1), (131, 1), (132, 5), (137, 1)]
    with torch.no_grad():
        expected = model(torch.from_numpy(tokens[None, : sum(calls[-1])])).logits[0].numpy()
    with exported(model, PREFILL, options) as program:
        for start, count in calls:
            (logits,) = delegate.run(program, inputs(tokens, start, count))
            wanted = expected[start + count - 1]
            error = np.abs(logits[0] - wanted).max() / np.abs(wanted).max()
            verdict = "" if error <= 3e-2 else "  WRONG"
            print(f"two layers, {count} tokens at {start}: error {error:.1e}{verdict}", flush=True)


def measure(program: delegate.Program, tokens: np.ndarray, options: argparse.Namespace) -> None:
    def report(name: str, start: int, count: int) -> None:
        call = inputs(tokens, start, count)
        ms = median_ms(lambda: delegate.run(program, call))
        print(f"{name}: {ms:.3f} ms, {1e3 * count / ms:.0f} tokens/s", flush=True)
        if options.profiles:
            profile = program.profile(call)
            options.profiles.mkdir(parents=True, exist_ok=True)
            profile.save(options.profiles / f"llm-{name}.json")
            (options.profiles / f"llm-{name}.txt").write_text(str(profile))
            print(f"  {profile.seconds * 1e3:.3f} ms in {len(profile.dispatches)} dispatches")

    llm = delegate.llm.load(program)
    report(f"prefill-{PREFILL}", 0, PREFILL)
    for context in options.contexts:
        for start in range(0, context, PREFILL):
            delegate.run(program, inputs(tokens, start, min(PREFILL, context - start)))
        report(f"decode-{context}-repeated", context, 1)
        began = time.perf_counter()
        for start in range(context, context + GENERATED):
            delegate.run(program, inputs(tokens, start, 1))
        rate = GENERATED / (time.perf_counter() - began)
        print(f"decode-{context}, advancing: {rate:.0f} tokens/s", flush=True)
        for name, settings in SAMPLING.items():
            generated = llm.generate(tokens[:context], 2 * GENERATED, stop_ids=(), **settings)
            times = [time.perf_counter() for _ in generated]
            rate = GENERATED / (times[-1] - times[-1 - GENERATED])
            print(f"generate-{context}, {name}: {rate:.0f} tokens/s")


def measure_peers(options: argparse.Namespace) -> None:
    shape = SHAPES[options.shape]
    shape = shape._replace(layers=options.layers or shape.layers)
    for name, rate in llama_cpp(shape, options.contexts, GENERATED, PREFILL).items():
        print(f"llama.cpp, {name}: {rate:.0f} tokens/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="1b")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--weights", choices=["int4", "int8", "none"], default="int4")
    parser.add_argument("--precision", choices=["fp16", "fp32"], default="fp16")
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 2048])
    parser.add_argument("--file", type=Path, help="is loaded if it exists, and written if not")
    parser.add_argument("--profiles", type=Path, help="a folder for traces")
    parser.add_argument("--no-check", action="store_true", help="skip the two-layer comparison")
    parser.add_argument("--peers", action="store_true", help="also time llama.cpp")
    options = parser.parse_args()

    hold_clocks()
    capacity = max(PREFILL, max(options.contexts) + 2 * GENERATED)
    tokens = np.random.default_rng(0).integers(SHAPES[options.shape].vocabulary, size=capacity)
    if not options.no_check:
        check_slice(tokens, options)
    began = time.perf_counter()
    if options.file and options.file.exists():
        program = delegate.load(options.file)
    else:
        program = exported(random_llama(options.shape, options.layers), capacity, options)
        if options.file:
            program.save(options.file)
    print(f"ready in {time.perf_counter() - began:.1f} s", flush=True)
    with program:
        measure(program, tokens, options)
    if options.peers:
        measure_peers(options)


if __name__ == "__main__":
    main()
