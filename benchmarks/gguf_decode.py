"""Times decoding from a GGUF file, beside llama.cpp on the same file.

    python benchmarks/gguf_decode.py [--shapes llama-1b qwen3-0.6b ...] [--file model.gguf]

The files have random weights, in the types that llama-quantize picks for Q4_K_M. It needs
`llama-bench`, built for Vulkan, on the path, and 45 GB of disk for the default shapes. They are all
exported first, side by side, and then timed one by one.

`decode` reads the logits back for each token, as llama-bench does; `generate` picks on the GPU.
The error is that of the logits against PyTorch on the dequantized weights; fp16 allows 3e-2.
"""

import argparse
import multiprocessing
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import hold_clocks
from llm import inputs
from llm_peers import REPETITIONS, llama_bench
from random_gguf import Shape, write_gguf

import delegate.llm
from delegate.export import export_llm
from delegate.export.gguf.file import GgufFile
from delegate.export.gguf.model import model_of

Array = np.ndarray[Any, Any]


SHAPES = {
    "llama-1b": Shape("llama", 2048, 8192, 16, 32, 8, 64, 128256),
    "llama-8b": Shape("llama", 4096, 14336, 32, 32, 8, 128, 128256, False),
    "qwen3-0.6b": Shape("qwen3", 1024, 3072, 28, 16, 8, 128, 151936),
    "gemma3-1b": Shape("gemma3", 1152, 6912, 26, 4, 1, 256, 262144),
    # Qwen3 30B-A3B, with a quarter of its layers. All 48 make a file of 19 GB.
    "qwen3-moe": Shape("qwen3moe", 2048, 768, 12, 32, 4, 128, 151936, False, 128, 8),
}
TINY = {"tiny": Shape("qwen3moe", 256, 96, 2, 2, 1, 64, 512, False, 4, 2)}
_CHECKED = 40  # tokens: all but the last in one call


def prepare(source: Shape | Path, folder: Path, tokens: Array, threads: int) -> tuple[Path, Array]:
    """Writes model.pte. Returns the GGUF file, and PyTorch's logits for the checked calls."""
    torch.set_num_threads(threads)
    folder.mkdir()
    path = source if isinstance(source, Path) else folder / "model.gguf"
    if isinstance(source, Shape):
        write_gguf(path, source)
    export_llm(path, len(tokens), progress=False).save(folder / "model.pte")
    with torch.no_grad():
        model = model_of(GgufFile(str(path)))
        logits = model(torch.from_numpy(tokens[None, :_CHECKED]), logits_to_keep=2).logits
    return path, logits[0].numpy()


def error(program: delegate.Program, tokens: Array, expected: Array) -> float:
    last = len(tokens[:_CHECKED]) - 1
    calls = inputs(tokens, 0, last), inputs(tokens, last, 1)
    found = np.concatenate([delegate.run(program, call)[0] for call in calls])
    return float(np.abs(found - expected).max() / np.abs(expected).max())


def rates(llm: Any, tokens: Array, context: int, count: int) -> dict[str, float]:
    """Tokens a second over `count` steps: the median repetition, as for llama.cpp.

    With 64 steps or more, each position is new to the runtime's cache of recent shapes.
    """

    def rate(steps: Iterable[Any]) -> float:
        times = [time.perf_counter() for _ in steps]  # the first is of the prompt
        return count / (times[-1] - times[0])

    def generate() -> float:
        return rate(llm.generate(tokens[:context], count + 1, stop_ids=()))

    def decode() -> float:  # over the cache that `generate` has filled
        starts = range(context, context + count + 1)
        return rate(delegate.run(llm.program, inputs(tokens, start, 1)) for start in starts)

    return {
        kind.__name__: statistics.median(kind() for _ in range(REPETITIONS))
        for kind in (generate, decode)
    }


def compare(name: str, folder: Path, path: Path, expected: Array, options: Any) -> None:
    tokens, count = sample_tokens(options), options.tokens
    with delegate.llm.load(folder / "model.pte") as llm:
        wrong = error(llm.program, tokens, expected)
        ours = [rates(llm, tokens, context, count) for context in options.contexts]
        profile = llm.program.profile(inputs(tokens, options.contexts[0], 1))
    cost = f"{len(profile.dispatches)} dispatches and {profile.seconds * 1e3:.2f} ms on the GPU"
    print(f"{name}: error {wrong:.1e}; a token takes {cost}", flush=True)
    if options.profiles:
        options.profiles.mkdir(parents=True, exist_ok=True)
        (options.profiles / f"{name}.txt").write_text(str(profile), encoding="utf-8")
    theirs = llama_bench(path, p=0, n=count, d=",".join(map(str, options.contexts)))
    for context, found, peer in zip(options.contexts, ours, theirs):
        ratios = (f"{kind} {rate:.0f} ({rate / peer:.2f}x)" for kind, rate in found.items())
        print(f"  at {context}, tokens/s: llama.cpp {peer:.0f}, {', '.join(ratios)}", flush=True)


def sample_tokens(options: Any) -> Array:
    """As many as the cache must hold."""
    length = max(options.contexts) + 2 * options.tokens
    return np.random.default_rng(0).integers(256, size=length)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES | TINY, default=list(SHAPES))
    parser.add_argument("--layers", type=int, help="each shape's depth; Gemma 3 needs 6 or more")
    parser.add_argument("--file", type=Path, help="times this file instead")
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 2048])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--profiles", type=Path, help="a folder for each shape's time by dispatch")
    options = parser.parse_args()
    if not shutil.which("llama-bench"):
        parser.error("llama-bench is not on the path")
    shapes = {name: (SHAPES | TINY)[name] for name in options.shapes}
    sources: dict[str, Any] = {
        name: shape._replace(layers=options.layers or shape.layers)
        for name, shape in shapes.items()
    }
    sources = {options.file.name: options.file} if options.file else sources
    threads, began = max(1, torch.get_num_threads() // len(sources)), time.perf_counter()
    with tempfile.TemporaryDirectory() as root:
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            jobs = {
                name: pool.submit(
                    prepare, source, Path(root, name), sample_tokens(options), threads
                )
                for name, source in sources.items()
            }
        print(f"exported in {time.perf_counter() - began:.0f} s", flush=True)
        hold_clocks()
        for name, job in jobs.items():
            compare(name, Path(root, name), *job.result(), options)


if __name__ == "__main__":
    main()
