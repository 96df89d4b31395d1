"""`pipeline`, and the table of the tasks that it runs."""

from __future__ import annotations

from delegate import loading
from delegate.pipelines.base import Pipeline, stored_text
from delegate.pipelines.image_classification import ImageClassification
from delegate.pipelines.object_detection import ObjectDetection
from delegate.pipelines.sentence_embedding import SentenceEmbedding
from delegate.pipelines.speech import SpeechRecognition
from delegate.pipelines.text2text import Text2Text
from delegate.pipelines.text_classification import TextClassification
from delegate.pipelines.text_ranking import TextRanking
from delegate.program import Program
from delegate.runtime.devices import Choice
from delegate.schema.errors import UnsupportedError

PIPELINES: list[type[Pipeline]] = [
    SentenceEmbedding,
    TextRanking,
    TextClassification,
    ImageClassification,
    ObjectDetection,
    Text2Text,
    SpeechRecognition,
]


def pipeline(source: loading.Source | Program, device: Choice = None) -> Pipeline:
    """Loads a file of `delegate export NAME` or `export_pipeline`, to be called on its task.

    `source` and `device` are as for `delegate.load`.
    """
    program = source if isinstance(source, Program) else loading.read_program(source, None, device)
    return pipeline_class(program)(loading.load(program, device=device))


def task_of(program: Program) -> str | None:
    return stored_text(program, "get_task")


def pipeline_class(program: Program) -> type[Pipeline]:
    task = task_of(program)
    if task is None:
        raise UnsupportedError(
            "the file has no task: `delegate export NAME` adds one, or says why it cannot. "
            "Call this file with delegate.load, or a language model with delegate.llm.load"
        )
    for kind in PIPELINES:
        if kind.task == task:
            return kind
    raise UnsupportedError(f"this release lacks the file's task, {task!r:.80}; upgrade delegate")
