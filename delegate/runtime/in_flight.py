"""The in-flight queue: calls submitted without waiting, and their unreported failures."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from delegate.runtime.backends.interface import Copy, Gpu, Staging
from delegate.runtime.futures import Future
from delegate.runtime.transfer import RoundTrip, copies, fill

_DEPTH = 4  # calls in flight; one more waits for the oldest
_MOST_UNCLAIMED = 64  # failures kept for other threads, which may have ended
_SMALLEST_STAGING = 1 << 12
_EARLIER = "an earlier call, whose outputs stayed on the GPU, failed: "


class InFlightQueue:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._queue: deque[tuple[Staging, Future]] = deque()
        # Calls whose failure flag is unread or unreported. The value is the advice to reset, or ""
        # if the state does not depend on the call.
        self.unchecked: dict[Future, str] = {}
        # Unchecked calls of other programs whose outputs fed this state. Their own error does not
        # advise a reset, so this program reports them again.
        self._feeders: set[Future] = set()

    def report(self, wait: bool, everyone: bool = False) -> None:
        """Raises a failure that no tensor has raised yet.

        It is raised in the thread that made the call, or in any thread if the state depends on it.
        With `wait=False`, this blocks only on the oldest call, and only if the queue is full.
        """
        if not wait and len(self._queue) >= _DEPTH and self._queue[0][1].undecided:
            self._queue[0][1].read()
        for future, advice in list(self.unchecked.items()):
            if future.undecided and not wait:
                continue
            is_mine = everyone or advice or future.thread is threading.current_thread()
            is_unreported = not future.reported or (future in self._feeders and not everyone)
            self._feeders.discard(future)
            if is_mine and is_unreported:
                future.check(_EARLIER, advice)
            is_kept = future.failure and len(self.unchecked) <= _MOST_UNCLAIMED
            if future.reported or not (future.undecided or is_kept):
                del self.unchecked[future]

    def watch(self, future: Future, inputs: list[Future], advice: str) -> list[Future]:
        """Tracks a new call, and returns the calls whose failure would invalidate its outputs.

        Those are the calls behind the state, those behind its inputs, and itself. `advice` is empty
        unless the method has state.
        """
        own = [future] if future.undecided else []
        behind_state = [earlier for earlier, matters in self.unchecked.items() if matters]
        self._feeders.update(feeder for feeder in inputs if advice and feeder not in behind_state)
        self.unchecked.update(dict.fromkeys(inputs + own if advice else own, advice))
        return list(dict.fromkeys(behind_state + inputs + own))

    def forget_state(self) -> None:
        """Called by `reset()`: the state no longer depends on earlier calls."""
        self.unchecked = {future: "" for future, advice in self.unchecked.items() if not advice}
        self._feeders.clear()

    def submit(
        self,
        trip: RoundTrip,
        arrays: Sequence[np.ndarray[Any, Any]],
        before: list[Copy],
        after: list[Copy],
        explain: Callable[[bytearray], str | None] | None,
    ) -> Future:
        """As `Transfer.run`, with further copies, but the results are left in the future."""
        gpu, up, down = self._gpu, None, None
        if len(self._queue) >= _DEPTH:
            up, oldest = self._queue.popleft()
            down = oldest.give_up_buffer()
        if up is None or up.buffer.nbytes < trip.up.nbytes:
            up = gpu.staging(self._capacity(trip.up.nbytes), upload=True)
            up.request()
        if down is None or down.buffer.nbytes < trip.down.nbytes:
            down = gpu.staging(self._capacity(trip.down.nbytes), upload=False)
        fill(up, trip.up, arrays)  # waits for the oldest call, whose buffer this was
        uploads, downloads = copies(trip, up, down)
        if explain is None and not trip.workload.is_brief:
            explain = _no_failure  # so that its stamp is read, since a watchdog may end it
        before, after = before + uploads, downloads + after
        is_queued = bool(self._queue) and not self._queue[-1][1].is_awaited
        stamp = trip.workload.submit(before, after, down.buffer, waits=False, is_queued=is_queued)
        future = Future(down, trip.down.nbytes, stamp, explain)
        up.request()
        self._queue.append((up, future))
        return future

    def close(self) -> None:
        self._queue.clear()
        self.unchecked.clear()
        self._feeders.clear()

    def _capacity(self, needed: int) -> int:
        return min(max(_SMALLEST_STAGING, 2 * needed), self._gpu.largest_buffer)


def _no_failure(content: bytearray) -> None:
    return None
