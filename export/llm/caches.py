"""What a model gets in place of transformers' cache."""

from typing import Any

from torch import Tensor
from transformers import Cache

from delegate.export.llm.attention import Step
from delegate.schema.errors import UnsupportedError


class EmptyCache(Cache):
    """Tells the position, and holds nothing: our attention and recurrent ops keep all state."""

    def __init__(self, step: Step) -> None:
        super().__init__(layers=[])
        self._step = step

    def __setattr__(self, name: str, value: Any) -> None:
        """Some models rebind these methods to ask one layer of the cache, and ours has none."""
        if name not in ("get_seq_length", "get_mask_sizes"):
            super().__setattr__(name, value)

    def __bool__(self) -> bool:
        return True

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._step.start

    def get_mask_sizes(self, query_length: Any, layer_idx: int = 0) -> tuple[Any, int]:
        """Masks are padded to this length. One more than any call's saves a branch in tracing."""
        return self._step.capacity + 1, 0

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values

    def get_conv_state(self, *_: Any, **__: Any) -> None:
        return None

    def update_conv_state(self, inputs: Tensor, *_: Any, **__: Any) -> Tensor:
        return inputs

    get_recurrent_state, update_recurrent_state = get_conv_state, update_conv_state

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return False

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def update_compressed_states(self, *_: Any, **__: Any) -> Any:
        raise UnsupportedError(
            "its attention picks or compresses keys in a way that we do not replace"
        )

    get_compression_tail = update_indexer = update_compressed_states


class FilledCache(EmptyCache):
    """Gives all keys and values so far, to a model that computes attention with its own code."""

    def get_mask_sizes(self, query_length: Any, layer_idx: int = 0) -> tuple[Any, int]:
        return self._step.start + query_length, 0

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        step = self._step
        caches = (step.remember(x).narrow(1, 0, step.start + step.length) for x in (keys, values))
        keys, values = (cache.transpose(1, 2) for cache in caches)
        return keys, values
