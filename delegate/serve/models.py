"""The files that are served."""

from __future__ import annotations

import asyncio
import json
import time
import warnings
from typing import Any

from delegate import llm
from delegate.llm.options import Options
from delegate.llm.signature import constants
from delegate.pipelines.tasks import pipeline, task_of
from delegate.program import Program
from delegate.schema.errors import InputError, UnsupportedError
from delegate.serve.engine import Engine, Places

GENERATION, EMBEDDING = "text-generation", "sentence-embedding"
TRANSCRIPTION = "automatic-speech-recognition"

_CONFIGURED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")


class Model:
    def __init__(self, program: Program, task: str) -> None:
        self.program, self.task = program, task
        self.created = int(time.time())
        self.places = Places()

    @property
    def is_lost(self) -> bool:
        return self.program._open().device.gpu.is_lost()

    def close(self) -> None:
        self.program.close()


class Generator(Model):
    def __init__(self, model: llm.LanguageModel) -> None:
        super().__init__(model.program, GENERATION)
        self.llm, self.text = model, model._need_text()
        self.defaults = _defaults(model.program)
        # A model that does not fit, or a damaged tokenizer, fails now and not at each request.
        self.text.encode("")
        self._warm_up()
        self.engine = Engine(model, self.places)

    def _warm_up(self) -> None:
        """Each number of sequences may need other shaders, and compiling stalls every stream."""
        usual = self.defaults | {"max_new_tokens": 1}
        for count in range(self.llm.max_sequences, 0, -1):
            for temperature in (0.0, usual["temperature"] or 1.0):
                self.llm.generate_batch([[0]] * count, **usual | {"temperature": temperature})

    def close(self) -> None:
        self.engine.close()
        self.llm.close()


class Task(Model):
    def __init__(self, program: Program, task: str) -> None:
        self.pipeline: Any = pipeline(program)
        super().__init__(self.pipeline.program, task)
        self.turn = asyncio.Lock()


def load(program: Program, max_sequences: int, tokenizer: Any = None) -> Model:
    task = task_of(program)
    if task in (EMBEDDING, TRANSCRIPTION):
        return Task(program, task)
    if task not in (None, GENERATION):
        raise UnsupportedError(f"OpenAI's API has no route for the task {task!r:.80}")
    given = None if "get_tokenizer" in program.methods else tokenizer
    return Generator(llm.load(program, given, max_sequences=max_sequences))


def _defaults(program: Program) -> dict[str, Any]:
    """The options that the file's generation config sets. A file with none has OpenAI's."""
    stored = constants(program, "get_generation_config")
    if not stored:
        return {"temperature": 1.0}
    try:
        config = dict(json.loads(stored[0]))
        defaults = {name: config[name] for name in _CONFIGURED if config.get(name) is not None}
        defaults["stop"] = config.get("stop_strings")
        if not config.get("do_sample", "temperature" in defaults):
            defaults["temperature"] = 0.0
        defaults.setdefault("temperature", 1.0)
        Options(**defaults)
    except (ValueError, TypeError, InputError) as error:
        warnings.warn(f"the file's generation config is not used: {error}", stacklevel=2)
        return {"temperature": 1.0}
    return defaults
