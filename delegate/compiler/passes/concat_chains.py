"""Concatenations that extend each other, as in DenseNet, become prefixes of one buffer.

Each then writes only its new pieces, since `update_in_place` drops the copy of the earlier ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from delegate.compiler.ir.graph import in_order
from delegate.compiler.passes.rewrite import Canonical, rebuild
from delegate.ops.ir.build import assemble, fill
from delegate.ops.ir.layout import Shape
from delegate.ops.ir.primitives import Assemble
from delegate.ops.ir.sizes import Size
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.view import narrow

_SHORTEST_CHAIN = 3  # fewer concatenations do not pay for clearing the buffer


@dataclass(eq=False)
class _Prefix:
    """A sequence of pieces along one dim, as a node of a trie."""

    dim: int
    shorter: _Prefix | None = None
    longer: dict[Tensor, _Prefix] = field(default_factory=dict)
    concatenations: list[Tensor] = field(default_factory=list)  # of exactly these pieces
    is_claimed: bool = False

    def then(self, piece: Tensor) -> _Prefix:
        return self.longer.setdefault(piece, _Prefix(self.dim, self))


@dataclass
class _Chain:
    dim: int
    shape: Shape
    buffer: Tensor | None = None
    filled: Size = 0

    def extended_to(self, whole: Tensor) -> Tensor:
        """Writes the pieces of `whole` that the buffer lacks, and returns `whole` as a view of
        it."""
        assert isinstance(whole.primitive, Assemble)
        dim, end = self.dim, whole.shape[self.dim]
        placed = zip(whole.args, (place[dim] for place in whole.primitive.places))
        pieces = [(piece, {dim: at}) for piece, at in placed if at[0] >= self.filled]
        if self.buffer is None:
            rest = (*self.shape[:dim], self.shape[dim] - end, *self.shape[dim + 1 :])
            self.buffer = assemble(
                self.shape, [*pieces, (fill(0, whole.dtype, rest), {dim: (end, 1)})]
            )
        elif pieces:
            self.buffer = assemble(self.shape, [(self.buffer, {}), *pieces])
        self.filled = end if pieces else self.filled
        return narrow(self.buffer, dim, 0, end)


def share_concat_buffers(roots: Sequence[Tensor], constants: Canonical) -> list[Tensor]:
    if not (chains := _chains(in_order(roots, ()))):
        return list(roots)
    return rebuild(
        roots, constants, lambda old, new: chains[old].extended_to(new) if old in chains else None
    )


def _joined_dim(x: Tensor) -> int | None:
    """The dim along which `x` concatenates its arguments, if their sizes there are fixed."""
    if not isinstance(x.primitive, Assemble) or x.is_constant or len(x.args) < 2:
        return None
    dims = [dim for dim, size in enumerate(x.shape) if size != x.args[0].shape[dim]]
    if len(dims) != 1:
        return None
    (dim,), start = dims, 0
    for piece, place in zip(x.args, x.primitive.places):
        size, expected = piece.shape[dim], [(start * (d == dim), 1) for d in range(x.rank)]
        spans_the_rest = piece.shape == (*x.shape[:dim], size, *x.shape[dim + 1 :])
        if not isinstance(size, int) or list(place) != expected or not spans_the_rest:
            return None
        start += size
    return dim


def _chains(nodes: Sequence[Tensor]) -> dict[Tensor, _Chain]:
    empty: dict[int, _Prefix] = {}
    prefixes: dict[Tensor, _Prefix] = {}
    for x in nodes:
        if (dim := _joined_dim(x)) is not None:
            first, *rest = x.args
            prefix = prefixes.get(first)
            if prefix is None or prefix.dim != dim:
                prefix = empty.setdefault(dim, _Prefix(dim)).then(first)
            for piece in rest:
                prefix = prefix.then(piece)
            prefix.concatenations.append(x)
            prefixes[x] = prefix
    chains: dict[Tensor, _Chain] = {}
    for longest in sorted(prefixes, key=lambda x: x.shape[prefixes[x].dim], reverse=True):
        members: list[Tensor] = []
        prefix = prefixes[longest]
        while prefix.shorter is not None and not prefix.is_claimed:
            members += prefix.concatenations
            prefix.is_claimed, prefix = True, prefix.shorter
        if prefix.shorter is None and len(members) >= _SHORTEST_CHAIN:
            chains |= dict.fromkeys(members, _Chain(prefix.dim, longest.shape))
    return chains
