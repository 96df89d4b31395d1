"""The benchmark's models, with seeded random weights."""

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import nn


class Output(nn.Module):
    """One field of a transformers model's result."""

    def __init__(self, model: Any, field: str) -> None:
        super().__init__()
        self.model, self.field = model, field

    def forward(self, x: torch.Tensor) -> Any:
        return self.model(x)[self.field]


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Module:
            layers: list[nn.Module] = []
            for channels in (inputs, outputs):
                layers += [nn.Conv2d(channels, outputs, 3, padding=1), nn.GroupNorm(8, outputs)]
                layers.append(nn.SiLU())
            return nn.Sequential(*layers)

        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.merge = nn.ModuleList(block(2 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: torch.Tensor) -> Any:
        skips = []
        for level, down in enumerate(self.down):
            x = down(nn.functional.max_pool2d(x, 2) if level else x)
            skips.append(x)
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1]):
            x = merge(torch.cat([skip, up(x)], 1))
        return self.head(x)


def _mobilenet() -> nn.Module:
    config = hf.MobileNetV2Config(num_labels=1000, tf_padding=False)
    model = hf.MobileNetV2ForImageClassification(config)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):  # the stock weights shrink the signal to nothing
            nn.init.normal_(layer.weight, std=1.2 / layer.weight[0].numel() ** 0.5)
    return Output(model, "logits")


def _bert(**sizes: int) -> nn.Module:
    return Output(hf.BertModel(hf.BertConfig(**sizes)), "pooler_output")


def _classifier(family: str, **options: Any) -> nn.Module:
    config = getattr(hf, f"{family}Config")(num_labels=1000, **options)
    return Output(getattr(hf, f"{family}ForImageClassification")(config), "logits")


MODELS: dict[str, Callable[[], nn.Module]] = {
    "mobilenet_v2": _mobilenet,
    "resnet50": lambda: _classifier("ResNet"),
    "minilm": lambda: _bert(hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
    "bert_base": _bert,
    "vit_b16": lambda: _classifier("ViT"),
    "convnext_tiny": lambda: _classifier("ConvNext", layer_scale_init_value=0.5),
    "whisper_tiny_encoder": lambda: Output(
        hf.WhisperModel(hf.WhisperConfig()).encoder, "last_hidden_state"
    ),
    "unet": UNet,
}


def build(name: str, batch: int, size: int) -> tuple[nn.Module, torch.Tensor]:
    """The model and an input of `size` tokens, audio frames, or pixels a side."""
    torch.manual_seed(0)
    model = MODELS[name]().eval()
    if name in ("minilm", "bert_base"):
        return model, torch.randint(0, 30000, (batch, size), dtype=torch.int32)
    return model, torch.randn((batch, 80, size) if "whisper" in name else (batch, 3, size, size))
