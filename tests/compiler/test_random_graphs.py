import pytest
from random_graphs import check_graph


@pytest.mark.parametrize("seed", range(6))
def test_random_graph(seed):
    check_graph(seed)
