"""Finds a model's task, and writes its parts into one program with `forward`."""

import contextlib
import json
from typing import Any, NamedTuple

from delegate.export.api import build, check_choice
from delegate.export.bundling import Bundle
from delegate.export.llm.api import export_llm
from delegate.export.pipelines.parts import Options, Parts
from delegate.export.pipelines.tasks import TASKS
from delegate.export.pretrained import Pretrained
from delegate.llm.text import Text
from delegate.program import Program
from delegate.schema.errors import DelegateError, UnsupportedError
from delegate.schema.graph import Method


class Exported(NamedTuple):
    program: Program
    why_no_task: str | None = None


def guess_task(source: Pretrained) -> str | None:
    return next((name for name, task in TASKS.items() if task.fits(source)), None)


def export_task(
    source: Pretrained, task: str | None, options: Options, bundle: Bundle = False, **llm: Any
) -> Exported:
    """`llm` has further arguments of `export_llm`, which makes a language model's `forward`."""
    check_choice("task", task, (None, *TASKS))
    name, generating = task or guess_task(source), None
    if source.is_language_model:
        with contextlib.suppress(*[UnsupportedError] if name else []):  # the task needs no cache
            model = source.given or source.name
            generating = export_llm(
                model, weights=options.weights, precision=options.precision, **llm
            )
    graphs = {} if generating else {"forward": source.trace_forward()}
    try:
        if name is None:
            raise UnsupportedError(_unknown_task(source))
        parts = TASKS[name].parts(source, options)
        extra = dict(generating._methods) if generating else {}
        extra |= {method.name: method for method in (*parts.methods, *_getters(name, parts))}
        methods = [*extra.values()]
        return Exported(
            build(graphs | parts.graphs, source.model, *options, methods, bundle=bundle)
        )
    except DelegateError as error:  # also for a damaged tokenizer, which `forward` does without
        if task:
            raise
        return Exported(
            generating or build(graphs, source.model, *options, bundle=bundle), str(error)
        )


def _unknown_task(source: Pretrained) -> str:
    if source.is_language_model:
        return f"{source.architecture} is a language model, for delegate.llm"
    is_bare = (
        source.model.base_model is source.model and source.model.main_input_name == "input_ids"
    )
    advice = "; for the mean of its tokens, name the task sentence-embedding" * is_bare
    return f"no supported task fits {source.architecture}{advice}"


def _getters(task: str, parts: Parts) -> list[Method]:
    texts = {"get_task": task, "get_task_settings": json.dumps(parts.settings)}
    if parts.tokenizer is not None:
        text = Text.of(parts.tokenizer)
        texts |= {"get_tokenizer": text.definition, "get_tokenizer_config": text.config}
    return [Method(name, [], [], [], [value]) for name, value in texts.items()]
