"""The examples, on their built-in random models, print what PyTorch computes."""

import runpy
import wave
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image


def example(name):
    path = Path(__file__).parents[1] / "examples" / f"{name}.py"
    # It becomes the module's `__file__`, which `inspect` expects to be a string.
    return SimpleNamespace(**runpy.run_path(str(path)))


def test_classify_image(tmp_path, capsys):
    classify, path = example("classify_image"), tmp_path / "noise.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 50, 4), np.uint8)).save(path)
    classify.main([str(path), "--random"])

    model, prepare = classify.random_model()
    pixels = torch.from_numpy(prepare([classify.read_image(path)]))
    best = model(pixels).logits[0].softmax(0).topk(3)
    shares, labels = zip(*map(str.split, capsys.readouterr().out.splitlines()[1:]))
    assert list(labels) == [f"LABEL_{index}" for index in best.indices.tolist()]
    assert [float(x[:-1]) / 100 for x in shares] == pytest.approx(best.values.tolist(), abs=1e-3)


def test_transcribe(tmp_path, capsys):
    transcribe, path = example("transcribe"), tmp_path / "tone_then_noise.wav"
    tone, noise = np.sin(np.arange(8000) / 3), np.random.default_rng(0).uniform(-1, 1, 6000)
    with wave.open(str(path), "wb") as file:
        file.setparams((2, 2, 8000, 0, "NONE", ""))
        file.writeframes((np.r_[tone, noise].repeat(2) * 20000).astype("<i2").tobytes())
    transcribe.main([str(path), "--random"])

    whisper, samples, expected = transcribe.random_model(), transcribe.read_sound(path), []
    assert samples[4000:4100] == pytest.approx(0.61 * np.sin(np.arange(4000, 4100) / 6), abs=0.01)
    for part in (samples[:16000], samples[16000:]):
        features = whisper.extractor(part, sampling_rate=16000, return_tensors="pt").input_features
        tokens = list(whisper.prompt)
        while len(tokens) < 8:
            logits = whisper.model(features, decoder_input_ids=torch.tensor([tokens])).logits
            tokens.append(int(logits[0, -1].argmax()))
        expected.append(" ".join(map(str, tokens[2:])))
    assert expected[0] != expected[1], "the sound has to matter"
    assert capsys.readouterr().out.splitlines() == expected
