import warnings

import pytest
import torch

from delegate.runtime.devices import open_device

torch.set_num_threads(1)  # workers share the cores with a software adapter


@pytest.fixture(scope="session", autouse=True)
def device():
    """No adapter is a failure, never a skip."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        return open_device()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
