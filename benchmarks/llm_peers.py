"""Times llama.cpp's Vulkan back end on a Llama's shape.

It gets random 4-bit weights in groups of 32, and reads the logits back on every step.
It needs `llama-bench` and `llama-batched-bench` on the path, and the `gguf` package.
"""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from random_gguf import Shape, write_gguf

REPETITIONS = 7


def llama_bench(path: Path, **flags: object) -> list[float]:
    """Tokens a second in each of its tests: the median repetition, since the first one compiles."""
    flags |= {"m": path, "ngl": 99, "fa": 1, "r": REPETITIONS, "o": "json"}
    command = [word for flag, value in flags.items() for word in (f"-{flag}", str(value))]
    done = subprocess.run(["llama-bench", *command], capture_output=True, check=True)
    return [float(np.median(row["samples_ts"])) for row in json.loads(done.stdout)]


def llama_cpp(shape: Shape, contexts: Sequence[int], tokens: int, prompt: int) -> dict[str, float]:
    """Tokens a second, to decode at each context and to prefill."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "llama.gguf")
        write_gguf(path, shape, "Q4_0")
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
        write_gguf(path, shape, "Q4_0")
        flags = {"m": path, "ngl": 99, "fa": "on", "c": max(counts) * (prompt + tokens)}
        flags |= {"npp": prompt, "ntg": tokens, "npl": ",".join(map(str, [*counts] * 5))}
        command = [word for flag, value in flags.items() for word in (f"-{flag}", str(value))]
        command = ["llama-batched-bench", *command, "--output-format", "jsonl"]
        done = subprocess.run(command, capture_output=True, check=True, text=True)
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]

    def rate(count: int, seconds: str) -> float:
        return count * tokens / float(np.median([x[seconds] for x in rows if x["pl"] == count]))

    return {count: (rate(count, "t_tg"), rate(count, "t")) for count in counts}
