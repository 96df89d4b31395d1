"""Names the files that people pass by mistake."""

import os

HEAD_BYTES = 512  # enough to tell any of them
_EXPORT = "load the model in PyTorch, then write a .pte with delegate.export.export(...).save(path)"


def is_data_file(head: bytes) -> bool:
    """Whether a file that starts with these bytes (8 are enough) is a .ptd."""
    return head[4:8] == b"FT01"


def explain_failed_download(head: bytes) -> str | None:
    """An explanation, if a file that starts with these bytes is left from a failed download."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "the file is empty: export or download it again"
    if text.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the model: fetch the file with `git lfs pull`"
    if text.startswith((b"<!doctype", b"<!--", b"<html", b"<head", b"<?xml", b"<body")):
        return "this is an HTML page, probably an error from a download: download the file again"
    return None


def explain_foreign_file(head: bytes) -> str:
    """Says what a file that starts with these bytes is, if it is not a program, and what to do."""
    if failure := explain_failed_download(head):
        return failure
    if is_data_file(head):
        return "this is a .ptd file of weights: load the .pte, and pass this one as data=[...]"
    if head.startswith(b"PK\x03\x04"):
        return f"this is a zip archive, such as a PyTorch .pt or .pt2 file: {_EXPORT}"
    if head.startswith(b"GGUF"):
        return "this is a GGUF file: write a .pte with delegate.export.export_llm(path).save(...)"
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return f"this is a safetensors file, which holds only weights: {_EXPORT}"
    if head[4:8] == b"TFL3":
        return f"this is a TensorFlow Lite file: {_EXPORT}"
    if head[4:6] == b"BP" and head[6:8].isdigit():
        return "this is an ExecuTorch bundled program (.bpte): pass the .pte that it was made from"
    if head[4:6] in (b"ET", b"VK", b"VH") and head[6:8].isdigit():
        return f"the file's format version {head[4:8].decode()} is unknown here: upgrade delegate"
    if head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return f"this is a pickle, such as an old PyTorch .pt file: {_EXPORT}"
    if head[:1] == b"\x08" and head[2:3] in (b"\x12", b"\x1a", b"\x22", b"\x28", b"\x32", b"\x3a"):
        return f"this is an ONNX file: {_EXPORT}"
    if head.startswith(b"\x1f\x8b"):
        return "this is a gzip file: unpack it first"
    return f"this is not a .pte file or a VK00 graph: it starts with {head[:12]!r}"


def is_gguf(name: str) -> bool:
    """By its suffix or, since Ollama's files have none, by its first bytes."""
    if name.lower().endswith(".gguf"):
        return not os.path.isdir(name)
    if not os.path.isfile(name):
        return False
    with open(name, "rb") as file:
        return file.read(4) == b"GGUF"
