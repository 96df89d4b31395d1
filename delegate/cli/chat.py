"""Talk to a language model. A .pte file needs no torch; any other model is exported once and kept.

  delegate chat HuggingFaceTB/SmolLM2-360M-Instruct
  delegate chat model.Q4_K_M.gguf
  delegate chat model.pte --prompt "Why is the sky blue?"

Each line is a message. /clear forgets the conversation, Ctrl-C stops a reply, and /exit or Ctrl-D
leaves. A model with no chat template continues each line instead.
"""

import argparse
import contextlib
import hashlib
import io
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from delegate import llm
from delegate.cli import files
from delegate.cli.terminal import duration, note, one_line, plain, progress, quiet_imports
from delegate.program import Program
from delegate.runtime.cache import cache_folder
from delegate.schema.errors import FormatError, InputError
from delegate.schema.recognise import is_gguf

REPORTS = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a .pte or .gguf file, or a model's or adapter's folder or hub name",
    )
    add("--prompt", type=_unmarked, help="answer this one message, and leave")
    add("--system", type=_unmarked, help="the system message")
    add("--tokenizer", type=Path, help="a tokenizer.json or its folder, for a file that has none")
    add("--max-new-tokens", type=int, metavar="N", help="the longest reply (default: no limit)")
    add("--temperature", type=float, default=0.0, help="default: 0, the likeliest token")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that add up to P")
    add("--seed", type=int, help="makes the draws repeatable")
    files.add_device_argument(parser)
    add = parser.add_argument_group("when MODEL is exported").add_argument
    add("--max-context", type=int, default=2048, metavar="N", help="in tokens (default: 2048)")
    add(
        "--weights",
        choices=("int4", "int8", "float"),
        default="int4",
        help="default: int4; a GGUF file keeps its own",
    )
    add("--precision", choices=("fp16", "fp32"), default="fp16", help="default: fp16")


def run(options: argparse.Namespace) -> None:
    with llm.load(_program(options), options.tokenizer) as model:
        opening = [{"role": "system", "content": options.system}] if options.system else []
        if options.prompt is not None:
            _answer(model, opening, options.prompt, options)
            return
        history = opening
        for line in _lines():
            if line == "/clear":
                history = opening
                continue
            try:
                history = _answer(model, history, line, options)
            except InputError as error:
                if not sys.stdin.isatty():
                    raise
                note(f"error: {one_line(str(error))}; /clear starts anew")


def _unmarked(text: str) -> str:
    """Strips the byte-order mark that some editors write, and that `$(cat file)` passes on."""
    return text.removeprefix("\N{BYTE ORDER MARK}")


def _lines() -> Iterator[str]:
    watched = sys.stdin.isatty() and sys.stdout.isatty()
    if watched:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - gives `input` editing and history
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        # Windows would read a pipe in its legacy code page.
        sys.stdin.reconfigure(encoding="utf-8", newline=None)
    try:
        while (line := _unmarked(input("> " if watched else "")).strip()) != "/exit":
            if line:
                yield line
    except EOFError:
        return
    except UnicodeDecodeError as error:
        raise InputError(f"standard input is not text in UTF-8: {error}") from None


def _answer(
    model: llm.LanguageModel, history: list[dict[str, str]], line: str, options: argparse.Namespace
) -> list[dict[str, str]]:
    """Prints the reply as it comes, and returns the longer history."""
    names = ("max_new_tokens", "temperature", "top_k", "top_p", "seed")
    settings = {name: getattr(options, name) for name in names}
    asked = [*history, {"role": "user", "content": line}]
    pieces = model.chat(asked, **settings) if model.can_chat else model.complete(line, **settings)
    reply, encoding = "", sys.stdout.encoding or "utf-8"
    marks = [(time.perf_counter(), model.tokens_generated)]
    try:
        for piece in pieces:
            marks.append((time.perf_counter(), model.tokens_generated))
            reply += piece
            shown = "".join(c if c in "\n\t" or c > "\x9f" else plain(c) for c in piece)
            print(shown.encode(encoding, "replace").decode(encoding), end="", flush=True)
    except KeyboardInterrupt:
        if options.prompt is not None or not sys.stdin.isatty():
            raise
    finally:
        print(flush=True)
        if len(marks) > 1:
            note(_speed(marks))
    return [*asked, {"role": "assistant", "content": reply}]


def _speed(marks: list[tuple[float, int]]) -> str:
    """Describes a reply's speed, from the time and token count at its start and at each piece."""
    (began, before), (first_at, first), (last_at, last) = marks[0], marks[1], marks[-1]
    rate = f", {(last - first) / (last_at - first_at):.1f} tokens/s" if last > first else ""
    return f"[{last - before} tokens, the first after {duration(first_at - began)}{rate}]"


def _program(options: argparse.Namespace) -> Program:
    def read(file: Path) -> Program:
        return files.read_program(argparse.Namespace(file=file, data=None, device=options.device))

    source = Path(options.model)
    is_path = source.suffix == ".pte" or options.model.startswith(".") or source.is_absolute()
    is_file = source.is_file() or (is_path and not source.is_dir())
    if is_file and not is_gguf(options.model):
        return read(source)
    kept = cache_folder() / "models" / _export_name(options)
    # Earlier versions kept their exports in ~/.cache on every system.
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    for file in (kept, home / "delegate" / "models" / kept.name):
        with contextlib.suppress(FileNotFoundError, FormatError):  # a damaged file is made again
            return read(file)
    quiet_imports()
    from delegate.export import export_llm  # says what to install, if torch is missing
    from delegate.export.spool import to_be_saved_in

    kept.parent.mkdir(parents=True, exist_ok=True)
    progress(f"Exporting {options.model} to {kept}, once")
    weights = None if options.weights == "float" else options.weights
    with to_be_saved_in(kept.parent):
        export_llm(options.model, options.max_context, weights, options.precision).save(kept)
    return read(kept)


def _export_name(options: argparse.Namespace) -> str:
    """Differs for other options, and once a local model's files have changed."""
    source = Path(options.model)
    identity: list[object] = [options.model]
    if source.exists() or is_gguf(options.model):
        identity = _stamps(source := source.resolve())
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            adapter = json.loads((source / "adapter_config.json").read_bytes())
            identity += _stamps(Path(adapter["base_model_name_or_path"]).resolve())
    weights = "gguf" if source.is_file() else options.weights
    identity += [options.max_context, weights, options.precision]
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    name = re.sub(r"[^\w.-]", "_", source.name)[:64]
    return f"{name}-{weights}-{digest}.pte"


def _stamps(source: Path) -> list[object]:
    """A file or a folder, with each file's size and time."""
    paths = (
        [path for path in sorted(source.iterdir()) if path.is_file()]
        if source.is_dir()
        else [source]
    )
    return [source, *((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths)]
