"""Export a sentence encoder, load the file, and rank sentences against a query on the GPU."""

import argparse
import itertools
import string
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

import delegate
from delegate.export import export_pipeline

QUERY = "How do I bake bread at home?"
SENTENCES = [
    "The train to the airport leaves every ten minutes.",
    "Knead the dough, let it rise, and bake the bread in a hot oven.",
    "Graphics cards run thousands of threads at once.",
    "A sourdough loaf needs only flour, water and salt.",
    "The goalkeeper saved a penalty in the last minute.",
]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args(arguments)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "encoder.pte")
        print(f"Exporting {options.model}", flush=True)
        try:
            export_pipeline(options.model, "sentence-embedding").save(path)
        except delegate.InputError:
            print("Could not download it. Is there no network?")
            print("Using a small built-in model instead, which compares spelling, not meaning.")
            export_pipeline(save_spelling_model(folder), "sentence-embedding").save(path)

        with delegate.pipeline(path) as embed:  # needs no torch
            vectors = embed([options.query, *options.sentences], normalize_embeddings=True)

    print(f"\n{options.query}")
    for score, sentence in sorted(zip(vectors[1:] @ vectors[0], options.sentences), reverse=True):
        print(f"  {score:6.3f}  {sentence}")


def save_spelling_model(folder: str) -> str:
    """A random vector for each two letters, and no layers."""
    letters = string.ascii_lowercase
    pieces = [*letters, *map("".join, itertools.product(letters, letters))]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces, *(f"##{x}" for x in pieces)]
    transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(words), hidden_size=192, num_hidden_layers=0)
    model = transformers.BertModel(config)
    model.embeddings.word_embeddings.weight.data[5:] *= 1000  # spelling drowns out position
    model.save_pretrained(folder)
    return folder


if __name__ == "__main__":
    main()
