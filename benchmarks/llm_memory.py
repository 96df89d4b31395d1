"""The memory that loading a language model and generating from it take, in a fresh process.

    python benchmarks/llm_memory.py llama.pte

GPU memory is read from nvidia-smi, so it counts the driver's own, and nothing else may allocate.
"""

import resource
import subprocess
import sys
import time
from pathlib import Path

import delegate.llm


def gpu_megabytes() -> float:
    command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(command).split())) * 2**20 / 1e6


def main() -> None:
    path, before, began = Path(sys.argv[1]), gpu_megabytes(), time.perf_counter()
    with delegate.llm.load(path) as llm:
        delegate.run(llm.program, [[[1]], [0]])
        ready = time.perf_counter() - began
        list(llm.generate([1] * min(600, llm.max_context - 4), 4, stop_ids=()))
        used, file = gpu_megabytes() - before, path.stat().st_size / 1e6
        states = llm.program._traces["forward"].states
        cache = sum(old.numel * old.dtype.bits for old, _ in states) / 8e6
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(f"file {file:.0f} MB, cache {cache:.0f} MB, first token after {ready:.1f} s")
    print(f"GPU memory: {used:.0f} MB, which is {used - file - cache:.0f} besides those")
    print(f"peak host memory: {host:.0f} MB, which is {host - file:.0f} besides the file")


if __name__ == "__main__":
    main()
