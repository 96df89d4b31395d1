"""What a call that nobody waited for leaves behind for the host."""

from __future__ import annotations

import threading
from collections.abc import Callable

from delegate.runtime.backends.interface import Fence, Staging
from delegate.schema.errors import InputError


class Future:
    """A staging buffer with a call's failure flag and its small outputs, mapped only on demand.

    Mapping it waits for that call alone, where a fresh copy would queue behind all later ones.
    """

    def __init__(
        self,
        staging: Staging,
        nbytes: int,
        fence: Fence | None,
        explain: Callable[[bytearray], str | None] | None,
    ) -> None:
        """`explain` finds the failure in the content. A call that cannot fail has none."""
        self.fence = fence
        self.thread = threading.current_thread()  # its number may pass to a later thread
        self.failure: str | None = None
        self.reported = False
        self._staging: Staging | None = staging
        self._nbytes = nbytes
        self._explain = explain
        self._content: bytearray | None = None
        self._lock = threading.Lock()

    @property
    def undecided(self) -> bool:
        return self._explain is not None

    def read(self) -> bytearray | None:
        """None if the buffer went to a later call before anybody asked."""
        with self._lock:
            return self._read()

    def check(self, before: str = "", advice: str = "") -> None:
        """Raises the call's failure. It waits only if there may be one."""
        if self.undecided:
            self.read()
        if self.failure is not None:
            self.reported = True
            raise InputError(before + self.failure.removesuffix(advice) + advice)

    def give_up_buffer(self) -> Staging | None:
        with self._lock:
            if self.undecided or (self._staging and self._staging.requested):
                self._read()
            staging, self._staging = self._staging, None
            return staging

    def _read(self) -> bytearray | None:
        if self._content is None and self._staging is not None:
            self._content = self._staging.read(self._nbytes, self.fence)
        if self._explain is not None and self._content is not None:
            self.failure, self._explain = self._explain(self._content), None
        return self._content
