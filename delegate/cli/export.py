"""Make a .pte file from a saved ExportedProgram or a transformers model. This needs torch.

  delegate export model.pt2 -o model.pte
  delegate export google/vit-base-patch16-224 -o vit.pte --precision fp16

A .pt2 file keeps the shapes that it was exported with. Torch unpickles it, so use only files that
you trust. A transformers model gets a dynamic batch and length. Code that comes with it is
never run. The file also gets what the model's task needs, such as its tokenizer and labels.
A causal language model, a GGUF file or a PEFT adapter is exported with a cache, to generate text.
"""

import argparse
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from delegate.cli import files, summary
from delegate.cli.terminal import Report, one_line, progress, quiet_imports, show, size
from delegate.pipelines.tasks import PIPELINES, task_of
from delegate.program import Program
from delegate.schema.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a .pt2 or .gguf file, or a transformers model's or an adapter's folder or hub name",
    )
    parser.add_argument("-o", "--output", type=Path, required=True, help="the .pte file to write")
    parser.add_argument(
        "--task",
        choices=[kind.task for kind in PIPELINES],
        metavar="TASK",
        help="one of %(choices)s (default: guessed from the model)",
    )
    parser.add_argument(
        "--precision",
        choices=("fp32", "fp16"),
        help="how floats are stored (default: fp32; for a language model, fp16)",
    )
    parser.add_argument(
        "--weights",
        choices=("float", "int8", "int4"),
        help="how linear and embedding weights are stored "
        "(default: float; for a language model, int4)",
    )
    parser.add_argument(
        "--max-context",
        type=int,
        metavar="TOKENS",
        help="how many tokens a language model's cache holds (default: 2048)",
    )
    parser.add_argument(
        "--no-fallback", action="store_true", help="fail rather than leave an op off the GPU"
    )
    parser.add_argument(
        "--no-bundle", action="store_true", help="store no made-up example for `delegate check`"
    )
    files.add_register_argument(parser)


def run(options: argparse.Namespace) -> None:
    source, output = Path(options.model), options.output
    if output.is_dir() or not output.parent.is_dir():
        raise InputError(f"{output} must name a file in a folder that exists")
    # What cannot be a hub name is not looked up as one.
    is_path = source.suffix == ".pt2" or options.model.startswith(".") or source.is_absolute()
    if is_path and not source.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), options.model)
    files.check_output(output, source)
    files.register_ops(options)
    progress(f"Loading {options.model}")
    quiet_imports()
    from delegate.export.spool import to_be_saved_in  # says what to install, without torch

    with to_be_saved_in(output.parent):
        program, why_no_task = _exported(options)
    progress(f"Writing {output}")
    program.save(output)
    methods = [summary.signature(m, program._traces[m.name]) for m in program._methods.values()]
    report = {"file": str(output), "bytes": len(program._content), "methods": methods}
    show(options, report | {"task": task_of(program), "why_no_task": why_no_task}, _lines)


def _exported(options: argparse.Namespace) -> tuple[Program, str | None]:
    """The program, and why it has no task if it might have had one."""
    from delegate.export import export_llm, saved
    from delegate.export.api import build
    from delegate.export.checkpoints import is_gguf_or_adapter
    from delegate.export.prepare import prepare

    chosen = {name: getattr(options, name) for name in ("precision", "weights", "max_context")}
    settings: dict[str, Any] = {
        k: None if v == "float" else v for k, v in chosen.items() if v is not None
    }
    fallback = not options.no_fallback
    bundle: Any = False if options.no_bundle else "made up"
    is_adapted = is_gguf_or_adapter(options.model)
    if is_adapted or os.path.isfile(options.model):
        if options.task:
            raise InputError(f"--task is for a transformers model; {options.model} is not one")
        if is_adapted:
            return export_llm(options.model, **settings), None
        exported = saved.load_exported(options.model)
        _refuse_max_context(options)
        progress("Exporting")
        prepared = prepare(exported, None, None, None, check=True)
        return build(prepared, **settings, fallback=fallback, bundle=bundle), None
    # These need transformers.
    from delegate.export.pretrained import Pretrained  # isort: skip
    from delegate.export.pipelines.assembly import export_task, guess_task
    from delegate.export.pipelines.parts import Options

    source = Pretrained(options.model)
    if not source.is_language_model:
        _refuse_max_context(options)
    elif not (options.task or guess_task(source)):
        return export_llm(options.model, **settings), None
    progress("Exporting")
    storage = Options(settings.pop("precision", "fp32"), settings.pop("weights", None), fallback)
    return export_task(source, options.task, storage, bundle, **settings)


def _refuse_max_context(options: argparse.Namespace) -> None:
    if options.max_context is not None:
        raise InputError(f"--max-context is for causal language models; {options.model} is not one")


def _lines(report: Report) -> Iterator[str]:
    yield f"Wrote {report['file']} ({size(report['bytes'])})"
    if report["task"]:
        yield f"Task: {report['task']}, for `delegate run` and delegate.pipeline"
    elif report["why_no_task"]:
        yield f"No task, so the file has only `forward`: {one_line(report['why_no_task'])}"
    for method in report["methods"]:
        if not summary.is_constant(method):
            yield from summary.signature_lines(method)
