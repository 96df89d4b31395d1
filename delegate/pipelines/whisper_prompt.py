"""The tokens that tell Whisper what to do: earlier text, the language, the task and timestamps."""

from typing import Any

from delegate.llm.text import Text
from delegate.pipelines.base import Pipeline
from delegate.pipelines.generation import optional_setting, token_table
from delegate.pipelines.tokens import checked_text
from delegate.pipelines.whisper_chunks import Vocabulary
from delegate.schema.errors import InputError

_ENGLISH = ("en", "english", "<|en|>")


class Prompter:
    def __init__(self, pipe: Pipeline, text: Text, vocabulary: Vocabulary) -> None:
        self._text, self._vocabulary = text, vocabulary
        self._start_token = pipe._setting("start_token", int)
        self._longest_context = pipe._setting("capacity", int) // 2 - 1
        self._previous_token = optional_setting(pipe, "previous_token", int)
        self._no_timestamps = optional_setting(pipe, "no_timestamps_token_id", int)
        self._is_english_only = optional_setting(pipe, "is_multilingual", bool) is False
        self._language = optional_setting(pipe, "language", str)
        self._task = optional_setting(pipe, "task", str)
        self._languages = token_table(pipe, "language_tokens")
        self._tasks = token_table(pipe, "task_tokens")
        self._forced_tokens = pipe._setting("forced_tokens", list)

    def context(self, prompt: Any) -> list[int]:
        """The tokens that present `prompt` as what was said before."""
        if prompt is None or not checked_text(prompt, "prompt"):
            return []
        if self._previous_token is None:
            raise InputError("prompt: the model's tokenizer has no <|startofprev|>")
        tokens = self._text.encode(" " + prompt.strip(), add_special_tokens=False)
        if not all(map(self._vocabulary.is_text, tokens)):
            raise InputError("prompt: it may not spell a special token or a timestamp")
        if len(tokens) > self._longest_context:
            raise InputError(
                f"prompt: it has {len(tokens)} tokens, past the limit of {self._longest_context}"
            )
        return [self._previous_token, *tokens]

    def header(self, language: Any, task: Any, timestamps: bool) -> list[int | None]:
        """The tokens that start each window, where None is the language yet to be detected."""
        if self._is_english_only:
            is_english = language is None or str(language).lower() in _ENGLISH
            if not is_english or task not in (None, "transcribe"):
                raise InputError("this model takes no language or task: it transcribes English")
            language = task = None
        else:
            language = self._language if language is None else language
            task = self._task if task is None else task
        if language is None and task is None:
            spoken, *rest = self._forced_tokens or [None]
        else:
            spoken = None if language is None else _looked_up("language", language, self._languages)
            task = "transcribe" if task is None and self._tasks else task
            rest = [] if task is None else [_looked_up("task", task, self._tasks)]
        header: list[int | None] = [self._start_token]
        if spoken is not None or self._languages:
            header.append(spoken)
        header += [token for token in rest if token is not None]
        if self._no_timestamps is not None:
            header = header[:-1] if header[-1] == self._no_timestamps else header
            return header if timestamps else [*header, self._no_timestamps]
        if timestamps:
            raise InputError(
                "timestamps and long recordings need no_timestamps_token_id in the model's "
                "generation config"
            )
        return header


def _looked_up(option: str, name: Any, tokens: dict[str, int]) -> int:
    if not (isinstance(name, str) and name.lower() in tokens):
        shortest = {tokens[x]: x for x in sorted(tokens, key=len, reverse=True)}
        known = ", ".join(sorted(shortest.values())) or "none in its generation config"
        raise InputError(f"{option}: the model lacks {name!r:.60}; it has {known}")
    return tokens[name.lower()]
