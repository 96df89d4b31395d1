"""Times many sequences at once for a Llama's shape: `generate_batch`, then clients through HTTP.

    python benchmarks/llm_serving.py [--shape 1b] [--file llama.pte] [--peers] [--top-p 0.9]

Rates are of generated tokens, over all sequences. "decode" leaves out the time of the prompts, as
llama.cpp's batched bench does, and "whole" includes it. `--file` is as for llm.py.
Tokens are chosen greedily, unless `--top-p` is given.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from common import hold_clocks
from llm import SHAPES, exported, random_llama
from llm_clients import complete, connect, events, serving
from llm_peers import llama_cpp_batched
from tokenizers import Tokenizer, models

import delegate.llm

_RANDOM = np.random.default_rng(0)


def prompts(count: int, options: argparse.Namespace) -> list[list[int]]:
    """New ones each time, so that no cache is reused."""
    size = SHAPES[options.shape].vocabulary
    return _RANDOM.integers(size, size=(count, options.prompt)).tolist()


def sampling(options: argparse.Namespace) -> dict[str, Any]:
    return {"temperature": 0 if options.top_p is None else 1, "top_p": options.top_p}


def time_batch(file: Path, count: int, options: argparse.Namespace) -> tuple[float, float]:
    """Returns the decode rate and the whole rate."""

    def seconds(tokens: int) -> float:
        batch, began = prompts(count, options), time.perf_counter()
        llm.generate_batch(batch, max_new_tokens=tokens, stop_ids=(), **sampling(options))
        return time.perf_counter() - began

    with delegate.llm.load(file, max_sequences=count) as llm:
        assert llm.max_sequences == count, "the file cannot batch"
        seconds(options.tokens)
        first, whole = (
            statistics.median(seconds(tokens) for _ in range(options.runs))
            for tokens in (1, options.tokens)
        )
    decode, rate = count * (options.tokens - 1) / (whole - first), count * options.tokens / whole
    print(f"generate_batch, {count}: decode {decode:.0f}, whole {rate:.0f} tokens/s", flush=True)
    return decode, rate


def time_clients(file: Path, folder: Path, options: argparse.Namespace) -> float:
    """Each client streams one reply after another, so later prompts arrive under load."""
    words = {f"w{token}": token for token in range(SHAPES[options.shape].vocabulary)}
    Tokenizer(models.WordLevel(words, "w0")).save(str(folder / "tokenizer.json"))
    asked = {"model": file.stem, "max_tokens": options.tokens, "stream": True, **sampling(options)}
    asked |= {"ignore_eos": True, "stream_options": {"include_usage": True}}

    def client(own: list[list[int]]) -> list[float]:
        waits = []
        with contextlib.closing(connect(port)) as connection:
            for prompt in own:
                began = time.perf_counter()
                stream = events(complete(connection, {**asked, "prompt": prompt}))
                next(stream)
                waits.append(time.perf_counter() - began)
                assert list(stream)[-1]["usage"]["completion_tokens"] == options.tokens
        return waits

    count = options.clients
    with (
        serving(file, count, "--tokenizer", folder) as (port, _),
        ThreadPoolExecutor(count) as pool,
    ):
        for runs in (2, options.runs):  # the first compiles
            shares, began = [prompts(runs, options) for _ in range(count)], time.perf_counter()
            waits = np.concatenate(list(pool.map(client, shares))) * 1e3
            rate = len(waits) * options.tokens / (time.perf_counter() - began)
    print(f"{count} streaming clients: whole {rate:.0f} tokens/s")
    print(f"first token: median {np.median(waits):.1f} ms, at most {waits.max():.1f} ms")
    return rate


def compare_with_llama_cpp(
    rates: dict[int, tuple[float, float]], options: argparse.Namespace
) -> None:
    found = llama_cpp_batched(SHAPES[options.shape], [*rates], options.prompt, options.tokens)
    for count, theirs in found.items():
        decode, whole = (f"{x:.0f} (ours {own / x:.2f}x)" for x, own in zip(theirs, rates[count]))
        print(f"llama.cpp, {count}: decode {decode}, whole {whole} tokens/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="1b")
    parser.add_argument("--weights", choices=["int4", "int8", "none"], default="int4")
    parser.add_argument("--precision", choices=["fp16", "fp32"], default="fp16")
    parser.add_argument("--sequences", type=int, nargs="+", default=[16, 32])
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--prompt", type=int, default=128, help="tokens in each prompt")
    parser.add_argument("--tokens", type=int, default=64, help="tokens in each reply")
    parser.add_argument("--top-p", type=float, help="sample, at a temperature of 1")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--file", type=Path, help="is loaded if it exists, and written if not")
    parser.add_argument("--peers", action="store_true", help="also time llama.cpp")
    options = parser.parse_args()

    hold_clocks()
    with tempfile.TemporaryDirectory() as folder:
        file = options.file or Path(folder, "llama.pte")
        if not file.exists():
            context = max(512, options.prompt + options.tokens)
            exported(random_llama(options.shape, None), context, options).save(file)
        counts = sorted({*options.sequences, options.clients})
        rates = {count: time_batch(file, count, options) for count in counts}
        if options.peers:
            compare_with_llama_cpp(rates, options)
        share = time_clients(file, Path(folder), options) / rates[options.clients][1]
        print(f"HTTP has {share:.0%} of generate_batch's whole rate")


if __name__ == "__main__":
    main()
