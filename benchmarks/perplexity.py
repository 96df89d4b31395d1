"""How much quantizing a language model's weights raises its perplexity. Runs in PyTorch.

The text is the start of Python's language reference, which comes with the interpreter.
"""

import argparse
import math
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from delegate.export.llm.calibration import column_importance
from delegate.export.quantization.rounding import GROUP, quantize

WINDOW = 512  # tokens


def ours(weight: Tensor, bits: int, importance: Tensor | None = None) -> Tensor:
    levels, scales = quantize(weight, bits, importance)
    return levels.reshape(*scales.shape, -1) * scales[..., None].float()


def q4_0(weight: Tensor) -> Tensor:
    """llama.cpp's rounding: the weight of largest magnitude in a group becomes level -8."""
    groups = weight.reshape(-1, GROUP)
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    levels = ((groups / scales).nan_to_num(0) + 8.5).floor().clamp(max=15) - 8
    return levels * scales.half().float()


ROUNDINGS: dict[str, Callable[[Tensor, Tensor | None], Tensor]] = {
    "float32": lambda weight, _: weight,
    "int8": lambda weight, _: ours(weight, 8),
    "int4": lambda weight, importance: ours(weight, 4, importance),
    "Q4_0": lambda weight, _: q4_0(weight),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=4, help=f"of {WINDOW} tokens each")
    options = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    text = "\n".join(topics[name] for name in sorted(topics))[: 10 * WINDOW * options.windows]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model).encode(text))
    windows = tokens[None].split(WINDOW, 1)[: options.windows]
    matrices = {weight: weight.clone() for weight in model.parameters() if weight.dim() == 2}
    importance = column_importance(model)
    for name, rounding in ROUNDINGS.items():
        for weight, original in matrices.items():
            rounded = rounding(original, importance.get(weight.data_ptr()))
            weight.copy_(rounded.reshape(weight.shape))
        losses = [model(window, labels=window).loss.item() for window in windows]
        print(f"{name}: {math.exp(sum(losses) / len(losses)):.3f}", flush=True)


if __name__ == "__main__":
    main()
