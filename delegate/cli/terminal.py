"""What the commands print. Reports go to standard output, and progress to standard error."""

import argparse
import contextlib
import json
import logging
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

Report: TypeAlias = dict[str, Any]

_WIDEST_PADDED = 60  # one long name should not push a whole column aside


def plain(text: object) -> str:
    """Spells out the characters that a terminal would obey or hide, such as escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def one_line(text: str) -> str:
    return plain(" ".join(text.split()))


def note(line: str) -> None:
    """Writes to standard error. If that is full or closed, the command goes on."""
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)


def quiet_imports() -> None:
    """transformers imports torchao if it is installed, which logs lines that concern no export."""
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).setLevel(logging.ERROR)


def progress(message: str) -> None:
    """Tells someone who is watching; a script's log stays free of it."""
    if sys.stderr.isatty():
        note(f"{plain(message)} ...")


@contextlib.contextmanager
def meter() -> Iterator[Callable[[float, str], None]]:
    """Gives a function that shows the share that is done, and the present step, on one line."""
    width = shutil.get_terminal_size().columns - 1

    def rewrite(line: str) -> None:
        if sys.stderr.isatty():
            with contextlib.suppress(OSError):
                print(f"\r{plain(line):{width}.{width}}\r", end="", file=sys.stderr, flush=True)

    try:
        yield lambda share, step: rewrite(f"{share:4.0%} {step}")
    finally:
        rewrite("")


def show(
    options: argparse.Namespace, report: Report, lines: Callable[[Report], Iterable[str]]
) -> None:
    if options.json:
        print(json.dumps(report, indent=2, allow_nan=False))
        return
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines(report):
        print(plain(line).encode(encoding, "backslashreplace").decode(encoding))


def table(rows: Iterable[Sequence[object]], align: str, indent: int = 0) -> Iterator[str]:
    """`align` has a < or a > for each column."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_PADDED) for column in zip(*cells)]
    for row in cells:
        padded = (f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths))
        yield (" " * indent + "  ".join(padded)).rstrip()


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def size(nbytes: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} B"


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.2f} {unit}"
    return f"{seconds * 1e6:.1f} us"


def tensor_type(dtype: object, shape: Iterable[object]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def short_ops(names: Iterable[str]) -> str:
    """Such as "linear + relu", for aten.linear.default and aten.relu.default."""
    stems = (name.split(".")[1] if name.count(".") == 2 else name for name in names)
    return " + ".join(dict.fromkeys(stems))
