"""Warnings that point at the caller's code."""

import sys
import warnings

_OWN_MODULES = ("delegate.export", "contextlib")  # contextlib: a context used as a decorator


def warn(message: str) -> None:
    """Warns from the first frame outside the exporter."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OWN_MODULES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
