"""These tests need Dawn, and an adapter on which it has subgroup matrices.

Where there is none, the conftest.py above leaves them out and says why.
"""

import pytest

from delegate.runtime.devices import open_device


@pytest.fixture(autouse=True)
def device(monkeypatch):
    monkeypatch.setenv("DELEGATE_BACKEND", "dawn")
    monkeypatch.setenv("DELEGATE_MATRIX", "always")
    opened = open_device()
    assert opened.caps.matrix, f"Dawn has no subgroup matrices on {opened.name}"
    return opened
