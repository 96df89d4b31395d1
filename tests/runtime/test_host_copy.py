"""Large copies, which several threads share."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from delegate.runtime import host_copy


@pytest.mark.parametrize("refuses", [False, True])
def test_the_copy_is_whole_whether_or_not_the_pool_helps(refuses, monkeypatch):
    source = np.arange(3_000_003, dtype=np.int32).reshape(3, -1)
    target = np.zeros_like(source)
    with ThreadPoolExecutor(3) as pool:
        monkeypatch.setattr(host_copy, "_MOST_HELPERS", 3)
        monkeypatch.setattr(host_copy, "_pool", lambda: pool)
        if refuses:
            pool.shutdown()
        host_copy.copy(target, source, None)
        np.testing.assert_array_equal(target, source)
