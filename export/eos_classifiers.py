"""BART's and T5's classifiers read a text's last end token, which they find with a boolean mask.

That makes a shape depend on values, so they get a `forward` that gathers the token instead.
"""

import types
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import SequenceClassifierOutput


def gather_last_eos(model: Any) -> None:
    """Changes `model`, if it is such a classifier."""
    if model.config.is_encoder_decoder and hasattr(model, "classification_head"):
        model.forward = types.MethodType(_forward, model)


def _forward(
    model: Any, input_ids: Tensor, attention_mask: Tensor, return_dict: bool = True
) -> SequenceClassifierOutput:
    # BART's own base model makes the decoder's input; T5's does not.
    shifted = model._shift_right(input_ids) if hasattr(model, "_shift_right") else None
    states = model.base_model(
        input_ids, attention_mask=attention_mask, decoder_input_ids=shifted, use_cache=False
    )[0]
    # Without an end token the index is -1, so the gather fails, as the model does.
    last = (
        torch.arange(input_ids.shape[1]).where(input_ids == model.config.eos_token_id, -1).amax(1)
    )
    ends = states.gather(1, last[:, None, None].expand(-1, 1, states.shape[2]))[:, 0]
    return SequenceClassifierOutput(logits=model.classification_head(ends))
