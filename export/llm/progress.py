"""The progress bar of `export_llm`."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

_LAYOUT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}"
_REDRAW_SECONDS = 1.0


@contextlib.contextmanager
def progress_bar(stage: str, shown: bool | None) -> Iterator[Any]:
    """Its clock runs by itself, since tracing a large model takes minutes and reports no steps."""
    shown = sys.stderr.isatty() if shown is None else shown
    done = threading.Event()
    with tqdm(desc=stage, total=1, disable=not shown, leave=False, bar_format=_LAYOUT) as bar:

        def redraw() -> None:
            while not done.wait(_REDRAW_SECONDS):
                bar.refresh()

        clock = threading.Thread(target=redraw, daemon=True)
        clock.start()
        try:
            yield bar
        finally:
            done.set()
            clock.join()
