"""Export an image classifier, load the file, and name what is in some pictures on the GPU."""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps

import delegate
from delegate.export import export

SHOWN_LABELS = 3

Prepare = Callable[[list[Image.Image]], np.ndarray]


def fetch(name: str) -> tuple[torch.nn.Module, Prepare]:
    model = transformers.AutoModelForImageClassification.from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    return model, lambda images: processor(images, return_tensors="np").pixel_values


def random_model() -> tuple[torch.nn.Module, Prepare]:
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic", num_labels=10
    )

    def prepare(images: list[Image.Image]) -> np.ndarray:
        pixels = np.array([image.resize((32, 32)) for image in images], np.float32)
        return pixels.transpose(0, 3, 1, 2) / 255

    return transformers.ResNetForImageClassification(config).eval(), prepare


def save(model: torch.nn.Module, image_shape: Sequence[int], path: Path) -> None:
    """The only step that needs torch. The file takes any number of images."""
    example, batch = torch.zeros(2, *image_shape), {0: torch.export.Dim.DYNAMIC}
    export(model, (example,), dynamic_shapes=(batch,), fallback=False).save(path)


def classify(path: Path, pixels: np.ndarray) -> np.ndarray:
    """The probability of each label, for each image."""
    with delegate.load(path) as program:
        logits = program(pixels).logits
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def read_image(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--model", default="microsoft/resnet-50", help="a folder or hub name")
    parser.add_argument("--random", action="store_true", help="use a small untrained model")
    options = parser.parse_args(arguments)

    images = [read_image(path) for path in options.images]
    model, prepare = random_model() if options.random else fetch(options.model)
    pixels = prepare(images)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "classifier.pte")
        save(model, pixels.shape[1:], path)
        probabilities = classify(path, pixels)

    for name, row in zip(options.images, probabilities):
        print(name)
        for label in np.argsort(-row)[:SHOWN_LABELS]:
            print(f"  {row[label]:6.1%}  {model.config.id2label[int(label)]}")


if __name__ == "__main__":
    main()
