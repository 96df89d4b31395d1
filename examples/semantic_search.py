"""Export a sentence encoder, load the file, and rank sentences against a query on the GPU."""

import argparse
import tempfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import transformers

import delegate
from delegate.export import export

MAX_TOKENS = 256
QUERY = "How do I bake bread at home?"
SENTENCES = [
    "The train to the airport leaves every ten minutes.",
    "Knead the dough, let it rise, and bake the bread in a hot oven.",
    "Graphics cards run thousands of threads at once.",
    "A sourdough loaf needs only flour, water and salt.",
    "The goalkeeper saved a penalty in the last minute.",
]

Tokenizer = Callable[[list[str]], list[list[int]]]


class SentenceEncoder(torch.nn.Module):
    """Averages the vectors of a sentence's tokens into one of unit length."""

    def __init__(self, tokens: torch.nn.Module) -> None:
        super().__init__()
        self.tokens = tokens

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        vectors = self.tokens(ids, mask)[0]
        return torch.nn.functional.normalize((vectors * mask.unsqueeze(-1)).sum(dim=1), dim=-1)


class Trigrams(torch.nn.Module):
    """The built-in model: a random vector for each three letters, so it knows only spelling."""

    BUCKETS = 8192

    def __init__(self) -> None:
        super().__init__()
        vectors = torch.randn(self.BUCKETS, 256, generator=torch.Generator().manual_seed(0))
        self.embedding = torch.nn.Embedding.from_pretrained(vectors)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.embedding(ids),)

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        spelled = [f" {text.lower()}  ".encode()[:MAX_TOKENS] for text in texts]
        return [
            [zlib.crc32(text[i : i + 3]) % self.BUCKETS for i in range(len(text) - 2)]
            for text in spelled
        ]


def fetch(name: str) -> tuple[torch.nn.Module, Tokenizer]:
    print(f"Loading {name}", flush=True)
    transformers.logging.set_verbosity_error()
    try:
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except Exception as error:  # each kind of missing network has its own exception
        print(f"Could not download it ({type(error).__name__}). Is there no network?")
        print("Using a small built-in model instead, which compares spelling, not meaning.")
        trigrams = Trigrams()
        return trigrams, trigrams.tokenize
    return model, lambda texts: tokenizer(texts, truncation=True, max_length=MAX_TOKENS).input_ids


def save(encoder: torch.nn.Module, path: Path) -> None:
    """The only step that needs torch."""
    example = torch.ones(2, 8, dtype=torch.int64)
    dims = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=MAX_TOKENS)}
    program = export(encoder, (example, example), dynamic_shapes=(dims, dims), fallback=False)
    program.save(path)


def embed(path: Path, sentences: list[list[int]]) -> np.ndarray:
    ids = np.zeros((len(sentences), max(map(len, sentences))), np.int64)
    mask = np.zeros_like(ids)
    for row, tokens in enumerate(sentences):
        ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
    with delegate.load(path) as program:
        return delegate.run(program, [ids, mask])[0]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args(arguments)

    model, tokenize = fetch(options.model)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "encoder.pte")
        print("Exporting", flush=True)
        save(SentenceEncoder(model).eval(), path)
        print(f"Running {path.name} ({path.stat().st_size / 1e6:.0f} MB)", flush=True)
        vectors = embed(path, tokenize([options.query, *options.sentences]))

    print(f"\n{options.query}")
    scores = vectors[1:] @ vectors[0]
    for index in np.argsort(-scores):
        print(f"  {scores[index]:6.3f}  {options.sentences[index]}")


if __name__ == "__main__":
    main()
