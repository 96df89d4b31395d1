"""Windows, chunks, soft-capping and sinks on the subgroup-matrix route."""

import numpy as np
import pytest
from cached_attention import CHUNKED, SLIDING, check


@pytest.mark.parametrize("variant", [SLIDING, CHUNKED], ids=["sliding", "chunked"])
def test_a_prompt(variant):
    (route,) = check(variant, range(101, 250), dtype=np.float16, tolerance=3e-3)
    assert "matrix" in route
