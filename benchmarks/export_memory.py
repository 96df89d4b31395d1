"""Measures the memory that exporting a language model takes, beyond mapped files. Linux only.

    python benchmarks/export_memory.py [--shape 1b] [--layers 2 16] [--exact] [--model PATH]

It saves a Llama of that shape in bfloat16, at each depth, and exports the folder in a new process,
whose anonymous memory it samples. This needs no GPU.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from llm import SHAPES, llama_config
from safetensors.torch import save_file
from transformers import LlamaForCausalLM

from delegate.export.quantization.rounding import GROUP

_INTERVAL = 0.01  # seconds between samples


def save_llama(folder: Path, shape: str, layers: int, exact: bool) -> None:
    config = llama_config(shape, layers)
    config.architectures = [LlamaForCausalLM.__name__]
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    groups = 0.02 * torch.randn(31_253, GROUP)  # repeated, since drawing is slow
    if exact:
        groups = (groups * 256).round().clamp(-8, 7).index_fill(1, torch.tensor([0]), -8) / 256
    noise = groups.flatten().bfloat16()
    shards = {}
    for number, (name, weight) in enumerate(model.named_parameters()):
        # Equal weights would be stored once, so each starts elsewhere in the noise.
        values = noise.roll(GROUP * number).repeat(weight.numel() // len(noise) + 1)
        values = values[: weight.numel()]
        shards[name] = f"model-{number}.safetensors"
        save_file({name: values.view(weight.shape).add_(weight.dim() == 1)}, folder / shards[name])
    index = json.dumps({"metadata": {}, "weight_map": shards})
    (folder / "model.safetensors.index.json").write_text(index, encoding="utf-8")


def measure(model: Path, output: Path) -> str:
    command = [sys.executable, "-m", "delegate", "export", str(model), "-o", str(output)]
    began, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text(encoding="utf-8")
            peak = max(peak, sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))))
            time.sleep(_INTERVAL)
    if process.returncode:
        sys.exit(process.returncode)
    seconds, size = time.perf_counter() - began, output.stat().st_size
    return f"peak {peak * 1024 / 1e9:.2f} GB, {seconds:.0f} s, a file of {size / 1e9:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="1b")
    parser.add_argument("--layers", type=int, nargs="+", help="default: 2, and the shape's own")
    parser.add_argument("--model", type=Path, help="measures this model instead")
    parser.add_argument(
        "--exact", action="store_true", help="weights that int4 holds exactly, which round faster"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, output = Path(name), Path(name, "model.pte")
        if options.model:
            print(f"{options.model}: {measure(options.model, output)}")
            return
        for layers in options.layers or (2, SHAPES[options.shape].layers):
            save_llama(folder, options.shape, layers, options.exact)
            print(f"{options.shape}, {layers} layers: {measure(folder, output)}", flush=True)


if __name__ == "__main__":
    main()
