"""Large copies, which several threads share."""

from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import pytest

from delegate.runtime import host_copy


def refusing(helper):
    raise RuntimeError("can't start new thread")


@pytest.mark.parametrize("inbox", [host_copy._inbox, refusing, lambda _: SimpleQueue()])
def test_copies_are_whole_whether_helpers_come_or_not(inbox, monkeypatch):
    def copied(length):
        source = np.arange(3 * length, dtype=np.int32).reshape(3, -1)
        room = np.zeros(source.size + 2, np.int32)
        host_copy.copy(room[1:-1].reshape(3, -1), source, None)
        return np.array_equal(room, np.pad(source.ravel(), 1))

    monkeypatch.setattr(host_copy, "_MOST_HELPERS", 3)
    monkeypatch.setattr(host_copy, "_inbox", inbox)
    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(copied, range(100_001, 1_000_000, 33_331)))
