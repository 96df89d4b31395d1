"""Long service: memory over many calls and loads, and whether repeats are bit-identical.

    python benchmarks/soak.py [--calls 100000] [--loads 500] [--repeats 1000]

Reads the process's memory from /proc, and the GPU's from nvidia-smi if that is there, so nothing
else should use the GPU meanwhile. It fails if memory grows after the first fifth of a phase, or if
any result differs from the first for its input.
"""

import argparse
import gc
import mmap
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from models import Output
from torch import nn

import delegate
from delegate.export import export

CHECKPOINTS = 5
TOLERATED_MIB = 16


class Kernels(nn.Module):
    """The kernels that a transformer lacks, at sizes that take many workgroups."""

    def __init__(self) -> None:
        super().__init__()
        self.convolve, self.project = nn.Conv2d(16, 32, 3), nn.Linear(30 * 30 * 32, 64)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        y = nn.functional.group_norm(self.convolve(x), 4).flatten(1)
        return self.project(y), y.sum(), y.var(1), y.cumsum(1), y.softmax(1), *y.topk(50)


def memory_in_mib() -> dict[str, int]:
    gc.collect()
    found = {"host": int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE >> 20}
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        found["GPU"] = sum(map(int, subprocess.check_output(query, text=True).split()))
    return found


def stays_flat(what: str, count: int, step: Callable[[int], bool]) -> bool:
    """`step` says whether its result was right."""
    start, wrong, readings = time.monotonic(), 0, [memory_in_mib()]
    for part in np.array_split(np.arange(count), CHECKPOINTS):
        wrong += sum(not step(number) for number in part.tolist())
        readings.append(memory_in_mib())
    print(f"{count:,} {what}: {wrong} differed, in {time.monotonic() - start:.0f} s")
    for place in readings[0]:
        series = " ".join(str(reading[place]) for reading in readings)
        print(f"  {place} MiB, at the start and after each fifth: {series}", flush=True)
    growth = max(readings[-1][place] - readings[1][place] for place in readings[0])
    return not wrong and growth <= TOLERATED_MIB


def result(source: delegate.Program | Path, x: np.ndarray, on_gpu: bool = False) -> bytes:
    return b"".join(np.asarray(y).tobytes() for y in delegate.run(source, [x], on_gpu=on_gpu))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("calls", 100_000), ("loads", 500), ("repeats", 1000)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 256}
    bert = hf.BertModel(hf.BertConfig(vocab_size=100, num_hidden_layers=1, **sizes))
    dims = {0: torch.export.Dim("b", min=1, max=4), 1: torch.export.Dim("s", min=1, max=64)}
    random = np.random.default_rng(0)
    inputs = [random.integers(100, size=(b, s)) for b in range(1, 5) for s in range(1, 65)]
    image = random.standard_normal((4, 16, 32, 32), np.float32)
    kernels = export(Kernels().eval(), (torch.from_numpy(image),), fallback=False)
    with tempfile.TemporaryDirectory() as folder:
        path, example = Path(folder) / "model.pte", torch.ones(2, 8, dtype=torch.int64)
        export(Output(bert, "last_hidden_state").eval(), (example,), None, (dims,)).save(path)
        program = delegate.load(path)
        first, first_of_kernels = [result(program, x) for x in inputs], result(kernels, image)

        def call(number: int) -> bool:  # every fourth leaves its result on the GPU
            chosen = random.integers(len(inputs))
            return result(program, inputs[chosen], number % 4 == 0) == first[chosen]

        def repeat(_: int) -> bool:
            both = result(program, inputs[-1]), result(kernels, image)
            return both == (first[-1], first_of_kernels)

        def cycle(_: int) -> bool:
            return result(path, inputs[-1]) == first[-1]

        passed = [
            stays_flat(f"calls at {len(inputs)} shapes", options.calls, call),
            stays_flat("repeats of one input, on two models", options.repeats, repeat),
            stays_flat("loads and closes", options.loads, cycle),
        ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
