"""Times `export`'s check beside the rest of an export, on full-size models with random weights."""

import time

import torch
import transformers

from delegate.export.api import build
from delegate.export.checking.compare import check_graph
from delegate.export.prepare import prepare

AUTO = torch.export.Dim.AUTO
TOKENS = torch.ones(2, 16, dtype=torch.int64)
IMAGES = torch.zeros(2, 3, 224, 224)
# The model's name in transformers, its example, and the dynamic dims.
MODELS = {
    "BERT-base": ("bert", TOKENS, (0, 1)),
    "ResNet-50": ("resnet", IMAGES, (0, 2, 3)),
    "ViT-B": ("vit", IMAGES, (0,)),
}


def measure(model: torch.nn.Module, example: torch.Tensor, dims: tuple[int, ...]) -> list[float]:
    """Seconds for an export with `check=False`, and for the check."""
    start = time.process_time()
    prepared = prepare(model.eval(), (example,), None, (dict.fromkeys(dims, AUTO),), check=False)
    build(prepared)
    exported = time.process_time()
    graphs = prepared["forward"]
    check_graph(model, graphs.captured, graphs.functional, other_sizes=True)
    return [exported - start, time.process_time() - exported]


def main() -> None:
    measure(torch.nn.Linear(2, 2), torch.ones(2, 2), (0,))  # imports and tables
    print("Seconds of processor time\nmodel      check=False  the check")
    for name, (kind, example, dims) in MODELS.items():
        config = transformers.AutoConfig.for_model(kind, use_cache=False)
        without, check = measure(transformers.AutoModel.from_config(config), example, dims)
        print(f"{name:10} {without:11.1f} {check:10.1f}")


if __name__ == "__main__":
    main()
