"""Jobs in processes of their own, which prepare side by side and then time one after another."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

_SETTLING_SECONDS = 3  # in case the host stays slow for a moment after all its cores were busy
_shared: dict[str, Any] = {}


def in_processes(job: Callable[[Any], Any], cases: Sequence[Any], at_once: int) -> Iterator[Any]:
    """Each case's result, or its exception. A job calls `alone` once, around its timings."""
    context = multiprocessing.get_context("spawn")
    for first in range(0, len(cases), at_once):
        some = cases[first : first + at_once]
        turns = context.Barrier(len(some)), context.Lock()
        with ProcessPoolExecutor(len(some), context, _join, turns) as pool:
            futures = [pool.submit(_run, job, case) for case in some]
        yield from (future.exception() or future.result() for future in futures)


@contextmanager
def alone() -> Iterator[None]:
    """Waits until every job is prepared, and then for this one's turn. Afterwards it waits for
    the others' turns, which freeing its memory would disturb."""
    barrier = _shared.pop("barrier")
    barrier.wait()
    time.sleep(_SETTLING_SECONDS)
    try:
        with _shared["lock"]:
            yield
    finally:
        barrier.wait()


def default_jobs() -> int:
    return 2 * (os.cpu_count() or 1) + 2


def _join(barrier: Any, lock: Any) -> None:
    _shared.update(barrier=barrier, lock=lock)


def _run(job: Callable[[Any], Any], case: Any) -> Any:
    try:
        return job(case)
    finally:
        if "barrier" in _shared:  # it failed early, and the others are waiting for it
            with alone():
                pass
