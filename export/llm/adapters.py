"""Merges a PEFT adapter, such as a LoRA, into the weights of its model."""

import sys
from typing import Any

import torch
from torch import nn

from delegate.export.lazy import LazyWeight, row_chunks
from delegate.export.llm.copying import lazy_copy
from delegate.export.spool import check_room, spooled
from delegate.schema.errors import UnsupportedError

_PROBE_TOKENS = 7


def is_adapted(model: Any) -> bool:
    peft = sys.modules.get("peft")  # whoever has such a model has imported it
    return peft is not None and isinstance(model, peft.PeftModel | peft.PeftMixedModel)


def import_peft() -> Any:
    try:
        import peft
    except ModuleNotFoundError:
        advice = "an adapter needs peft: install it with `pip install peft`"
        raise ModuleNotFoundError(advice, name="peft") from None
    return peft


@torch.no_grad()
def merged(adapted: Any) -> Any:
    """A transformers model with the same logits. `adapted` is left as it is."""
    kinds = {config.peft_type.value: config for config in adapted.peft_config.values()}
    problem = f"the {' and '.join(kinds)} adapter cannot be merged into the model's weights"
    if any(config.is_prompt_learning for config in kinds.values()):
        raise UnsupportedError(f"{problem}: it adds tokens to the prompt")
    twin = lazy_copy(adapted)
    vocabulary = twin.get_input_embeddings().weight.shape[0]
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(vocabulary, (1, _PROBE_TOKENS), generator=generator)
    tuner = import_peft().tuners.tuners_utils.BaseTunerLayer
    layers = [module for module in twin.modules() if isinstance(module, tuner)]
    # A layer that is both merged and disabled unmerges itself when it runs.
    _own_tied_weights([layer for layer in layers if layer.merged and layer.disable_adapters], twin)
    expected = twin(input_ids=tokens, use_cache=False).logits
    owned = _own_weights(layers)
    try:
        is_off = all(layer.disable_adapters for layer in layers)
        model = twin.unload() if is_off else twin.merge_and_unload()
    except Exception as error:  # each method refuses in its own way
        raise UnsupportedError(f"{problem}: {error}") from error
    found = model(input_ids=tokens, use_cache=False).logits
    if not (found - expected).abs().max() <= 1e-3 * expected.abs().max():
        raise UnsupportedError(f"{problem}: that changes its logits")
    for base, name in owned:  # lazy again, so that their rounded forms go to disk too
        if (weight := getattr(base, name)).dim() > 1:
            setattr(base, name, nn.Parameter(LazyWeight.of(weight), requires_grad=False))
    return model


def _own_weights(layers: list[Any]) -> list[tuple[nn.Module, str]]:
    """Merging writes to the base layers' weights, so each layer gets copies of its own."""
    bases = {layer.get_base_layer() for layer in layers}
    owned = [(base, *item) for base in bases for item in base.named_parameters(recurse=False)]
    for (base, name, _), copy in zip(owned, _copies([weight for *_, weight in owned])):
        setattr(base, name, copy)
    return [(base, name) for base, name, _ in owned]


def _own_tied_weights(layers: list[Any], model: nn.Module) -> None:
    """As `_own_weights`, but tied weights stay tied: what was merged into one is in them all."""
    weights = {id(x): x for layer in layers for x in layer.get_base_layer().parameters(False)}
    copies = dict(zip(weights, _copies([*weights.values()])))
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if id(weight) in copies:
                setattr(module, name, copies[id(weight)])


def _copies(weights: list[Any]) -> list[nn.Parameter]:
    """In a temporary file."""
    check_room(sum(4 * weight.numel() for weight in weights))
    copies = (spooled(row_chunks(weight), weight.shape, weight.dtype) for weight in weights)
    return [nn.Parameter(copy, requires_grad=False) for copy in copies]
