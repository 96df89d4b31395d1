import os

import pytest
import torch

from delegate.runtime import adapters
from delegate.runtime.devices import open_device

# Mesa's software driver spends most of a test compiling; LLVM's optimiser would double that.
os.environ.setdefault("GALLIVM_PERF", "nopt")
torch.set_num_threads(1)  # workers share the cores with a software adapter


@pytest.fixture(scope="session", autouse=True)
def device():
    """No adapter is a failure, never a skip."""
    return open_device()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def request_device(device):
    """Makes a device as an application would, with the library and adapter under test."""

    def request(**options):
        found = adapters.backend(device.library).adapters()
        native = next(adapter.native for adapter in found if adapter.name == device.name)
        return native.request_device_sync(**options)

    return request
