"""Attention over the keys that an indexer picks, as in DeepSeek V3.2 and Qwen4.

Within its budget an indexer picks every key, so up to that length this is causal attention.
"""

import sys
from typing import Any

from torch import Tensor, nn
from transformers import Cache
from transformers.masking_utils import create_causal_mask

from delegate.export.torch_compat.patches import Patch
from delegate.schema.errors import UnsupportedError

_MASK_OF_PICKS, _INDEXERS_MASK = "build_attention_mask_from_topk", "create_compression_mask"


class _EveryKey(nn.Module):
    def __init__(self, source: str) -> None:
        super().__init__()
        self.source = source  # the Python module of the indexer that it replaces

    def forward(self, *_: Any, **__: Any) -> str:
        return "every key"  # in place of the indices, which models only pass on


def remove_indexers(model: nn.Module, capacity: int) -> None:
    for path, module in list(model.named_modules()):
        kind = type(module)
        budget = getattr(module, "index_topk", getattr(module, "token_budget", None))
        names = vars(sys.modules[kind.__module__]) if kind.__name__.endswith("Indexer") else {}
        if budget is None or not {_MASK_OF_PICKS, _INDEXERS_MASK} <= names.keys():
            continue
        if capacity > budget:
            raise UnsupportedError(
                f"{kind.__name__} picks among the keys once there are over {budget}, which is not "
                f"reproduced; export with a max_context of {budget} or less"
            )
        model.set_submodule(path, _EveryKey(kind.__module__))


def causal_masks(model: nn.Module, cache: Cache) -> list[Patch]:
    """Makes the layers whose indexers were removed attend to every earlier key."""

    def causal(config: Any, topk_indices: str, query_states: Tensor, kv_length: Any) -> Any:
        return create_causal_mask(config, query_states[:, 0], None, cache)

    patches = []
    for source in {module.source for module in model.modules() if isinstance(module, _EveryKey)}:
        patches.append(Patch(source, _MASK_OF_PICKS, lambda original: causal))
        patches.append(Patch(source, _INDEXERS_MASK, lambda original: lambda **_: None))
    return patches
