"""`automatic-speech-recognition`: from a recording to its text."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

from delegate.pipelines.audio import read_audio
from delegate.pipelines.base import Pipeline
from delegate.pipelines.ctc import Ctc
from delegate.pipelines.whisper import Whisper
from delegate.program import Program
from delegate.schema.errors import InputError, UnsupportedError

_MODELS: dict[str, type[Whisper | Ctc]] = {"whisper": Whisper, "ctc": Ctc}


class SpeechRecognition(Pipeline):
    task = "automatic-speech-recognition"
    takes = "audio"

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.sampling_rate = self._count("sampling_rate")
        model = self._setting("model", str)
        if model not in _MODELS:
            raise UnsupportedError(f"this release lacks the speech model {model!r:.60}")
        self._model = _MODELS[model](self)

    def __call__(self, audio: Any, /, *, generate_kwargs: Any = None, **options: Any) -> Any:
        """{"text": ...} for a recording, and a list of those for a list of recordings.

        `generate_kwargs` holds more options, where transformers' pipeline takes them.
        """
        if not isinstance(generate_kwargs, Mapping | None):
            raise InputError(f"generate_kwargs: expected a dict, found {generate_kwargs!r:.60}")
        options = {**(generate_kwargs or {}), **options}
        options = {name: value for name, value in options.items() if value is not None}
        is_list = isinstance(audio, list | tuple) and not _holds_samples(audio)
        results = [
            self._model.transcribe(read_audio(item, self.sampling_rate), **options)
            for item in (audio if is_list else [audio])
        ]
        return results if is_list else results[0]


def _holds_samples(items: list[Any] | tuple[Any, ...]) -> bool:
    return not items or isinstance(items[0], Number)
