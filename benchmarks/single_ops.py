"""Single kernels by GPU time, beside PyTorch on CUDA, and the host's costs by the wall clock.

python benchmarks/single_ops.py [matmul] [streaming] [one_call] [changing_shapes]
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from common import hold_clocks, median_ms, once_ms, one_op
from models import build
from torch.nn import functional as F

import delegate
from delegate.export import export

_STREAMED = (32768, 4096)  # 512 MiB, ten times the cache


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs)


def gpu_seconds(function: Callable[..., Any], *inputs: torch.Tensor) -> float:
    """Our best time of three, once the result is seen to match."""
    with export(_Function(function).eval(), inputs) as program:
        got, want = torch.from_numpy(program(*inputs)), function(*inputs)
        assert (got - want).abs().max() <= 1e-4 * want.abs().max()
        return min(program.profile(inputs).seconds for _ in range(3))


def cuda_seconds(function: Callable[..., Any], *inputs: torch.Tensor) -> float:
    if not torch.cuda.is_available():
        return float("nan")
    on_gpu = [x.cuda() for x in inputs]

    def ten_calls() -> None:
        for _ in range(10):
            function(*on_gpu)
        torch.cuda.synchronize()

    return median_ms(ten_calls, 0.05) / 1e4


def matmul() -> None:
    a, b = torch.randn(2, 4096, 4096)
    ours, cuda = (2 * 4096**3 / f(torch.mm, a, b) / 1e12 for f in (gpu_seconds, cuda_seconds))
    print(f"fp32 matmul of 4096: {ours:.1f} TFLOP/s (cuBLAS {cuda:.1f})")


def streaming() -> None:
    x = torch.randn(_STREAMED)
    copy = 2 * x.nbytes / cuda_seconds(torch.clone, x)
    print(f"CUDA copy: {copy / 1e9:.0f} GB/s")
    cases: dict[str, Callable[..., Any]] = {
        "pointwise chain": lambda x: F.gelu(x * 1.5 + 0.25).clamp(max=3) - x,
        "layer norm": lambda x: F.layer_norm(x, x.shape[1:]),
        "RMS norm": lambda x: F.rms_norm(x, x.shape[1:]),
        "softmax": lambda x: x.softmax(-1),
        "softmax, rows of 128": lambda x: x.view(-1, 128).softmax(-1),
    }
    for name, function in cases.items():
        rate = 2 * x.nbytes / gpu_seconds(function, x)
        print(f"{name}: {rate / 1e9:.0f} GB/s, {rate / copy:.0%} of the copy")


def one_call() -> None:
    program, x = one_op("aten.relu.default", [[1024]], [1024]), [np.ones(1024, np.float32)]
    print(f"a one-op program: {median_ms(lambda: delegate.run(program, x)):.3f} ms a call")


def changing_shapes() -> None:
    model, x = build("bert_base", 2, 128)
    dims = {
        0: torch.export.Dim("batch", min=1, max=8),
        1: torch.export.Dim("length", min=1, max=512),
    }
    program = export(model, (x,), dynamic_shapes=(dims,))
    calls = [[np.ones((1, length), np.int32)] for length in range(20, 220)]
    for inputs in calls:  # compiles every route; only the last 64 shapes are remembered
        delegate.run(program, inputs)
    changed, steady = [], []
    for inputs in calls:
        changed.append(once_ms(delegate.run, program, inputs))
        steady.append(once_ms(delegate.run, program, inputs))
    typical, slow = np.quantile(np.subtract(changed, steady), [0.5, 0.95])
    print(f"BERT-base with dynamic shapes, 128 tokens: {steady[128 - 20]:.2f} ms")
    print(f"a new shape: {typical:.2f} ms extra, {slow:.2f} at the 95th percentile")


if __name__ == "__main__":
    hold_clocks()
    sections = {f.__name__: f for f in (matmul, streaming, one_call, changing_shapes)}
    for name in sys.argv[1:] or sections:
        sections[name]()
