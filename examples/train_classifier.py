"""Fine-tunes a pretrained model to sort support messages, on any GPU and without torch.

Only the first run needs torch, to export. Training and classifying use the saved files.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

import delegate

MESSAGES = {
    "billing": [
        "I was charged twice this month",
        "Please send me last year's invoices",
        "Why did the price go up?",
        "I want my money back",
    ],
    "shipping": [
        "My parcel has not arrived",
        "Can you deliver on Saturday?",
        "The tracking number does not work",
        "The box came to the wrong address",
    ],
    "account": [
        "I forgot my password",
        "How do I change my email?",
        "Someone else logged in as me",
        "Please delete my profile",
    ],
}
UNSEEN = ["Where is my package?", "I cannot sign in", "There is a strange fee on my card"]
BATCH, LONGEST, RATE = 6, 64, 1e-3


def export(name: str, folder: Path) -> None:
    """The only part that needs torch. A new head and the last layer will be trained."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    from delegate.export import export_training

    def loss_fn(model: Any, ids: torch.Tensor, mask: torch.Tensor, labels: torch.Tensor) -> Any:
        return model(ids, mask, labels=labels).loss

    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=len(MESSAGES), ignore_mismatched_sizes=True, dtype=torch.float32
    )
    model.base_model.requires_grad_(False)
    layers = next(part for part in model.modules() if isinstance(part, torch.nn.ModuleList))
    layers[-1].requires_grad_(True)
    optimizer = torch.optim.AdamW(model.parameters(), RATE)

    ids, labels = torch.ones(2, 8, dtype=torch.int64), torch.zeros(2, dtype=torch.int64)
    example = (ids, torch.ones_like(ids), labels)
    batch, length = torch.export.Dim("batch", max=BATCH), torch.export.Dim("length", max=LONGEST)
    shapes = ({0: batch, 1: length}, {0: batch, 1: length}, {0: batch})
    program = export_training(model, loss_fn, optimizer, example, shapes, forward_args=example[:2])
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    program.save(folder / "initial.pte")


def encode(folder: Path, texts: Sequence[str]) -> list[np.ndarray]:
    """Token ids and their mask, padded to the longest text."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(LONGEST)
    rows = tokenizer.encode_batch(texts)
    return [np.array([row.ids for row in rows]), np.array([row.attention_mask for row in rows])]


def train(folder: Path, epochs: int) -> None:
    ids, mask = encode(folder, [text for texts in MESSAGES.values() for text in texts])
    labels = np.array([label for label, texts in enumerate(MESSAGES.values()) for _ in texts])
    random = np.random.default_rng(0)
    with delegate.load(folder / "initial.pte") as program:
        program.seed(0)
        for epoch in range(epochs):
            delegate.run(program, [RATE * (1 - epoch / epochs)], method="set_learning_rate")
            losses = [
                delegate.run(program, [ids[rows], mask[rows], labels[rows]], method="step")[0]
                for rows in np.array_split(random.permutation(len(ids)), -(-len(ids) // BATCH))
            ]
            print(f"epoch {epoch + 1}: loss {np.mean(losses):.3f}", flush=True)
        program.save(folder / "trained.pte", state=True)


def classify(folder: Path, texts: Sequence[str]) -> None:
    with delegate.load(folder / "trained.pte") as program:
        for text in texts:
            logits = program(*encode(folder, [text])).logits
            print(f"{list(MESSAGES)[logits.argmax()]}: {text}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("texts", nargs="*", default=UNSEEN, help="the messages to classify")
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a folder or hub name")
    add("--folder", type=Path, help="where the files are kept (default: here, by the model's name)")
    add("--epochs", type=int, default=6)
    options = parser.parse_args(arguments)

    folder = options.folder or Path(f"{Path(options.model).name}-classifier")
    if not (folder / "initial.pte").exists():
        print(f"Exporting to {folder}", flush=True)
        export(options.model, folder)
    if not (folder / "trained.pte").exists():
        train(folder, options.epochs)
    classify(folder, options.texts)


if __name__ == "__main__":
    main()
