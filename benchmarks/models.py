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


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.tags = nn.Embedding(30000, 300), nn.Linear(1024, 17)
        self.layers = nn.LSTM(300, 512, 2, batch_first=True, bidirectional=True)

    def forward(self, x: torch.Tensor) -> Any:
        return self.tags(self.layers(self.words(x))[0])


def _timm(name: str, **options: Any) -> nn.Module:
    import timm

    return _revived(timm.create_model(name, **options))


def _torchvision(name: str) -> nn.Module:
    import torchvision

    return _revived(torchvision.models.get_model(name))


def _revived(model: nn.Module) -> nn.Module:
    """Stock weights, with batch norms that were never trained, shrink or swell the signal."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            nn.init.normal_(layer.weight, std=1.2 / layer.weight[0].numel() ** 0.5)
            if layer.bias is not None:
                nn.init.normal_(layer.bias, std=0.1)
        elif isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d):
            nn.init.uniform_(layer.weight, 0.6, 1.0)
            nn.init.normal_(layer.bias, std=0.3)
    return model


def _hidden_states(family: str, **options: Any) -> nn.Module:
    config = getattr(hf, f"{family}Config")(**options)
    return Output(getattr(hf, f"{family}Model")(config), "last_hidden_state")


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
    "densenet121": lambda: _torchvision("densenet121"),
    "resnext50": lambda: _torchvision("resnext50_32x4d"),
    "r3d_18": lambda: _torchvision("r3d_18"),
    "efficientnet_b0": lambda: _timm("efficientnet_b0"),
    "swin_tiny": lambda: _timm("swin_tiny_patch4_window7_224"),
    "dinov2_small": lambda: _timm("vit_small_patch14_dinov2", init_values=0.5),
    "modernbert_base": lambda: _hidden_states("ModernBert"),
    "gpt2": lambda: _hidden_states("GPT2", use_cache=False),
    "wav2vec2_base": lambda: _hidden_states("Wav2Vec2"),
    "bilstm": Tagger,
}


def build(name: str, batch: int, size: int) -> tuple[nn.Module, torch.Tensor]:
    """The model and an input of `size` tokens, audio frames or samples, or pixels a side."""
    torch.manual_seed(0)
    model = MODELS[name]().eval()
    if name in ("minilm", "bert_base", "modernbert_base", "gpt2", "bilstm"):
        return model, torch.randint(0, 30000, (batch, size), dtype=torch.int32)
    shapes = {
        "whisper_tiny_encoder": (80, size),
        "wav2vec2_base": (size,),
        "r3d_18": (3, 16, size, size),
    }
    return model, torch.randn(batch, *shapes.get(name, (3, size, size)))
