"""`export_pipeline`: from a transformers model to a program that holds its whole task."""

import os
from typing import Literal

import torch

from delegate.export.api import check_options
from delegate.export.messages import warn
from delegate.program import Program


def export_pipeline(
    model: torch.nn.Module | str | os.PathLike[str],
    task: str | None = None,
    precision: Literal["fp32", "fp16"] = "fp32",
    weights: Literal["int8", "int4"] | None = None,
    *,
    fallback: bool = True,
) -> Program:
    """Export a model with all that its task needs, for `delegate.pipeline`. This needs no GPU.

    Args:
        model: A model's folder or hub name, or a model of transformers or sentence-transformers,
            which is left as it is.
        task: By default it is guessed; if we lack it, the program has only `forward`, with a
            warning. A task that is named and cannot be exported is an `UnsupportedError`.
        precision: As for `export`.
        weights: As for `export`.
        fallback: As for `export`.
    """
    check_options(precision, weights, fallback)
    # These import transformers, which takes seconds and which `export` does without.
    from delegate.export.pipelines.assembly import export_task
    from delegate.export.pipelines.parts import Options
    from delegate.export.pretrained import opened

    with opened(model) as source:
        program, why_no_task = export_task(source, task, Options(precision, weights, fallback))
    if why_no_task:
        warn(f"the program has only `forward`, and no task: {why_no_task}")
    return program
