import functools
import gc
import logging
import os
from pathlib import Path

import pytest
import torch

import delegate
from delegate.runtime import adapters
from delegate.runtime.capabilities import matrix_shape
from delegate.runtime.devices import open_device

# Mesa's software driver spends most of a test compiling; LLVM's optimiser would double that.
os.environ.setdefault("GALLIVM_PERF", "nopt")
os.environ.setdefault("DELEGATE_TUNING", "fixed")  # the same routes on every run
torch.set_num_threads(1)  # workers share the cores with a software adapter
# Torch describes every graph for this logger once it has a handler, and pytest would add its own.
logging.getLogger("torch.__trace").addHandler = lambda handler: None


@pytest.fixture(scope="session", autouse=True)
def device():
    """The device under test. A missing adapter fails the tests, and never skips them."""
    return open_device()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def request_device(device):
    """Makes a device as an application would, with the library and adapter under test."""

    def request(**options):
        found = adapters.backend(device.gpu.library).adapters()
        native = next(adapter.native for adapter in found if adapter.name == device.name)
        return native.request_device_sync(**options)

    return request


@functools.cache
def reason_to_leave_dawn_out():
    """None with DELEGATE_BACKEND=dawn, as in CI: tests/dawn then fails if it cannot run."""
    if os.environ.get("DELEGATE_BACKEND") == "dawn":
        return None
    try:
        adapter = adapters.on_dawn(
            adapters.choose_adapter(os.environ.get("DELEGATE_ADAPTER") or None)
        )
    except delegate.DeviceError as error:
        return str(error)
    return None if matrix_shape(adapter) else f"Dawn has no subgroup matrices on {adapter.name}"


def pytest_ignore_collect(collection_path):
    return (
        collection_path == Path(__file__).with_name("dawn") and bool(reason_to_leave_dawn_out())
    ) or None


def pytest_collection_finish():
    """Spares the garbage collector from walking torch's modules over and over."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_terminal_summary(terminalreporter):
    if reason := reason_to_leave_dawn_out():
        terminalreporter.write_line(
            f"Left out tests/dawn, the Dawn backend and the subgroup-matrix routes: {reason}. "
            "`scripts/test-dawn` runs them on Mesa's software driver."
        )
