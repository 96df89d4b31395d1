"""Shows that loading is linear: CPU time and memory from opening a file to its first result.

    python benchmarks/load_time.py [--nodes 5000 50000] [--graphs layers chain wide]

Each file is loaded in a fresh process, after a small one of its kind has compiled the shaders.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import delegate
from delegate.schema.dtypes import DType
from delegate.schema.graph import Argument, Input, Method, Node, Ref, Symbol, TensorInfo
from delegate.schema.native.writer import write_methods

WIDTH = 8


class Builder:
    def __init__(self) -> None:
        self.x = Ref(0)
        values = TensorInfo(DType.FLOAT32, (4, WIDTH), sizes=("rows", WIDTH))
        symbols = {"rows": Symbol(1, 4, 2)}
        self.method = Method("forward", [values], [], [Input("x", self.x)], [], symbols=symbols)
        self._random = np.random.default_rng(0)

    def weight(self, *shape: int) -> Ref:
        data = self._random.standard_normal(shape, np.float32) / WIDTH
        self.method.values.append(TensorInfo(DType.FLOAT32, shape, memoryview(data.tobytes())))
        return Ref(len(self.method.values) - 1)

    def call(self, name: str, *args: Argument) -> Ref:
        self.method.values.append(TensorInfo(DType.FLOAT32, (4, WIDTH)))
        result = Ref(len(self.method.values) - 1)
        self.method.nodes.append(Node(f"aten.{name}", args, (result,)))
        return result


def layers(build: Builder, nodes: int) -> list[Ref]:
    """Residual layers, each with weights of its own."""
    x = build.x
    for _ in range(nodes // 4):
        y = build.call("linear.default", x, build.weight(WIDTH, WIDTH), build.weight(WIDTH))
        y = build.call("add.Tensor", x, build.call("relu.default", y), 1)
        x = build.call("_softmax.default", y, -1, False)
    return [x]


def chain(build: Builder, nodes: int) -> list[Ref]:
    """Pointwise ops that could all be fused."""
    x = build.x
    for _ in range(nodes // 2):
        x = build.call("mul.Scalar", build.call("tanh.default", x), 1.5)
    return [x]


def wide(build: Builder, nodes: int) -> list[Ref]:
    """Outputs that are all alive at once."""
    scaled = [build.call("mul.Scalar", build.x, 1 + index / nodes) for index in range(nodes // 2)]
    return [build.call("_softmax.default", y, -1, False) for y in scaled]


GRAPHS = {graph.__name__: graph for graph in (layers, chain, wide)}


def write(graph: str, nodes: int, path: Path) -> Path:
    build = Builder()
    build.method.outputs = [*GRAPHS[graph](build, nodes)]
    path.write_bytes(b"".join(write_methods([build.method])))
    return path


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def measure(small: Path, path: Path) -> tuple[float, float, int]:
    inputs = [np.ones((2, WIDTH), np.float32)]
    delegate.run(small, inputs)
    before, start = peak_bytes(), time.process_time()
    program = delegate.load(path)
    loaded = time.process_time()
    delegate.run(program, inputs)
    return loaded - start, time.process_time() - loaded, peak_bytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[5000, 50_000])
    parser.add_argument("--graphs", nargs="+", choices=GRAPHS, default=list(GRAPHS))
    options = parser.parse_args()
    print("| Graph | Nodes | `load`, s | First call, s | Memory, MB |\n|---|---|---|---|---|")
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh,
    ):
        for graph in options.graphs:
            small = write(graph, 400, Path(folder, "small.pte"))
            for nodes in options.nodes:
                path = fresh.submit(write, graph, nodes, Path(folder, "large.pte")).result()
                load, first, memory = fresh.submit(measure, small, path).result()
                row = f"{graph} | {nodes:,} | {load:.2f} | {first:.2f} | {memory / 1e6:.0f}"
                print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
