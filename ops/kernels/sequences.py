"""How the tokens of a recurrent kernel's call divide among sequences."""

from collections.abc import Sequence
from typing import NamedTuple

from delegate.ops.ir.kernel import Access
from delegate.ops.ir.sizes import Size
from delegate.ops.ir.tensor import Tensor


class Sequences(NamedTuple):
    number: Size
    length: Size  # the tokens of each
    reads: dict[str, Access]

    @staticmethod
    def of(tokens: Size, places: Sequence[Tensor]) -> "Sequences":
        """`places` is empty, or holds a slot and a start for all the tokens, or for each."""
        if not places:
            return Sequences(1, tokens, {})
        count = places[0].shape[0]
        return Sequences(count, tokens if count == 1 else 1, {"places": Access(places[0])})
