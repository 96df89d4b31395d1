"""Compares a pipeline with the library that defines its task.

The libraries run on the CPU: left to themselves they take a CUDA device, and round to TF32 there.
"""

import numpy as np
import transformers as hf
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

TEXTS = [
    "A cat sat on the mat.",
    "yes",
    "  Padded, and SHOUTED!  ",
    "Naïve café: 日本語 🙂",
    "It runs on any GPU, with no compiler.",
    "no",
]
LONG_TEXT = "This sentence goes on, and on, and it does not end. " * 60
PAIRS = [*zip(TEXTS, TEXTS[::-1]), ("Why?", LONG_TEXT), (LONG_TEXT, LONG_TEXT[7:])]


def picture(height, width, seed=0):
    """Patches of colour under noise, so that both the geometry and the filter show."""
    random = np.random.default_rng(seed)
    patches = Image.fromarray(random.integers(200, size=(5, 6, 3), dtype=np.uint8))
    noise = random.integers(56, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(np.asarray(patches.resize((width, height), Image.NEAREST)) + noise)


def pictures():
    return [picture(45, 70), picture(131, 53, 1), picture(9, 11, 2), picture(45, 70, 3)]


def assert_close(found, expected, tolerance=1e-3):
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert abs(expected).max() > 1e-2
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * abs(expected).max())


def assert_same(found, expected):
    """Nested results. Boxes are cut to integers, so rounding may move an edge by one."""
    assert type(found) is type(expected), (found, expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(expected, list):
        assert len(found) == len(expected), (found, expected)
        for pair in zip(found, expected):
            assert_same(*pair)
    elif isinstance(expected, str):
        assert found == expected
    else:
        assert abs(found - expected) <= (1 if isinstance(expected, int) else 2e-4), (
            found,
            expected,
        )


def compare(pipe, name, inputs=None, **options):
    """`name` is the folder or the hub name that `pipe` was exported from."""
    if pipe.task == "sentence-embedding":
        from sentence_transformers import SentenceTransformer

        inputs = [*TEXTS, LONG_TEXT] if inputs is None else inputs
        reference = SentenceTransformer(str(name), device="cpu")
        assert_close(pipe(inputs, **options), reference.encode(inputs, batch_size=1, **options))
    elif pipe.task == "text-ranking":
        from sentence_transformers import CrossEncoder

        inputs = PAIRS if inputs is None else inputs
        expected = CrossEncoder(str(name), device="cpu").predict(inputs, batch_size=1, **options)
        assert_close(pipe(inputs, **options), expected)
    else:
        inputs = inputs if inputs is not None else TEXTS if pipe.takes == "text" else pictures()
        reference = hf.pipeline(pipe.task, str(name), device="cpu")
        if pipe.takes == "images":  # where torchvision is installed, it would resize instead
            reference.image_processor = AutoImageProcessor.from_pretrained(name, backend="pil")
        expected = reference(inputs, **options)
        assert expected and expected != [[]] * len(expected)
        assert_same(pipe(inputs, **options), expected)
