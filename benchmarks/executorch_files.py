"""Times ExecuTorch's export of a model beside our own export of it, both run by `delegate`.

    python -m benchmarks.executorch_files make FOLDER    (needs ExecuTorch)
    python -m benchmarks.executorch_files time FOLDER    (needs a GPU)

The models have their full size. Their weights repeat a short random sequence, so that the files
compress well enough to be carried from one machine to the other.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
import transformers

import delegate
from benchmarks.common import hold_clocks, median_ms
from delegate.export import export

PERIOD = 4099  # a prime, so that no two rows of a weight start alike


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs)[0]


def build(name: str) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    random = np.random.default_rng(0)
    model: torch.nn.Module
    if name == "resnet-50":
        model = transformers.ResNetForImageClassification(
            transformers.ResNetConfig(num_labels=1000)
        )
        inputs = [random.standard_normal((1, 3, 224, 224), np.float32)]
    else:
        model = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)
        inputs = [random.integers(30_000, size=(1, 128)), np.ones((1, 128), np.int64)]
    for parameter in model.requires_grad_(False).parameters():
        sequence = random.standard_normal(PERIOD, np.float32)
        values = torch.from_numpy(np.resize(sequence - sequence.mean(), parameter.shape))
        if parameter.dim() > 1:
            parameter.copy_(values * 0.5 / parameter[0].numel() ** 0.5)
        else:  # the scale of a norm, which starts as ones, or a bias
            parameter.copy_(parameter.eq(1).all() + 0.1 * values)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):  # folding its scale would undo the repetition
            module.weight.fill_(1.5)
    return FirstOutput(model).eval(), tuple(map(torch.from_numpy, inputs))


def make(name: str, path: Path) -> None:
    from executorch import exir
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

    program = torch.export.export(*build(name))
    edge = exir.to_edge_transform_and_lower(program, partitioner=[VulkanPartitioner()])
    path.write_bytes(gzip.compress(edge.to_executorch().buffer, 6))


def checked_ms(program: delegate.Program, inputs: list[np.ndarray], expected: np.ndarray) -> float:
    error = np.abs(delegate.run(program, inputs)[0] - expected).max() / np.abs(expected).max()
    assert error <= 1e-3 and not program.fallback_ops, (error, program.fallback_ops)
    return median_ms(lambda: delegate.run(program, inputs), seconds=1)


def compare(name: str, path: Path) -> None:
    hold_clocks()
    model, inputs = build(name)
    arrays, expected = [x.numpy() for x in inputs], model(*inputs).numpy()
    with delegate.load(gzip.decompress(path.read_bytes())) as program:
        theirs = checked_ms(program, arrays, expected)
    with export(model, inputs, fallback=False) as program:
        ours = checked_ms(program, arrays, expected)
    print(f"{name}: ExecuTorch's file {theirs:.3f} ms, ours {ours:.3f} ms, {theirs / ours:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("make", "time"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", default=["resnet-50", "bert-base"])
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for model_name in options.models:
        action = make if options.action == "make" else compare
        action(model_name, options.folder / f"{model_name}.pte.gz")
