"""`automatic-speech-recognition` on a tiny Whisper and wav2vec2, against transformers' pipeline."""

import random
import runpy
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from speech_models import RATE, save_ctc_model, save_whisper, sound, speech_reference

import delegate
from delegate import InputError
from delegate.export import export_pipeline
from delegate.pipelines.whisper import SILENCE
from delegate.pipelines.whisper_chunks import chunks


@pytest.fixture(scope="module")
def whispers(tmp_path_factory):
    """Ours and transformers'. The model hears two seconds at a time."""
    folder = save_whisper(tmp_path_factory.mktemp("whisper"))
    with delegate.pipeline(export_pipeline(folder)) as pipe:
        yield pipe, speech_reference(folder)


@pytest.fixture(scope="module")
def ctcs(tmp_path_factory):
    folder = save_ctc_model(tmp_path_factory.mktemp("wav2vec2"))
    with delegate.pipeline(export_pipeline(folder)) as pipe:
        yield pipe, speech_reference(folder)


@pytest.mark.parametrize(
    ("seconds", "options"),
    [
        (0.01, {}),
        (1, {"return_language": True}),
        (2.005, {"max_new_tokens": 5}),
        (1.5, {"return_timestamps": True, "generate_kwargs": {"task": "translate"}}),
        (5, {"return_timestamps": True, "return_language": True, "language": "German"}),
        (7.3, {"return_timestamps": True}),
    ],
)
def test_whisper_gives_what_transformers_does(whispers, seconds, options):
    (pipe, reference), samples = whispers, sound(seconds, seed=int(10 * seconds))
    expected = reference(samples, **options)
    assert pipe.task == "automatic-speech-recognition" and expected["text"]
    assert pipe(samples, **options) == expected


def test_a_long_recording_needs_no_option_and_a_prompt_reaches_each_window(whispers):
    (pipe, reference), samples = whispers, sound(4.2)
    prompt = reference.tokenizer.get_prompt_ids("ab c", return_tensors="pt")
    plain, prompted = (
        {"text": reference(samples, return_timestamps=True, **options)["text"]}
        for options in ({}, {"prompt_ids": prompt})
    )
    assert plain != prompted
    assert pipe([samples]) == [plain] and pipe(samples, prompt="ab c") == prompted


def test_each_window_has_the_features_of_the_whole_recording(whispers):
    """The loudest frame sets the floor of all the others."""
    pipe, reference = whispers
    samples = np.r_[sound(2.5) / 3000, sound(0.6, seed=1)][:-70]
    expected = reference.feature_extractor(
        samples, sampling_rate=RATE, truncation=False, padding="longest"
    ).input_features
    _, peak = pipe._model._log_mel(samples, 200, np.array([SILENCE]))
    for start in (0, 1, 108, 308):
        found = pipe._model._log_mel(samples, start, peak)[0].numpy()
        window = np.pad(expected, [(0, 0), (0, 0), (0, 200)])[..., start : start + 200]
        np.testing.assert_allclose(found, window, atol=1e-3)


@pytest.mark.parametrize("timestamps", [False, True])
def test_chunks_are_cut_as_in_transformers(whispers, timestamps):
    pipe, reference = whispers
    vocabulary, draws = pipe._model._vocabulary, random.Random(0)
    times = range(vocabulary.first_timestamp, vocabulary.first_timestamp + 100, 9)
    for _ in range(200):
        tokens = draws.choices([*range(20), *vocabulary.languages, 27, *times, *times], k=12)
        _, expected = reference.tokenizer._decode_asr(
            [{"tokens": torch.tensor([tokens])}],
            return_timestamps=timestamps,
            return_language=True,
            time_precision=0.02,
        )
        found = [chunk._asdict() for chunk in chunks(tokens, vocabulary, timestamps)]
        keys = ["text", "language", *["timestamp"] * timestamps]
        assert [{key: chunk[key] for key in keys} for chunk in found] == expected["chunks"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "Klingon"}, "lacks 'Klingon'; it has de, en, fr"),
        ({"task": "summarize"}, "it has transcribe, translate"),
        ({"return_timestamps": "word"}, "those of segments"),
        ({"max_new_tokens": 21}, "room for 20"),
        ({"prompt": "<|en|>"}, "special token"),
        ({"prompt": "a" * 11}, "12 tokens, past the limit of 11"),
        ({"generate_kwargs": {"num_beams": 5}}, "no beam search"),
        ({"chunk_length_s": 30}, "no option 'chunk_length_s'"),
    ],
)
def test_whisper_refuses_bad_options(whispers, options, message):
    with pytest.raises(InputError, match=message):
        whispers[0](sound(0.1), **options)


def test_the_example_prints_the_text_of_a_file(whispers, tmp_path, capsys):
    pipe, reference = whispers
    pipe.program.save(tmp_path / "whisper.pte")
    soundfile.write(tmp_path / "sound.wav", sound(1).repeat(2).reshape(-1, 2), RATE, "FLOAT")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "transcribe.py"))
    example["main"]([str(tmp_path / "sound.wav"), "--file", str(tmp_path / "whisper.pte")])
    assert capsys.readouterr().out == reference(sound(1))["text"].strip() + "\n"


@pytest.mark.parametrize(
    ("seconds", "options"),
    [
        (0.041, {}),
        (1, {"return_timestamps": "word"}),
        (3.3, {"return_timestamps": "char", "chunk_length_s": 1}),
    ],
)
def test_ctc_gives_what_transformers_does(ctcs, seconds, options):
    (pipe, reference), samples = ctcs, sound(seconds) + 0.2
    assert pipe(samples, **options) == reference(samples, **options)


def test_ctc_cuts_a_recording_that_is_too_long_to_hear_at_once(ctcs, monkeypatch):
    pipe, reference = ctcs
    monkeypatch.setattr(pipe._model, "_longest", RATE)
    with pytest.warns(UserWarning, match="chunk_length_s=1"):
        assert pipe(sound(1.5)) == reference(sound(1.5), chunk_length_s=1)


@pytest.mark.parametrize(
    ("seconds", "options", "message"),
    [
        (0.01, {}, "160 samples, and the model needs 645"),
        (1, {"language": "en"}, "language: a CTC model"),
        (1, {"chunk_length_s": 0.01}, "chunk_length_s: expected"),
    ],
)
def test_ctc_refuses_bad_input(ctcs, seconds, options, message):
    with pytest.raises(InputError, match=message):
        ctcs[0](sound(seconds), **options)
