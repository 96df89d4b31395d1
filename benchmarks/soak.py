"""Long service: memory over many calls and loads, and whether repeats are bit-identical.

    python benchmarks/soak.py [--calls 100000] [--loads 500] [--repeats 1000]

Reads the process's memory from /proc, and the GPU's from nvidia-smi if that is there.
"""

import argparse
import gc
import mmap
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from models import Output

import delegate
from delegate.export import export


def memory() -> str:
    gc.collect()
    text = f"host {int(Path('/proc/self/statm').read_text().split()[1]) * mmap.PAGESIZE >> 20} MiB"
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader"]
        text += f", GPU {subprocess.check_output(query, text=True).strip()}"
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("calls", 100_000), ("loads", 500), ("repeats", 1000)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 128}
    bert = hf.BertModel(hf.BertConfig(vocab_size=100, num_hidden_layers=1, **sizes))
    dims = {0: torch.export.Dim("b", min=1, max=4), 1: torch.export.Dim("s", min=1, max=64)}
    random = np.random.default_rng(0)
    inputs = [[random.integers(100, size=(b, s))] for b in range(1, 5) for s in range(1, 65)]
    with tempfile.TemporaryDirectory() as folder:
        path, example = Path(folder) / "model.pte", torch.ones(2, 8, dtype=torch.int64)
        export(Output(bert, "pooler_output").eval(), (example,), None, (dims,)).save(path)
        with delegate.load(path) as program:
            for each in inputs:  # compiles every route
                delegate.run(program, each)
            print(f"at the start: {memory()}")
            for call in range(1, options.calls + 1):
                delegate.run(program, inputs[random.integers(len(inputs))])
                if call in (options.calls // 2, options.calls):
                    print(f"after {call:,} calls with changing shapes: {memory()}")
            results = {program(*inputs[-1]).tobytes() for _ in range(options.repeats)}
            print(f"{options.repeats:,} repeats of one input gave {len(results)} distinct results")
        for load in range(1, options.loads + 1):
            delegate.run(path, inputs[-1])
            if load in (options.loads // 2, options.loads):
                print(f"after {load:,} loads and closes: {memory()}")


if __name__ == "__main__":
    main()
