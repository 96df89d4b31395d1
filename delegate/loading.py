"""`load` and `run`: from whatever the caller has to a program and its results."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, TypeAlias

from delegate.program import Program
from delegate.runtime.devices import Choice
from delegate.runtime.tensors import GpuTensor
from delegate.schema.content import Bytes, open_file
from delegate.schema.errors import FormatError, MissingData, host_memory_reported
from delegate.schema.reader import read_methods
from delegate.schema.recognise import HEAD_BYTES, explain_failed_download, is_data_file

Source: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]"


def load(
    source: Source | Program,
    data: Sequence[Source] | Source | None = None,
    device: Choice = None,
    *,
    custom_ops: Collection[str] = (),
    verify_weights: bool = False,
) -> Program:
    """Reads and checks a .pte file, ours or ExecuTorch's, and opens the device.

    `data` are its .ptd files; by default they are looked for beside it. `device` is an adapter's
    index or part of its name, or a wgpu device. `custom_ops` names the custom torch ops that the
    file may call. `verify_weights` reads all weights to check their checksums, if the file has any.
    A `Program` is returned as it is, unless it is on another device or a lost one.
    """
    if isinstance(source, Program):
        if verify_weights:
            source._check_files()
            read_methods(source._content, source._data, verify_weights=True)
        return source._on(device)
    program = read_program(source, data, device, custom_ops, verify_weights)
    program._open()
    return program


@host_memory_reported()
def read_program(
    source: Source,
    data: Sequence[Source] | Source | None = None,
    device: Choice = None,
    custom_ops: Collection[str] = (),
    verify_weights: bool = False,
) -> Program:
    """As `load`, but the device is opened only when the program first runs."""
    custom_ops = (custom_ops,) if isinstance(custom_ops, str) else tuple(map(str, custom_ops or ()))
    options = device, custom_ops, verify_weights
    content = _content(source)
    given = () if data is None else data if isinstance(data, list | tuple) else [data]
    try:
        program = Program(content, [_content(item) for item in given], *options)
    except MissingData:
        if data is not None or not isinstance(source, str | os.PathLike):
            raise
        folder = Path(source).parent
        heads = {path: _head(path) for path in sorted(folder.glob("*.ptd")) if path.is_file()}
        beside = [path for path, head in heads.items() if is_data_file(head)]
        try:
            program = Program(content, [_content(path) for path in beside], *options)
        except FormatError as error:
            tried = ", ".join(map(_described, heads, heads.values())) or "no .ptd file"
            raise type(error)(f"{error}; found {tried} in {folder}") from None
    return program


def run(
    program: Source | Program,
    inputs: Sequence[Any] | Mapping[str, Any],
    method: str = "forward",
    *,
    outputs: Sequence[int] | None = None,
    on_gpu: bool | Sequence[bool | GpuTensor] = False,
) -> list[Any]:
    """Calls a method on its flat inputs, a list or a dict by name, and returns its flat outputs.

    With `outputs`, only those at these positions are computed; mutable buffers still update.
    With `on_gpu`, tensors come back as `GpuTensor`s, and the call does not wait for the GPU. A list
    chooses for each output: False, True, or a `GpuTensor` to fill.
    """
    if isinstance(program, Program):
        return program._run(inputs, method, outputs, None, on_gpu)
    with load(program) as loaded:
        return loaded._run(inputs, method, outputs, None, on_gpu)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def _described(path: Path, head: bytes) -> str:
    if is_data_file(head):
        return path.name
    return f"{path.name} ({explain_failed_download(head) or 'not a .ptd file'})"


def _content(source: Any) -> Bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return memoryview(bytes(source))  # a copy, unless it is immutable
    if isinstance(source, str | os.PathLike):
        if os.path.isdir(source):
            raise FormatError(f"{os.fspath(source)} is a folder; pass the .pte file itself")
        return open_file(source)
    if not hasattr(source, "read"):
        kind = type(source).__name__
        raise FormatError(f"expected a path, bytes or a file object, not {kind}")
    try:
        content = source.read()
    except UnicodeDecodeError:
        content = ""
    except ValueError as error:  # it is closed, or open for writing
        raise FormatError(f"the file object is not open for reading: {error}") from None
    if content == b"":
        raise FormatError("the file object is empty, or is at its end and needs seek(0)")
    if not isinstance(content, bytes):
        raise FormatError("the file was opened as text; open it with mode 'rb'")
    return memoryview(content)
