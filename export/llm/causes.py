"""Finds out why a model failed export's checks, so that its refusal can say so."""

import traceback
from typing import Any

import torch
from torch import Tensor, nn

from delegate.export.llm.caches import EmptyCache
from delegate.export.llm.comparison import differ
from delegate.schema.errors import UnsupportedError


def check_conventions(model: Any, tokens: Tensor) -> None:
    """Refuses a model whose own `forward` gives logits that no cache could."""

    def logits(ids: Tensor, **options: Any) -> Tensor:
        return model(input_ids=ids, use_cache=False, **options).logits[0]

    whole, half = logits(tokens), tokens.shape[1] // 2
    if differ(logits(tokens[:, :half]), whole[:half]):
        raise UnsupportedError("it is not causal: a token's logits depend on the tokens after it")
    if differ(logits(tokens, position_ids=torch.arange(tokens.shape[1])[None]), whole):
        raise UnsupportedError(
            "its `forward` does not number positions from 0, as `generate` does, so the two "
            "disagree in transformers"
        )


def failing_module(error: Exception) -> str:
    """Names the innermost module of those that were running."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    *_, module = (type(owner).__name__ for owner in owners if isinstance(owner, nn.Module))
    if isinstance(error, AttributeError) and isinstance(error.obj, EmptyCache):
        return f"{module} needs a cache of its own kind, with `{error.name}`"
    return f"{module} cannot continue from a cache: {error}"
