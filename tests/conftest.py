import os

import pytest
import torch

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
