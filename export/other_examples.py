"""Makes inputs like the example, for the large activations that a placeholder would not bring.

In a transformer those come with special and frequent tokens, which have the lowest ids.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from delegate.export.names import aten

_MOST_DRAWS = 4
_ENOUGH_TOKENS = 256


def other_examples(example: Mapping[fx.Node, Any]) -> Iterator[list[Any]]:
    """Flat inputs in which tokens follow Zipf's law, and floats that were all zero are noise."""
    tensors = {node: x for node, x in example.items() if isinstance(x, Tensor) and x.numel()}
    vocabularies = {node: size for node in tensors if (size := _vocabulary(node))}
    blank = [node for node, x in tensors.items() if x.is_floating_point() and not x.any()]
    tokens = max((tensors[node].numel() for node in vocabularies), default=0)
    draws = min(_MOST_DRAWS, -(-_ENOUGH_TOKENS // tokens)) if tokens else len(blank[:1])
    generator = torch.Generator().manual_seed(0)
    for draw in range(draws):
        made = {node: torch.randn(tensors[node].shape, generator=generator) for node in blank}
        for node, size in vocabularies.items():
            ids = made[node] = (size ** torch.rand(tensors[node].shape, generator=generator)) - 1
            ids.view(-1)[-1] = (draw + 1) % size  # where a text has its closing token
        yield [made[node].to(x) if node in made else x for node, x in example.items()]


def _vocabulary(node: fx.Node) -> int:
    """The rows of the embedding table that `node` indexes, directly or through views, or 0."""
    for user in node.users:
        if user.target is aten.embedding.default and user.args[1] is node:
            rows = user.all_input_nodes[0].meta["val"].shape[0]
            return rows if isinstance(rows, int) else 0
        if getattr(user.target, "is_view", False) and (rows := _vocabulary(user)):
            return int(rows)
    return 0
