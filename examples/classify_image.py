"""Export an image classifier, load the file, and name what is in some pictures on the GPU."""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

import delegate
from delegate.export import export_pipeline


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--model", default="microsoft/resnet-50", help="a folder or hub name")
    parser.add_argument("--random", action="store_true", help="use a small untrained model")
    options = parser.parse_args(arguments)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "classifier.pte")
        export_pipeline(save_random_model(folder) if options.random else options.model).save(path)

        with delegate.pipeline(path) as classify:  # needs no torch
            results = classify(options.images, top_k=3)

    for image, labels in zip(options.images, results):
        print(image)
        for item in labels:
            print(f"  {item['score']:6.1%}  {item['label']}")


def save_random_model(folder: str) -> str:
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic", num_labels=10
    )
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}).save_pretrained(folder)
    return folder


if __name__ == "__main__":
    main()
