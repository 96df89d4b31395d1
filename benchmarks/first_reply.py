"""Times a language model's first reply, most of which is spent compiling shaders, and its second.

python benchmarks/first_reply.py FILE [--prompt TOKENS]
"""

import argparse
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import delegate.llm
from delegate.runtime.backends.interface import Pipeline, Source
from delegate.runtime.backends.python_api import PythonGpu


@dataclass
class Timer:
    wall: float = 0
    cpu: float = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        wall, cpu = time.perf_counter(), time.process_time()
        yield
        self.wall += time.perf_counter() - wall
        self.cpu += time.process_time() - cpu

    def __str__(self) -> str:
        return f"{self.wall:.1f} s, with {self.cpu:.1f} s of CPU"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    parser.add_argument("--prompt", type=int, default=40, help="its length in tokens")
    options = parser.parse_args()
    first, compiling, second, pipelines = Timer(), Timer(), Timer(), PythonGpu.pipelines

    def timed_pipelines(gpu: PythonGpu, sources: Sequence[Source]) -> list[Pipeline]:
        with compiling.running():
            return pipelines(gpu, sources)

    with first.running(), patch.object(PythonGpu, "pipelines", timed_pipelines):
        llm = delegate.llm.load(options.file)
        list(llm.generate([1] * options.prompt, 16, stop_ids=()))
    with llm, second.running():
        list(llm.generate([2] * options.prompt, 16, stop_ids=()))
    print(f"first reply: {first}\n  of which compiling: {compiling}\nsecond reply: {second}")


if __name__ == "__main__":
    main()
