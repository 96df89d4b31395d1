"""Pretrained models, which are downloaded, and run in a process that cannot import torch:
`pytest tests/pipelines/speech_pretrained.py`. The speech comes from espeak-ng."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile
from speech_models import RATE, speech_reference, text_reference

from delegate.export import export_pipeline
from delegate.pipelines.audio import read_audio

WITHOUT_TORCH = """
import json, sys
sys.modules["torch"] = sys.modules["transformers"] = None
import delegate
with delegate.pipeline(sys.argv[1]) as pipe:
    json.dump([pipe(given, **options) for given, options in json.load(sys.stdin)], sys.stdout)
"""
STORY = (
    "The ferry left the harbour early in the morning. By noon it had reached the island, where a "
    "few fishermen were mending their nets. Nobody had told them that a storm was coming. "
    "The captain went ashore, and asked for the way to the lighthouse. An old woman pointed to a "
    "narrow path between the fields. It took him an hour to climb the hill. At the top he found "
    "the door open, and a pot of tea on the table. The keeper had gone to look for his sheep. "
)
TEXTS = [
    "translate English to German: The house is wonderful, isn't it?",
    f"summarize: {STORY}",
    "Answer the question: what colour is the sky?",
]


def answers(name, calls, folder, **options):
    export_pipeline(name, **options).save(folder / "model.pte")
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, folder / "model.pte"],
        input=json.dumps(calls, default=str),
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GALLIVM_PERF": ""},  # here, running takes longer than compiling
    )
    assert done.returncode == 0 and "float16" not in done.stderr, done.stderr[-3000:]
    return json.loads(done.stdout)


def spoken(path, text, seconds):
    """At 22,050 Hz, in the format of the path's suffix."""
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, text], check=True)
    samples, rate = soundfile.read(path)
    soundfile.write(path, samples[: seconds * rate], rate)
    return path


def transcripts(name, calls):
    reference = speech_reference(name)
    found = [reference(read_audio(path, RATE), **options) for path, options in calls]
    return json.loads(json.dumps(found))


@pytest.mark.parametrize(
    ("name", "precision"), [("google-t5/t5-small", "fp32"), ("google/flan-t5-small", "fp16")]
)
def test_t5(name, precision, tmp_path):
    options = {"max_new_tokens": 24}
    expected = [text_reference(name)(text, **options) for text in TEXTS]
    assert answers(name, [(TEXTS, options)], tmp_path, precision=precision) == [expected]


def test_whisper_on_two_minutes(tmp_path):
    options = {"return_timestamps": True, "return_language": True}
    calls = [(spoken(tmp_path / "story.flac", STORY * 4, 120), options)]
    expected = transcripts("openai/whisper-tiny", calls)
    assert "island" in expected[0]["text"] and len(expected[0]["chunks"]) > 10
    assert answers("openai/whisper-tiny", calls, tmp_path) == expected


def test_wav2vec2(tmp_path):
    calls = [(spoken(tmp_path / "story.wav", STORY, 3), {"return_timestamps": "word"})]
    name = "facebook/wav2vec2-base-960h"
    assert answers(name, calls, tmp_path) == transcripts(name, calls)
