"""Embeds sentences of mixed length, beside sentence-transformers at the same precision.

The model has all-MiniLM-L6-v2's shape and random weights, so nothing is downloaded. Both sides go
from a list of strings to a numpy array. The peer is timed at its default batch size and at others.
"""

import argparse
import random
import string
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from common import hold_clocks, once_ms
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import delegate
from delegate.export import export_pipeline

_VOCABULARY, _WIDTH, _MAX_TOKENS = 30522, 384, 256
_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def save_model(folder: Path, words: list[str], layers: int) -> None:
    config = transformers.BertConfig(
        hidden_size=_WIDTH, intermediate_size=4 * _WIDTH, num_hidden_layers=layers
    )
    transformers.BertModel(config).save_pretrained(folder / "base")
    vocabulary = {word: n for n, word in enumerate(_SPECIAL + words)}
    transformers.BertTokenizer(vocabulary).save_pretrained(folder / "base")
    encoder = modules.Transformer(str(folder / "base"), max_seq_length=_MAX_TOKENS)
    stack = [encoder, modules.Pooling(_WIDTH), modules.Normalize()]
    SentenceTransformer(modules=stack, device="cpu").save(str(folder), create_model_card=False)


def make_words(draw: random.Random) -> list[str]:
    words: set[str] = set()
    while len(words) < _VOCABULARY - len(_SPECIAL):
        words.add("".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 9))))
    return sorted(words)


def make_sentences(draw: random.Random, words: list[str], count: int) -> list[str]:
    """Half have under 20 words, and a few are too long for the model."""
    lengths = (1 + int(draw.lognormvariate(3, 0.9)) for _ in range(count))
    return [" ".join(draw.choices(words, k=length)) for length in lengths]


def seconds(call: Callable[[], object], runs: int) -> tuple[float, float]:
    """Of the first call, which compiles, and the median of the later ones."""
    first, *later = (once_ms(call) / 1e3 for _ in range(1 + runs))
    return first, float(np.median(later))


def compare(
    folder: Path, sentences: list[str], precision: str, options: argparse.Namespace
) -> None:
    peer = SentenceTransformer(str(folder))
    peer = peer.half() if precision == "fp16" else peer
    with delegate.pipeline(export_pipeline(folder, precision=precision, fallback=False)) as pipe:
        first, ours = seconds(partial(pipe, sentences, show_progress_bar=False), options.runs)
        vectors, tokens = pipe.embed(sentences, show_progress_bar=False)
    expected = peer.encode(sentences).astype(np.float32)
    error = abs(vectors - expected).max() / abs(expected).max()
    print(f"{precision}: {len(sentences):,} sentences, {tokens:,} tokens, error {error:.1e}")
    print(f"  {'delegate':42} {ours:7.3f} s  (first call {first:.3f} s)")
    for batch_size in options.batch_sizes:
        _, theirs = seconds(partial(peer.encode, sentences, batch_size=batch_size), options.runs)
        name = f"sentence-transformers, {peer.device.type}, batch {batch_size}"
        print(f"  {name:42} {theirs:7.3f} s  {theirs / ours:.2f}x ours")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sentences", type=int, default=10_000)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--precisions", nargs="+", default=["fp32", "fp16"])
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[32, 128, 512])
    options = parser.parse_args()

    transformers.logging.disable_progress_bar()
    hold_clocks()
    torch.manual_seed(0)
    draw = random.Random(0)
    words = make_words(draw)
    sentences = make_sentences(draw, words, options.sentences)
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder), words, options.layers)
        for precision in options.precisions:
            compare(Path(folder), sentences, precision, options)


if __name__ == "__main__":
    main()
