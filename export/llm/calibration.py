"""Sample tokens, and which inputs of each linear layer they make large."""

from typing import Any

import torch
from torch import Tensor, nn

from delegate.export.lazy import LazyWeight, address

_TOKENS = 128
_FLOOR = 0.05  # the least importance of a column, relative to the mean
_TEXT = (
    "The river rose 3.5 metres on 12 May 1998, and the town moved its market uphill.\n\n"
    'Q: Why? A: "Nobody knows!"\n\ndef area(r):\n    return 3.14 * r ** 2\n\nÇa va. 你好。'
)


def sample_prompt(model: Any, tokenizer: Any, most_tokens: int) -> Tensor:
    """Tokens [1, S]: text and special tokens, which bring the largest activations, then noise."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    tokens = [getattr(model.config, "bos_token_id", None)]
    if tokenizer is not None:
        tokens = [*tokenizer.encode(_TEXT), *tokenizer.all_special_ids[:8]]
    tokens = [token for token in tokens if isinstance(token, int) and 0 <= token < vocabulary]
    noise = torch.randint(vocabulary, (_TOKENS // 4,), generator=torch.Generator().manual_seed(0))
    return torch.tensor([[*tokens, *noise.tolist()][:most_tokens]])


@torch.no_grad()
def column_importance(model: Any, most_tokens: int = _TOKENS) -> dict[int, Tensor]:
    """The relative mean square of each input, by the address of the layer's weight.

    Quantization favours the large ones.
    Random tokens are enough, because the same few channels are large whatever the text.
    """
    found = {}

    def record(layer: Any, args: tuple[Any, ...]) -> None:
        if args and args[0].is_floating_point() and args[0].dim() + layer.weight.dim() == 5:
            # [1, tokens, inputs] for a linear layer, and [tokens, inputs] for experts.
            rows = args[0].flatten(0, -2)[1:]  # the first token's activations are outliers
            squares = rows.square().mean(0)
            relative = squares / squares.mean()
            if relative.isfinite().all():
                found[address(layer.weight)] = relative + _FLOOR

    kinds = nn.Parameter, LazyWeight
    layers = [m for m in model.modules() if type(getattr(m, "weight", None)) in kinds]
    hooks = [layer.register_forward_pre_hook(record) for layer in layers if layer.weight.dim() > 1]
    vocabulary = model.get_input_embeddings().weight.shape[0]
    shape, generator = (1, min(_TOKENS, most_tokens)), torch.Generator().manual_seed(0)
    try:
        model(input_ids=torch.randint(vocabulary, shape, generator=generator), use_cache=False)
    finally:
        for hook in hooks:
            hook.remove()
    return found
