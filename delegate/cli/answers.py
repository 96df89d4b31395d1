"""`delegate run` on a file's task: its inputs from the command line, and its answers as text."""

import argparse
import inspect
import json
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from delegate.cli.terminal import Report, table
from delegate.pipelines.base import Pipeline
from delegate.pipelines.sentence_embedding import SentenceEmbedding
from delegate.pipelines.tasks import task_of
from delegate.pipelines.tokens import MOST_CHARACTERS
from delegate.program import Program
from delegate.schema.errors import InputError

ARRAYS = {"sentence-embedding": "embeddings", "text-ranking": "scores"}  # the tasks that give one

_EXPECTED = {
    "text": "a text",
    "pairs": "a query, and then the texts to rank",
    "images": "the path of an image",
    "audio": "the path of a recording",
}
_CONSTANTS = {"True": True, "False": False, "None": None}
_FIRST_VALUES, _LONGEST_HEADING = 6, 60


def is_for_task(program: Program, options: argparse.Namespace) -> bool:
    return not (options.method or any(map(_names_arrays, options.inputs))) and bool(
        task_of(program)
    )


def _names_arrays(argument: str) -> bool:
    """A sentence that only ends in such a name does not."""
    name, equals, rest = argument.partition("=")
    path = rest if equals and name.isidentifier() else argument
    if not os.path.isfile(path):
        return path.endswith((".npy", ".npz")) and " " not in path
    with open(path, "rb") as file:
        return file.read(6).startswith((b"\x93NUMPY", b"PK\x03\x04"))


def read_inputs(kind: type[Pipeline], arguments: Sequence[str]) -> list[Any]:
    if len(arguments) < (2 if kind.takes == "pairs" else 1):
        raise InputError(f"the file's task is {kind.task}: give {_EXPECTED[kind.takes]}")
    is_text = kind.takes in ("text", "pairs")
    given = [_standard_input() if is_text and text == "-" else text for text in arguments]
    for place, text in enumerate(given, 1):
        if not text.strip():
            raise InputError(f"input {place} is empty: give {_EXPECTED[kind.takes]}")
    return [(given[0], text) for text in given[1:]] if kind.takes == "pairs" else given


def _standard_input() -> str:
    content = sys.stdin.buffer.read(MOST_CHARACTERS + 1)
    if len(content) > MOST_CHARACTERS:
        raise InputError(f"standard input is past the limit of {MOST_CHARACTERS:,} bytes")
    try:
        return content.decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeDecodeError as error:
        raise InputError(f"standard input is not UTF-8 text: {error}") from None


def option(argument: str) -> tuple[str, Any]:
    """NAME=VALUE. A value that is no JSON, True, False or None is a string."""
    name, equals, text = argument.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, found {argument!r:.60}")
    try:
        return name, _CONSTANTS[text] if text in _CONSTANTS else json.loads(text)
    except (ValueError, RecursionError):
        return name, text


def ask(pipe: Pipeline, inputs: list[Any], options: dict[str, Any]) -> Any:
    """One result for each input."""
    call = pipe.embed if isinstance(pipe, SentenceEmbedding) else pipe.__call__
    try:
        inspect.signature(call).bind(inputs, **options)
    except TypeError as error:
        raise InputError(f"--option: {pipe.task} {error}") from None
    return pipe(inputs, **options)


def lines(report: Report) -> Iterator[str]:
    for given, result in zip(report["inputs"], report["results"]):
        text = given if isinstance(given, str) else given[-1]
        heading = text[:_LONGEST_HEADING] + "..." * (len(text) > _LONGEST_HEADING)
        if report["task"] == "text-ranking":
            yield f"{_numbers(result if isinstance(result, list) else [result]):>10}  {heading}"
        elif len(report["inputs"]) == 1:
            yield from _answer(result)
        else:
            yield heading
            yield from (f"  {line}" for line in _answer(result))


def _answer(result: Any) -> Iterator[str]:
    if isinstance(result, dict):
        result = result.get("text", [result])
    if isinstance(result, str):
        yield from result.strip().splitlines()
    elif not result:
        yield "nothing found"
    elif isinstance(result[0], float):
        yield f"float32[{len(result)}]  {_numbers(result)}"
    else:
        boxes = [" ".join(f"{k}={n}" for k, n in item.get("box", {}).items()) for item in result]
        rows = [(f"{x['score']:.4f}", x["label"], box) for x, box in zip(result, boxes)]
        yield from table(rows, "><<")


def _numbers(values: list[float]) -> str:
    return " ".join(f"{x:.5g}" for x in values[:_FIRST_VALUES]) + " ..." * (
        len(values) > _FIRST_VALUES
    )
