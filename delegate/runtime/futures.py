"""The future of a call that was submitted without waiting."""

from __future__ import annotations

import threading
from collections.abc import Callable

from delegate.runtime.backends.interface import Staging
from delegate.runtime.stamps import DROPPED, has_arrived
from delegate.schema.errors import DeviceError, InputError


class Future:
    """A staging buffer with a call's stamp, failure flag and small outputs, mapped on demand.

    Mapping it waits for that call alone, whereas a fresh copy would queue behind all later ones.
    """

    def __init__(
        self,
        staging: Staging,
        nbytes: int,
        stamp: int,
        explain: Callable[[bytearray], str | None] | None,
    ) -> None:
        """`explain` decodes the failure flag in the buffer. It is None if the call cannot fail."""
        self.thread = threading.current_thread()  # not its id, which a later thread may reuse
        self.failure: str | None = None
        self.reported = False
        self.is_awaited = False  # whether anyone has waited for the call
        self._staging: Staging | None = staging
        self._nbytes, self._stamp = nbytes, stamp
        self._explain = explain
        self._content: bytearray | None = None
        self._lock = threading.Lock()

    @property
    def undecided(self) -> bool:
        """Whether the call can fail, and its failure flag has not been read yet."""
        return self._explain is not None

    def read(self) -> bytearray | None:
        """Waits for the buffer's content. None if a later call has reused the buffer unread."""
        with self._lock:
            return self._read()

    def check(self, before: str = "", advice: str = "") -> None:
        """Raises the call's failure. It waits only if there may be one."""
        if self.undecided:
            self.read()
        if self.failure is not None:
            self.reported = True
            kind = DeviceError if self.failure == DROPPED else InputError
            raise kind(before + self.failure.removesuffix(advice) + advice)

    def give_up_buffer(self) -> Staging | None:
        """Returns the staging buffer for reuse, after reading a failure flag that is still due."""
        with self._lock:
            if self.undecided or (self._staging and self._staging.requested):
                self._read()
            staging, self._staging = self._staging, None
            return staging

    def _read(self) -> bytearray | None:
        if self._content is None and self._staging is not None:
            self._content, self.is_awaited = self._staging.read(self._nbytes), True
            if not has_arrived(self._stamp, self._content):
                self.failure, self._explain = DROPPED, None
        if self._explain is not None and self._content is not None:
            self.failure, self._explain = self._explain(self._content), None
        return self._content
