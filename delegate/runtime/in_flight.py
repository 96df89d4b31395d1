"""A program's calls that were submitted without waiting, and the failures that they may hide."""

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
        self._flights: deque[tuple[Staging, Future]] = deque()
        # Calls that may have failed unseen, each with advice if the state depends on it.
        self.unchecked: dict[Future, str] = {}
        # Those of them that fed the state from outside: their own errors do not ask for its reset.
        self._feeders: set[Future] = set()

    def report(self, wait: bool, everyone: bool = False) -> None:
        """Raises a failure that no tensor has raised: in the thread that made the call, or in
        any if the state depends on it. Without `wait`, only that of a call due to make room."""
        if not wait and len(self._flights) >= _DEPTH and self._flights[0][1].undecided:
            self._flights[0][1].read()
        for future, advice in list(self.unchecked.items()):
            if future.undecided and not wait:
                continue
            is_mine = everyone or advice or future.thread is threading.current_thread()
            is_news = not future.reported or (future in self._feeders and not everyone)
            self._feeders.discard(future)
            if is_mine and is_news:
                future.check(_EARLIER, advice)
            is_kept = future.failure and len(self.unchecked) <= _MOST_UNCLAIMED
            if future.reported or not (future.undecided or is_kept):
                del self.unchecked[future]

    def watch(self, future: Future, inputs: list[Future], advice: str) -> list[Future]:
        """Notes a call, with `advice` if it has state. Returns the calls whose failure would spoil
        its outputs: those behind the state, those behind its inputs, and itself."""
        own = [future] if future.undecided else []
        behind_state = [earlier for earlier, matters in self.unchecked.items() if matters]
        self._feeders.update(feeder for feeder in inputs if advice and feeder not in behind_state)
        self.unchecked.update(dict.fromkeys(inputs + own if advice else own, advice))
        return list(dict.fromkeys(behind_state + inputs + own))

    def forget_state(self) -> None:
        """After a reset, only their tensors depend on the calls before it."""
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
        gpu, up, down, last_use = self._gpu, None, None, None
        if len(self._flights) >= _DEPTH:
            up, oldest = self._flights.popleft()
            last_use = oldest.fence
            gpu.wait(last_use)
            down = oldest.give_up_buffer()
        if up is None or up.buffer.nbytes < trip.up.nbytes:
            up = gpu.staging(self._capacity(trip.up.nbytes), upload=True)
            up.request()
        if down is None or down.buffer.nbytes < trip.down.nbytes:
            down = gpu.staging(self._capacity(trip.down.nbytes), upload=False)
        fill(up, trip.up, arrays, last_use)
        uploads, downloads = copies(trip, up, down)
        trip.submit(gpu, before + uploads, downloads + after)
        future = Future(down, trip.down.nbytes, gpu.fence(), explain)
        up.request()
        self._flights.append((up, future))
        return future

    def close(self) -> None:
        self._flights.clear()
        self.unchecked.clear()
        self._feeders.clear()

    def _capacity(self, needed: int) -> int:
        return min(max(_SMALLEST_STAGING, 2 * needed), self._gpu.largest_buffer)
