"""Attention for one token that also makes the token's own queries, keys and values."""

from collections.abc import Mapping
from dataclasses import replace

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Launch
from delegate.ops.kernels.attention.decode import ROUTE, Tile
from delegate.ops.kernels.folds import Fold, with_folds


def with_heads(
    caps: Caps, attention: Launch, epsilons: Mapping[str, float | None], shared_heads: int
) -> Launch | None:
    """The causal launch, if it can make the new rows of those of q, k and v in `epsilons`.

    For each NAME it loads `new_NAME`, and a cache's row goes to `kept_NAME`, both in one dim.
    With an epsilon it does `HeadNorm`'s work on `raw_NAME` and `values_NAME`, gives the result to
    `new_NAME`, and all four have rows. `shared_heads` neighbouring heads have one row of a cache.
    """
    if attention.template != ROUTE:
        return None
    depth, *sizes = (attention.options[name] for name in ("D", "G", "keys", "lanes"))
    tile = Tile(*(size for size in sizes if isinstance(size, int)))
    assert isinstance(depth, int)
    floats = {f"epsilon_{name}": x for name, x in epsilons.items() if x is not None}
    fold = Fold(attention.threads, tile.lanes, 1, caps.subgroup)
    fold_bytes = 4 * len(floats) * fold.threads // fold.shuffled
    if depth > tile.lanes or tile.workgroup_bytes(depth) + fold_bytes > caps.workgroup_bytes:
        return None
    made = {name: epsilon is not None for name, epsilon in epsilons.items()}
    launch = replace(
        attention,
        options={**attention.options, "made": made, "shared_heads": shared_heads},
        floats={**attention.floats, **floats},
    )
    return with_folds(caps, launch, along_head=fold) if floats else launch
