"""Every architecture in the zoo. Too slow for the suite: `pytest tests/models/architectures.py`."""

import pytest
from model_check import check_model
from zoo import ARCHITECTURES


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture_matches(name, tmp_path):
    build, inputs = ARCHITECTURES[name]
    check_model(build(), inputs, tmp_path)
