"""Recordings as people have them give the same samples."""

import io

import numpy as np
import pytest
import soundfile
from speech_models import RATE, sound

from delegate import InputError
from delegate.pipelines.audio import read_audio

CLEAN = sound(1)


def encoded(samples, rate, kind="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind)
    return file.getvalue()


def stereo(rate):
    """The channels differ, and their mean is the clean sound."""
    other = sound(1, seed=1, rate=rate)
    return np.stack([sound(1, rate=rate) + other, sound(1, rate=rate) - other], 1)


@pytest.mark.parametrize(
    ("kind", "subtype", "rate", "tolerance"),
    [
        ("WAV", "FLOAT", RATE, 1e-7),
        ("WAV", "PCM_16", 44100, 2e-4),
        ("WAV", "PCM_U8", 8000, 1e-2),
        ("FLAC", "PCM_24", 96000, 2e-4),
        ("MP3", None, 48000, 2e-2),
        ("OGG", None, 22050, 4e-2),
    ],
)
def test_a_file_is_mixed_down_and_resampled(kind, subtype, rate, tolerance, tmp_path):
    content, path = encoded(stereo(rate), rate, kind, subtype), tmp_path / "récit 1.wrong"
    path.write_bytes(content)
    for given in (path, str(path), content, io.BytesIO(content)):
        found = read_audio(given, RATE)
        assert found.dtype == np.float32 and found.shape == CLEAN.shape
        np.testing.assert_allclose(found[400:-400], CLEAN[400:-400], atol=tolerance)


@pytest.mark.parametrize(
    "given",
    [
        CLEAN.tolist(),
        CLEAN.astype(">f8"),
        stereo(RATE),
        stereo(RATE).T,
        (CLEAN * 32768).round().astype(np.int16),
        {"raw": stereo(32000).T, "sampling_rate": 32000},
        {"array": sound(1, rate=11025), "sampling_rate": 11025.0, "path": None},
    ],
)
def test_samples_may_come_in_any_layout(given):
    np.testing.assert_allclose(read_audio(given, RATE)[400:-400], CLEAN[400:-400], atol=2e-4)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3", "OGG"])
def test_a_long_file_has_no_seams_between_its_blocks(kind, monkeypatch):
    content = encoded(stereo(44100), 44100, kind)
    whole = read_audio(content, RATE)
    monkeypatch.setattr("delegate.pipelines.audio._BLOCK", 1000)
    np.testing.assert_allclose(read_audio(content, RATE), whole, atol=1e-6)


def test_a_wav_that_was_written_to_a_pipe_is_read_to_its_end():
    content = bytearray(encoded(CLEAN, RATE))
    content[4:8] = content[40:44] = b"\xff" * 4  # the lengths, which the writer did not know
    np.testing.assert_allclose(read_audio(content, RATE), CLEAN, atol=1e-4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (b"", "cannot be decoded"),
        (b"<html>Not found</html>" * 9, "cannot be decoded"),
        (encoded(CLEAN, RATE, "FLAC")[:3000], "cannot be decoded"),
        (encoded(CLEAN[:0], RATE), "is empty"),
        ([], "is empty"),
        (np.zeros((2, 0)), "is empty"),
        ("missing.wav", "No such file"),
        (".", "cannot read"),
        ("a\0b", "cannot read"),
        (io.StringIO("RIFF"), "opened as text"),
        (None, "expected a recording"),
        (np.zeros((2, 2, 9)), "1 or 2 dims"),
        (np.zeros((80, 3000)), "can be the channels"),
        (np.r_[CLEAN, np.nan], "NaN"),
        ({"raw": CLEAN}, "sampling_rate"),
        ({"raw": CLEAN, "sampling_rate": 16}, "sampling rate from"),
        (np.broadcast_to(np.float32(0), 13 * 3600 * RATE), "13.0 hours, past the limit of 12"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_audio_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        read_audio(given, RATE)
