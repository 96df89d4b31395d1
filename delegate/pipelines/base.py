"""What all pipelines share: a program, and the task and settings that its file states."""

import importlib
import json
from typing import Any, ClassVar, Literal, Self, TypeVar

from delegate.llm.signature import constants
from delegate.llm.text import Text
from delegate.program import Program
from delegate.schema.errors import FormatError, UnsupportedError

T = TypeVar("T")


class Pipeline:
    """Call it with the task's inputs. Make one with `delegate.pipeline`."""

    task: ClassVar[str]
    takes: ClassVar[Literal["text", "pairs", "images", "audio"]]

    def __init__(self, program: Program) -> None:
        self.program = program
        try:
            self._settings = json.loads(stored_text(program, "get_task_settings") or "")
        except (ValueError, RecursionError) as error:
            raise FormatError(f"the task's settings are not JSON: {error}") from None
        if not isinstance(self._settings, dict):
            raise FormatError("the task's settings are not a JSON object")

    def __call__(self, inputs: Any, /, *args: Any, **options: Any) -> Any:
        """Each task has its own options."""
        raise NotImplementedError

    def close(self) -> None:
        """Closes the program, which frees the GPU memory."""
        self.program.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<delegate pipeline {self.task}>"

    def _setting(self, name: str, kind: type[T]) -> T:
        """Files are untrusted, so each setting is read with its type."""
        value = self._settings.get(name)
        if not isinstance(value, kind):
            raise FormatError(f"the setting {name}: expected {kind.__name__}, found {value!r:.60}")
        return value

    def _count(self, name: str) -> int:
        count = self._setting(name, int)
        if not 1 <= count < 2**31:
            raise FormatError(f"the setting {name}: expected a count, found {count}")
        return count

    def _stored_tokenizer(self) -> Text:
        definition = stored_text(self.program, "get_tokenizer")
        if definition is None:
            raise FormatError(f"the file's task is {self.task}, but it has no tokenizer")
        return Text(definition, stored_text(self.program, "get_tokenizer_config") or "{}")


def stored_text(program: Program, getter: str) -> str | None:
    """The string that a constant getter returns; None if the file lacks it."""
    match constants(program, getter):
        case []:
            return None
        case [str(text)]:
            return text
    raise FormatError(f"{getter} must return one string")


def library(module: str, extra: str) -> Any:
    """Imports a library that the base install lacks."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        advice = f'`pip install "delegate[{extra}]"`'
        raise UnsupportedError(f"this task needs {module}: {advice} ({error})") from None
