"""Pretrained models, which are downloaded: `pytest tests/models/pretrained.py`."""

import pytest
import torch
import transformers
from model_check import Inputs, check_model, image, padded_text, translation


def speech(batch, length):
    return {
        "input_features": torch.randn(batch, 80, 3000) / 2,
        "decoder_input_ids": torch.randint(4, 50000, (batch, length)),
    }


TEXT = Inputs(lambda *sizes: padded_text(*sizes, vocabulary=30000), [(2, 9), (3, 33), (1, 1)])
PRETRAINED = {
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", TEXT),
    "microsoft/resnet-50": (
        "AutoModelForImageClassification",
        Inputs(image, [(2, 96, 128), (1, 224, 224), (3, 64, 75)]),
    ),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", TEXT),
    "google-t5/t5-small": (
        "AutoModelForSeq2SeqLM",
        Inputs(translation, [(2, 7, 5), (3, 12, 9), (1, 3, 1)]),
    ),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", Inputs(speech, [(2, 5), (1, 1)])),
    "google/vit-base-patch16-224": (
        "AutoModelForImageClassification",
        Inputs(image, [(2, 224, 224), (1, 224, 224)]),
    ),
}


def pretrained(name):
    head, inputs = PRETRAINED[name]
    return getattr(transformers, head).from_pretrained(name, dtype=torch.float32), inputs


@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained_model_matches(name, tmp_path):
    model, inputs = pretrained(name)
    model.config.use_cache = False
    check_model(model, inputs, tmp_path)


@pytest.mark.filterwarnings("error:.* for float16")
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small"])
def test_pretrained_model_matches_in_half_precision(name, tmp_path):
    model, inputs = pretrained(name)
    model.config.use_cache = False
    check_model(model, inputs, tmp_path, tolerance=3e-2, precision="fp16")
