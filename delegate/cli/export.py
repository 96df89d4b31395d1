"""Make a .pte file from a saved ExportedProgram or a transformers model. This needs torch.

  delegate export model.pt2 -o model.pte
  delegate export google/vit-base-patch16-224 -o vit.pte --precision fp16

A .pt2 file keeps the shapes that it was exported with. Torch unpickles it, so use only files that
you trust. A transformers model gets a dynamic batch and length. Code that comes with it is
never run. A causal language model is exported with its cache and tokenizer, for generating text.
"""

import argparse
import errno
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from delegate.cli import files, summary
from delegate.cli.terminal import Report, progress, show, size
from delegate.program import Program
from delegate.schema.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a .pt2 file, or a transformers model's folder or hub name"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, help="the .pte file to write")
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
    program = _exported(options)
    progress(f"Writing {output}")
    program.save(output)
    methods = [summary.signature(m, program._traces[m.name]) for m in program._methods.values()]
    show(options, {"file": str(output), "bytes": len(program._content), "methods": methods}, _lines)


def _exported(options: argparse.Namespace) -> Program:
    progress(f"Loading {options.model}")
    from delegate.export import export, export_llm, saved  # says what to install, without torch

    chosen = {name: getattr(options, name) for name in ("precision", "weights", "max_context")}
    settings: dict[str, Any] = {
        k: None if v == "float" else v for k, v in chosen.items() if v is not None
    }
    if os.path.isfile(options.model):
        exporter = functools.partial(export, saved.load_exported(options.model))
    else:
        from delegate.export import pretrained  # needs transformers

        if pretrained.is_language_model(options.model):
            return export_llm(options.model, **settings)
        exporter = functools.partial(pretrained.export_pretrained, options.model)
    if "max_context" in settings:
        raise InputError(f"--max-context is for causal language models; {options.model} is not one")
    progress("Exporting")
    return exporter(**settings, fallback=not options.no_fallback)


def _lines(report: Report) -> Iterator[str]:
    yield f"Wrote {report['file']} ({size(report['bytes'])})"
    for method in report["methods"]:
        if not summary.is_constant(method):
            yield from summary.signature_lines(method)
