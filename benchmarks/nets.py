"""Times whole models beside the peers, host array to host array, after checking our result.

python benchmarks/nets.py [--only NAME ...] [--no-peers] [--profiles] [--out FOLDER]
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peers
from common import hold_clocks, median_ms

from delegate.compiler.passes.liveness import lifetimes
from delegate.ops.ir.sizes import highest


class Row(NamedTuple):
    model: str
    batch: int
    size: int
    precision: str
    headline: bool  # counts towards the geometric mean

    @property
    def name(self) -> str:
        return f"{self.model}-{self.batch}x{self.size}-{self.precision}"


_HEADLINE = [
    ("mobilenet_v2", 1, 224),
    ("resnet50", 1, 224),
    ("resnet50", 32, 224),
    ("minilm", 1, 128),
    ("bert_base", 1, 128),
    ("bert_base", 32, 128),
    ("vit_b16", 1, 224),
]
_OTHERS = [
    ("convnext_tiny", 1, 224),
    ("whisper_tiny_encoder", 1, 3000),
    ("unet", 1, 256),
    ("bert_base", 1, 77),
    ("resnet50", 1, 225),
]
ROWS = [Row(*row, precision, True) for row in _HEADLINE for precision in ("fp32", "fp16")]
ROWS += [Row(*row, "fp32", False) for row in _OTHERS]
_OPENED_TWICE = "bert_base-1x128-fp32"
_TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2}


def export_ours(row: Row, folder: Path) -> None:
    import torch
    from models import build

    from delegate.export import export

    torch.set_num_threads(4 if row.batch > 1 else 1)
    model, x = build(*row[:3])
    with torch.no_grad():
        np.savez(folder / row.name, x=x.numpy(), y=model(x).numpy())
    export(model, (x,), precision=row.precision, fallback=False).save(folder / f"{row.name}.pte")


def export_peer(row: Row, folder: Path) -> None:
    import torch
    from models import build

    torch.set_num_threads(1)
    model, x = build(*row[:3])
    if row.precision == "fp16":
        model, x = model.half(), x.half() if x.is_floating_point() else x
    np.save(folder / f"{row.name}.npy", x.numpy())
    peers.export_onnx(model, x, folder / f"{row.name}.onnx")


def time_ours(row: Row, folder: Path, profiles: Path | None) -> dict[str, float]:
    import delegate.runtime.backends.wgpu  # imports are not timed, for either side

    data = np.load(folder / f"{row.name}.npz")
    x, want = data["x"], data["y"]
    start = time.perf_counter()
    with delegate.load(folder / f"{row.name}.pte") as program:
        (got,) = delegate.run(program, [x])
        first = time.perf_counter() - start
        scale = np.abs(want).max()
        error = float(np.abs(got - want).max() / scale)
        if not (scale > 1e-2 and error <= _TOLERANCES[row.precision]):
            raise AssertionError(f"off by {error:.1e} of the largest magnitude, {scale:.1e}")
        result = {"ms": median_ms(lambda: delegate.run(program, [x])), "first_s": first}
        result |= _memory(program)
        if profiles is not None:
            program.profile([x]).save(profiles / f"{row.name}.json")
    return {**result, "error": error}


def _memory(program: Any) -> dict[str, float]:
    """GPU memory for weights over the file's size, and for activations over their live peak."""
    executor = program._executor("forward")
    spans = lifetimes(executor.plan)
    live = (
        sum(highest(s.nbytes) for s, (first, last) in spans.items() if first <= moment <= last)
        for moment, _ in spans.values()
    )
    weights = program._open().residents.nbytes / len(program._content)
    return {
        "weights_ratio": weights,
        "activations_ratio": executor.workspace.pool.nbytes / max(live),
    }


def time_peer(row: Row, folder: Path) -> dict[str, float]:
    return peers.time_onnx_runtime(folder / f"{row.name}.onnx", np.load(folder / f"{row.name}.npy"))


def time_cuda(row: Row) -> dict[str, float]:
    import torch
    from models import build

    if row.precision != "fp32" or not torch.cuda.is_available():
        return {}
    return {"cuda_ms": peers.time_cuda_graph(*build(*row[:3]))}


def _pool(workers: int | None) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))


def _alone(function: Callable[..., dict[str, float]], *args: Any) -> dict[str, float]:
    """Each timing gets a fresh process, so that none inherits a device or its caches."""
    with _pool(1) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the rows' names")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--profiles", action="store_true", help="save Chrome traces under --out")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    rows = [row for row in ROWS if any(part in row.name for part in options.only)]
    results: dict[Row, dict[str, float]] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with _pool(os.cpu_count()) as pool:
            exporters = [export_ours] if options.no_peers else [export_peer, export_ours]
            jobs = [pool.submit(export, row, folder) for export in exporters for row in rows]
            hold_clocks()
        for error in filter(None, (job.exception() for job in jobs)):
            print(f"an export failed: {error!r}")
        for row in rows:
            try:
                if row.name == _OPENED_TWICE and not options.no_peers:  # warms the driver's cache
                    _alone(time_ours, row, folder, None)
                    _alone(time_peer, row, folder)
                result = _alone(time_ours, row, folder, options.out if options.profiles else None)
                if not options.no_peers:
                    result |= _alone(time_peer, row, folder) | time_cuda(row)
                    result["speedup"] = result["ort_ms"] / result["ms"]
            except Exception as error:  # the other rows are still worth their time
                print(f"{row.name} failed: {error!r:.600}")
                continue
            results[row] = result
            print(f"{row.name:36}", *(f"{key} {value:<8.3g}" for key, value in result.items()))
    table = [row._asdict() | result for row, result in results.items()]
    (options.out / "nets.json").write_text(json.dumps(table, indent=1))
    speedups = [r["speedup"] for row, r in results.items() if row.headline and "speedup" in r]
    if speedups:
        mean = statistics.geometric_mean(speedups)
        print(f"over {len(speedups)} rows: geometric mean {mean:.2f}x, worst {min(speedups):.2f}x")
    raise SystemExit(len(results) < len(rows))


if __name__ == "__main__":
    main()
