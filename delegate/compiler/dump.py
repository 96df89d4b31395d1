"""DELEGATE_DUMP=folder: writes each stage of a compilation as text, and then its WGSL."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

from delegate.compiler.codegen.listing import of_plans
from delegate.compiler.ir.plan import Plan
from delegate.compiler.ir.trace import Trace
from delegate.compiler.printer import Form, text_of
from delegate.ops.ir.caps import Caps
from delegate.schema.errors import InputError


def written(
    stages: Iterable[tuple[str, Form]], trace: Trace, caps: Caps
) -> Iterator[tuple[str, Form]]:
    """Yields each stage after writing it, so that the input of a pass that fails is on disk."""
    if not (folder := os.environ.get("DELEGATE_DUMP")):
        yield from stages
        return
    try:
        prefix = _claim(Path(folder), trace)
        for number, (name, form) in enumerate(stages, 1):
            _write(prefix, f"{number:02}-{name}.txt", text_of(form))
            for place, variant in enumerate(
                of_plans([form], caps) if isinstance(form, Plan) else ()
            ):
                code = f"// {_plain(' '.join(variant.ops), '. ')}\n{variant.shader.code}"
                _write(prefix, f"shader-{place:03}-{_plain(variant.route)}.wgsl", code)
            yield name, form
    except OSError as error:
        raise InputError(f"cannot write to DELEGATE_DUMP={folder}: {error}") from None


def _claim(folder: Path, trace: Trace) -> Path:
    """Writes the first file under a prefix that no other compilation has, such as forward-1."""
    folder.mkdir(parents=True, exist_ok=True)
    name = _plain(trace.method.name[:80]) if trace.method else "block"
    for number in count(1):
        try:
            with open(folder / f"{name}-{number}.00-aten.txt", "x", encoding="utf-8") as file:
                file.write(
                    text_of(trace.method) if trace.method else "# see the enclosing method\n"
                )
            break
        except FileExistsError:
            continue
    return folder / f"{name}-{number}"


def _write(prefix: Path, suffix: str, text: str) -> None:
    Path(f"{prefix}.{suffix}").write_text(text, encoding="utf-8")


def _plain(text: str, allowed: str = "") -> str:
    """Sanitizes a name from the model's file, which goes into a path or a WGSL comment."""
    return re.sub(rf"[^A-Za-z0-9{allowed}]+", "_", text)
