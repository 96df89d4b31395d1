"""A float32 training step beside PyTorch's on CUDA with TF32 off: its time and its peak memory.

    python benchmarks/training.py [resnet18] [bert_lora] [--batch N] [--tiny]

Every side takes its batch from the host and brings the loss back. Without CUDA, only ours runs.
"""

import argparse
import copy
import functools
import gc
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers as hf
from common import hold_clocks, median_ms
from torch import Tensor, nn

import delegate
from delegate.export import export_training


class Case(NamedTuple):
    model: nn.Module
    optimizer: Callable[..., torch.optim.Optimizer]  # from the parameters
    batch: tuple[Tensor, ...]  # the model's inputs, then the labels


def resnet18(size: int | None, tiny: bool) -> Case:
    widths, side = ([4, 8], 16) if tiny else ([64, 128, 256, 512], 224)
    config = hf.ResNetConfig(
        embedding_size=widths[0],
        hidden_sizes=widths,
        depths=[1 if tiny else 2] * len(widths),
        layer_type="basic",
        num_labels=1000,
    )
    optimizer = functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9, weight_decay=1e-4)
    batch = torch.randn(size or 32, 3, side, side), torch.randint(1000, (size or 32,))
    return Case(hf.ResNetForImageClassification(config), optimizer, batch)


class Lora(nn.Module):
    """A frozen linear layer plus a trained product of rank 8, computed as peft does."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        down, up = nn.Linear(base.in_features, 8, False), nn.Linear(8, base.out_features, False)
        nn.init.zeros_(up.weight)
        self.base, self.adapter = base, nn.Sequential(nn.Dropout(0.1), down, up)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.adapter(x) * 2.0


def bert_lora(size: int | None, tiny: bool) -> Case:
    small: Any = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 1}
    model: Any = hf.BertForSequenceClassification(hf.BertConfig(**small if tiny else {}))
    model.bert.requires_grad_(False)
    for attention in (layer.attention.self for layer in model.bert.encoder.layer):
        attention.query, attention.value = Lora(attention.query), Lora(attention.value)
    ids = torch.randint(1000, (size or 8, 8 if tiny else 128))
    batch = ids, torch.ones_like(ids), torch.randint(2, ids.shape[:1])
    return Case(model, functools.partial(torch.optim.AdamW, lr=1e-4), batch)


CASES = {"resnet18": resnet18, "bert_lora": bert_lora}


def loss_fn(model: nn.Module, *batch: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(*batch[:-1]).logits, batch[-1])


def trained(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def exported(case: Case) -> delegate.Program:
    model, optimizer = case.model.train(), case.optimizer(trained(case.model))
    inputs = case.batch[:-1]
    return export_training(
        model, loss_fn, optimizer, case.batch, forward_args=inputs, fallback=False
    )


def ours(case: Case) -> tuple[float, int]:
    """The milliseconds of a step, and the bytes of all its tensors."""
    batch = [x.numpy() for x in case.batch]
    with exported(case) as program:
        time = median_ms(lambda: delegate.run(program, batch, method="step"), 2)
        pool = program._executor("step").workspace.pool
        return time, program._open().persistent.nbytes + pool.nbytes


def pytorch(case: Case, graphed: bool) -> tuple[float, int]:
    """The same, with cuDNN's fastest algorithms. The bytes are the most that torch allocated."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    model: Any = copy.deepcopy(case.model).train().cuda()
    optimizer = case.optimizer(trained(model))
    for group in optimizer.param_groups:
        group["capturable"] = graphed
    on_gpu = [x.cuda() for x in case.batch]

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = loss_fn(model, *on_gpu)
        loss.backward()
        optimizer.step()
        return loss.detach()

    with torch.cuda.stream(torch.cuda.Stream()):  # capturing needs a warm-up on another stream
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()  # the search for algorithms takes far more
    graph = torch.cuda.CUDAGraph()
    if graphed:
        with torch.cuda.graph(graph):
            loss = step()

    def call() -> float:
        for target, source in zip(on_gpu, case.batch):
            target.copy_(source)
        if not graphed:
            return step().item()
        graph.replay()
        return loss.item()

    return median_ms(call, 2), torch.cuda.max_memory_allocated()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--batch", type=int, help="by default 32 images, or 8 texts of 128 tokens")
    parser.add_argument("--tiny", action="store_true", help="small models, to try the script")
    options = parser.parse_args()
    hold_clocks()
    sides: dict[str, Callable[[Case], tuple[float, int]]] = {"delegate": ours}
    if torch.cuda.is_available():
        sides["PyTorch eager"] = functools.partial(pytorch, graphed=False)
        sides["PyTorch, CUDA graph"] = functools.partial(pytorch, graphed=True)
    print("| Step | Run by | ms | Peak MiB |\n|---|---|---|---|")
    for name in options.cases:
        torch.manual_seed(0)
        case = CASES[name](options.batch, options.tiny)
        for side, measure in sides.items():
            gc.collect()  # so that one side's tensors do not count for the next
            time, nbytes = measure(case)
            print(f"| {name} | {side} | {time:.2f} | {nbytes / 2**20:.0f} |", flush=True)


if __name__ == "__main__":
    main()
