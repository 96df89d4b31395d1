"""Windows, chunks, soft-capping and sinks on every kind of route, alone and in a batch."""

import pytest
from cached_attention import CHUNKED, SLIDING, Variant, check

from delegate.schema.errors import InputError

each_variant = pytest.mark.parametrize("variant", [SLIDING, CHUNKED], ids=["sliding", "chunked"])
WIDE = 260  # too wide a head for the kernel


@each_variant
@pytest.mark.parametrize(
    ("routes", "positions"),
    [
        (["attention/decode"], range(177, 183)),
        (["attention/decode", "attention/decode-split"], range(177, 183)),
        (["attention/16x32-64"], range(5, 200)),
        (["attention/32x64-128", "attention/split"], range(101, 300)),
    ],
    ids=["decode", "decode split", "blocks", "blocks split"],
)
def test_a_prompt(variant, routes, positions):
    taken = check(variant, positions, routes=routes)
    assert taken[0].startswith(routes[0]) and len(taken) <= 2


@each_variant
@pytest.mark.parametrize("routes", [(), ["attention/decode-split"]], ids=["whole", "split"])
def test_each_query_has_its_own_cache_and_position(variant, routes):
    taken = check(variant, [299, 0, 180, 64, 179], [3, 0, 5, 1, 2], routes=routes)
    assert set(taken) <= {"attention/decode", "attention/decode split", "attention/merge"}


def test_wide_heads_are_computed_op_by_op():
    check(SLIDING, range(80, 85), size=WIDE)
    check(CHUNKED, [100, 3], [2, 0], size=WIDE)
    check(SLIDING, [299, 3], [2, 0], size=WIDE)


@pytest.mark.parametrize(
    ("positions", "slots", "message"),
    [([300], [0], "positions: expected 0 to 299"), ([4, 4], [1, 1], "each token needs its own")],
)
def test_bad_places_are_refused(positions, slots, message):
    with pytest.raises(InputError, match=message):
        check(Variant(), positions, slots)
