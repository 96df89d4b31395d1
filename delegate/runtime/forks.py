"""Keeps a forked child away from the GPU, whose driver state it shares with its parent."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable

from delegate.schema.errors import DeviceError

_forked = threading.Event()
_in_child: list[Callable[[], None]] = []


def on_fork(abandon: Callable[[], None]) -> None:
    """Bars future forked children from the GPU. Each calls `abandon` as it starts."""
    if abandon not in _in_child:
        _in_child.append(abandon)


def is_child() -> bool:
    return _forked.is_set()


def check_process() -> None:
    if _forked.is_set():
        raise DeviceError(
            "the GPU was opened before this process was forked, and using it here would hang; "
            "start processes with the 'spawn' method"
        )


def _after_fork() -> None:
    if _in_child:
        _forked.set()
        for abandon in _in_child:
            abandon()
        _skip_exit_handlers()


def _skip_exit_handlers() -> None:
    """NVIDIA's exit handler would crash the child and tear down the parent's channel to the GPU.

    C runs the newest handler first, so these flush its streams and end the process before the
    inherited ones run. Python's own clean-up is over by then. Only glibc has `on_exit`.
    """
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


if hasattr(os, "register_at_fork"):  # cheaper than asking for the process's id on every call
    os.register_at_fork(after_in_child=_after_fork)
