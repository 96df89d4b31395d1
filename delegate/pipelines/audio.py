"""From a recording, as people have it, to one channel of samples at a model's rate."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from delegate.pipelines.base import library
from delegate.schema.errors import InputError

LONGEST_HOURS = 12
_RATES = (1000, 10**6)  # Hz
_MOST_CHANNELS = 32  # of an array, whose shorter dim is taken for the channels
_BLOCK = 2**21  # samples that are decoded at a time, over all channels
_LOUDEST = 2.0**40  # a frame's power stays within float32


def read_audio(audio: Any, rate: int) -> np.ndarray:
    """float32 samples, with the channels averaged.

    `audio` is a path, a file's bytes, a binary file, samples at `rate`, or a dict of samples
    ("raw" or "array") and their "sampling_rate".
    """
    if isinstance(audio, bytes | bytearray | memoryview):
        return _decoded(io.BytesIO(audio), "the recording", rate)
    if isinstance(audio, str | os.PathLike):
        try:
            with open(audio, "rb") as file:
                return _decoded(file, os.fspath(audio), rate)
        except (OSError, ValueError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(f"cannot read the recording: {error!s:.300}") from None
    if hasattr(audio, "read"):
        return _decoded(audio, "the recording", rate)
    given_rate = rate
    if isinstance(audio, Mapping):
        if "sampling_rate" not in audio or not audio.keys() & {"raw", "array"}:
            raise InputError('a recording as a dict needs "raw" or "array", and "sampling_rate"')
        audio, given_rate = audio.get("raw", audio.get("array")), audio["sampling_rate"]
    frames = _frames(audio)
    _check_length(len(frames), given_rate, "the recording")
    blocks = (_floats(frames[start : start + _BLOCK]) for start in range(0, len(frames), _BLOCK))
    return _joined(blocks, given_rate, rate, "the recording")


def _frames(audio: Any) -> np.ndarray:
    """[samples, channels]"""
    try:
        samples = np.asarray(audio)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"the samples are not an array of numbers: {error}") from None
    is_pcm = samples.dtype.name in ("uint8", "int16", "int32")
    if samples.ndim not in (1, 2) or not (samples.dtype.kind == "f" or is_pcm):
        found = f"{samples.dtype} {list(samples.shape)}" if samples.ndim else type(audio).__name__
        raise InputError(
            "expected a recording: a path, a file's bytes, or an array of floats, uint8, int16 or "
            f"int32 with 1 or 2 dims; found {found}"
        )
    if samples.ndim == 1 or not samples.size:
        return samples.reshape(-1, 1)
    if min(samples.shape) > _MOST_CHANNELS:
        raise InputError(f"neither dim of the samples {list(samples.shape)} can be the channels")
    return samples if len(samples) > samples.shape[1] else samples.T


def _floats(samples: np.ndarray) -> np.ndarray:
    """Integers are PCM, whose full scale is 1."""
    if samples.dtype.kind == "f":
        return samples
    scaled = samples / np.float32(2 ** (8 * samples.itemsize - 1))
    return scaled - 1 if samples.dtype.kind == "u" else scaled


def _decoded(file: Any, name: str, rate: int) -> np.ndarray:
    soundfile = library("soundfile", "audio")
    if isinstance(file, io.TextIOBase):
        raise InputError(f"{name} was opened as text; open it with mode 'rb'")
    if not (hasattr(file, "seekable") and file.seekable()):
        file = io.BytesIO(file.read())
    try:
        with soundfile.SoundFile(file) as sound:
            return _joined(_blocks(sound, name), sound.samplerate, rate, name)
    except (soundfile.LibsndfileError, TypeError) as error:  # a TypeError if it is named .raw
        why = getattr(error, "error_string", error)
        raise InputError(f"{name} cannot be decoded as WAV, FLAC, MP3 or Ogg: {why}") from None


def _blocks(sound: Any, name: str) -> Iterator[np.ndarray]:
    """A file that was written as a stream does not know its length, so the samples are counted."""
    _check_length(sound.frames if sound.frames < 2**62 else 0, sound.samplerate, name)
    count = 0
    while len(block := sound.read(_BLOCK // sound.channels, "float32", always_2d=True)):
        count += len(block)
        _check_length(count, sound.samplerate, name)
        yield block


def _check_length(count: int, rate: Any, name: str) -> None:
    if not (isinstance(rate, Real) and _RATES[0] <= float(rate) <= _RATES[1]):
        expected = f"a sampling rate from {_RATES[0]} to {_RATES[1]} Hz"
        raise InputError(f"{name}: expected {expected}, found {rate!r:.60}")
    if (hours := count / float(rate) / 3600) > LONGEST_HOURS:
        raise InputError(f"{name} lasts {hours:.1f} hours, past the limit of {LONGEST_HOURS}")


def _joined(blocks: Iterable[np.ndarray], given_rate: Any, rate: int, name: str) -> np.ndarray:
    stream = None
    pieces = [np.zeros(0, np.float32)]
    for block in blocks:
        if not -_LOUDEST < float(block.min()) <= float(block.max()) < _LOUDEST:
            raise InputError(f"{name} has samples that are NaN, infinite or far beyond 1")
        mono = block[:, 0] if block.shape[1] == 1 else block.mean(1, dtype=np.float32)
        mono = np.ascontiguousarray(mono, np.float32)
        if given_rate != rate:
            stream = stream or library("soxr", "audio").ResampleStream(given_rate, rate, 1)
            mono = stream.resample_chunk(mono)
        pieces.append(mono)
    if stream is not None:
        pieces.append(stream.resample_chunk(pieces[0], last=True))
    samples = np.concatenate(pieces)
    if not len(samples):
        raise InputError(f"{name} is empty")
    return samples
