"""Finds a model's task, and writes its parts into one program with `forward`."""

import json
from typing import Any, NamedTuple

from delegate.export.api import build, check_choice
from delegate.export.pipelines.parts import Options, Parts
from delegate.export.pipelines.tasks import TASKS
from delegate.export.pretrained import Pretrained, opened
from delegate.llm.text import Text
from delegate.program import Program
from delegate.schema.errors import UnsupportedError
from delegate.schema.graph import Method
from delegate.schema.native.writer import write_methods


class Exported(NamedTuple):
    program: Program
    why_no_task: str | None = None


def export_task(model: Any, task: str | None, options: Options) -> Exported:
    check_choice("task", task, (None, *TASKS))
    with opened(model) as source:
        graphs = {"forward": source.trace_forward()}
        try:
            name = task or _guess(source)
            parts = TASKS[name].parts(source, options)
            extra = [*parts.methods, *_getters(name, parts)]
        except UnsupportedError as error:
            if task:
                raise
            return Exported(build(graphs, source.model, *options), str(error))
        built = build(graphs | parts.graphs, source.model, *options)
        content = memoryview(b"".join(write_methods([*built._methods.values(), *extra])))
        return Exported(Program(content, custom_ops=built._custom_ops))


def _guess(source: Pretrained) -> str:
    for name, task in TASKS.items():
        if task.fits(source):
            return name
    raise UnsupportedError(f"none of {', '.join(TASKS)} fits {source.architecture}")


def _getters(task: str, parts: Parts) -> list[Method]:
    texts = {"get_task": task, "get_task_settings": json.dumps(parts.settings)}
    if parts.tokenizer is not None:
        text = Text.of(parts.tokenizer)
        texts |= {"get_tokenizer": text.definition, "get_tokenizer_config": text.config}
    return [Method(name, [], [], [], [value]) for name, value in texts.items()]
