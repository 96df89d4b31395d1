"""Serve files through OpenAI's API: language models, embeddings and transcription.

  delegate serve chat.pte
  delegate serve chat.pte embed.pte --host 0.0.0.0 --api-key KEY --max-sequences 32

A model's name is its file's, without the suffix. SIGTERM or Ctrl-C lets running replies end.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import threading
from pathlib import Path

from delegate.cli import files
from delegate.cli.terminal import counted, note, plain
from delegate.schema.errors import DelegateError, InputError

REPORTS = False
_KEY_VARIABLE = "DELEGATE_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", type=Path, nargs="+", metavar="FILE", help="a .pte file")
    add("--host", default="127.0.0.1", help="default: 127.0.0.1, which only this machine reaches")
    add("--port", type=int, default=8000, help="default: 8000; 0 takes any that is free")
    add("--api-key", metavar="KEY", help=f"clients must send it (default: ${_KEY_VARIABLE})")
    add(
        "--max-sequences",
        type=int,
        default=8,
        metavar="N",
        help="replies that a model makes at once, each with a cache (default: 8)",
    )
    add(
        "--allow-origin",
        action="append",
        default=[],
        metavar="URL",
        help="a web page's origin that may call the server; may be repeated",
    )
    add("--tokenizer", type=Path, help="a tokenizer.json or its folder, for a file that has none")
    files.add_device_argument(parser)


def run(options: argparse.Namespace) -> None:
    for name in ("starlette", "python_multipart", "uvicorn"):
        if importlib.util.find_spec(name) is None:
            raise ModuleNotFoundError(f'serving needs {name}: `pip install "delegate[serve]"`')
    from delegate.serve import models, server

    key = os.environ.get(_KEY_VARIABLE) if options.api_key is None else options.api_key
    _check(options, key)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(server.listen(options.host, options.port))
        served: dict[str, models.Model] = {}
        for file in options.files:
            source = argparse.Namespace(file=file, data=None, device=options.device)
            program = stack.enter_context(files.read_program(source))
            try:
                model = models.load(program, options.max_sequences, options.tokenizer)
            except DelegateError as error:
                raise type(error)(f"{file}: {error}") from None
            served[file.stem] = model
            stack.callback(model.close)
            count = model.llm.max_sequences if isinstance(model, models.Generator) else 1
            note(plain(f"{file.stem}: {model.task}, {counted(count, 'request')} at a time"))
        if key is None and not server.is_local(listener):
            note("warning: anyone who reaches this machine can use the server; set --api-key")
        origins = [origin.rstrip("/") for origin in options.allow_origin]
        running = server.Server(served, listener, key, origins)
        if threading.current_thread() is threading.main_thread():
            # uvicorn raises the signal again when it has ended, which would skip the clean-up.
            earlier = signal.signal(signal.SIGTERM, running.handle_exit)
            stack.callback(signal.signal, signal.SIGTERM, earlier)
        host, port = listener.getsockname()[:2]
        note(f"Serving at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        running.serve_until_stopped()


def _check(options: argparse.Namespace, key: str | None) -> None:
    if key is not None and (not key or key != key.strip()):
        raise InputError("the API key is empty, or starts or ends with a space")
    if not options.host or not 0 <= options.port <= 65535:
        raise InputError("expected a --host that is not empty, and a --port from 0 to 65535")
    if options.max_sequences < 1:
        raise InputError(f"--max-sequences: expected 1 or more, found {options.max_sequences}")
    if len({file.stem for file in options.files}) < len(options.files):
        raise InputError("two files have the same name, by which clients choose a model")
