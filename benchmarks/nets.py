"""Times whole models beside the peers, host array to host array, after checking our result.

python benchmarks/nets.py [--only NAME ...] [--onnx-runtime] [--profiles] [--out FOLDER]

Each model has a process. All prepare side by side, and then they time one after another.
"""

import argparse
import copy
import json
import os
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import peers
from common import hold_clocks, median_ms
from taking_turns import alone, default_jobs, in_processes

import delegate


class Case(NamedTuple):
    model: str
    batch: int
    size: int
    group: str = "others"  # whose shapes the cost model is not fitted to
    peer_only: bool = False  # ONNX Runtime has a process of its own

    @property
    def name(self) -> str:
        return f"{self.model}-{self.batch}x{self.size}"


CASES = [
    Case("mobilenet_v2", 1, 224, "headline"),
    Case("resnet50", 1, 224, "headline"),
    Case("resnet50", 32, 224, "headline"),
    Case("minilm", 1, 128, "headline"),
    Case("bert_base", 1, 128, "headline"),
    Case("bert_base", 32, 128, "headline"),
    Case("vit_b16", 1, 224, "headline"),
    Case("convnext_tiny", 8, 224),
    Case("densenet121", 4, 224),
    Case("efficientnet_b0", 16, 224),
    Case("resnext50", 8, 224),
    Case("swin_tiny", 4, 224),
    Case("dinov2_small", 1, 518),
    Case("unet", 1, 256),
    Case("r3d_18", 2, 112),
    Case("gpt2", 4, 256),
    Case("modernbert_base", 1, 2048),
    Case("bilstm", 8, 96),
    Case("whisper_tiny_encoder", 1, 3000),
    Case("wav2vec2_base", 1, 80000),
]
TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2}
_SECONDS = 0.15  # of each timing
Calls = dict[str, list[Callable[[], Any]]]  # by column; the fastest of each counts


def _in_precision(model: Any, x: Any, precision: str) -> tuple[Any, Any]:
    """As the peers run it: in fp16 they take float16 inputs, while ours stay float32."""
    if precision == "fp32":
        return model, x
    return copy.deepcopy(model).half(), x.half() if x.is_floating_point() else x


def _onnx_runtime(model: Any, x: Any, precision: str) -> Calls:
    model, x = _in_precision(model, x, precision)
    with tempfile.TemporaryDirectory() as folder:
        peers.export_onnx(model, x, Path(folder, "model.onnx"))
        return {"ort_ms": peers.onnx_runtime_calls(Path(folder, "model.onnx"), x.numpy())}


def our_programs(exported: delegate.Program, precision: str) -> dict[str, delegate.Program]:
    """By column: on the default backend, and on wgpu too if that is another."""
    programs = {"ms": copy.copy(exported)}
    if programs["ms"]._open().device.gpu.library != "wgpu":
        with mock.patch.dict(os.environ, DELEGATE_BACKEND="wgpu"):
            programs["wgpu_ms"] = copy.copy(exported)
            programs["wgpu_ms"]._open()
    return programs


def measure(options: argparse.Namespace, case: Case) -> dict[str, dict[str, float]]:
    import torch
    from models import build

    from delegate.export import export

    torch.set_num_threads(2)
    torch.backends.cudnn.allow_tf32 = False
    model, x = build(*case[:3])
    rows: dict[str, dict[str, float]] = {precision: {} for precision in TOLERANCES}
    calls: dict[str, Calls] = {precision: {} for precision in TOLERANCES}
    profiled: dict[str, delegate.Program] = {}
    has_cuda = torch.cuda.is_available() and not case.peer_only
    on_device = copy.deepcopy(model).cuda() if has_cuda else model
    for precision, row in rows.items():
        if case.peer_only:
            calls[precision] = _onnx_runtime(model, x, precision)
            continue
        with torch.no_grad():
            want = on_device(x.cuda() if has_cuda else x).cpu().numpy()
        exported = export(model, (x,), precision=precision, fallback=False, check=False)
        programs = our_programs(exported, precision)
        profiled[precision], row["scale"] = programs["ms"], float(np.abs(want).max())
        calls[precision] = {k: [partial(delegate.run, p, [x.numpy()])] for k, p in programs.items()}
        errors = [np.abs(call()[0] - want).max() for (call,) in calls[precision].values()]
        row["error"] = float(np.max(errors)) / row["scale"]
        if has_cuda:
            calls[precision]["cuda_ms"] = [
                peers.cuda_graph_call(*_in_precision(on_device, x, precision))
            ]
    with alone():
        for precision, row in rows.items():
            for column, some in calls[precision].items():
                row[column] = min(median_ms(call, _SECONDS) for call in some)
            if options.profiles and precision in profiled:
                profiled[precision].profile([x]).save(options.out / f"{case.name}-{precision}.json")
    return rows


def summary(table: list[dict[str, Any]]) -> dict[str, tuple[float, float]]:
    """The geometric mean and the worst of each group's speeds over each peer's."""
    ratios: dict[str, list[float]] = {}
    for row in table:
        for peer in ("cuda", "ort"):
            for ours in ("ms", "wgpu_ms"):
                if f"{peer}_ms" in row and ours in row:
                    name = (
                        f"{row['group']}, {row['precision']}, {peer}{', on wgpu' * (ours != 'ms')}"
                    )
                    ratios.setdefault(name, []).append(row[f"{peer}_ms"] / row[ours])
    return {name: (statistics.geometric_mean(x), min(x)) for name, x in sorted(ratios.items())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the models' names")
    parser.add_argument("--onnx-runtime", action="store_true", help="time it on the headline rows")
    parser.add_argument("--profiles", action="store_true", help="save Chrome traces under --out")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--jobs", type=int, default=default_jobs(), help="each takes a few GB")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    cases = [case for case in CASES if any(part in case.name for part in options.only)]
    if options.onnx_runtime:
        cases += [case._replace(peer_only=True) for case in cases if case.group == "headline"]
    hold_clocks()
    rows: dict[str, dict[str, Any]] = {}
    failures = []
    for case, result in zip(cases, in_processes(partial(measure, options), cases, options.jobs)):
        if isinstance(result, BaseException):
            failures.append(f"{case.name}: {result!r:.600}")
            continue
        for precision, figures in result.items():
            labels = dict(zip(case._fields[:4], case), precision=precision)
            rows.setdefault(f"{case.name}-{precision}", labels).update(figures)
    table = []
    for name, row in rows.items():
        print(f"{name:34}", *(f"{k} {v:<7.3g}" for k, v in row.items() if isinstance(v, float)))
        if row.get("scale", 0) > 1e-2 and row["error"] <= TOLERANCES[row["precision"]]:
            table.append(row)
        else:
            failures.append(f"{name}: the result is wrong, or too small to judge")
    (options.out / "nets.json").write_text(json.dumps(table, indent=1))
    for name, (mean, worst) in summary(table).items():
        print(f"{name}: geometric mean {mean:.2f}x, worst {worst:.2f}x")
    raise SystemExit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
