"""The method `score`, as sentence-transformers' `CrossEncoder` computes it."""

from typing import Any

import torch
from torch import Tensor, nn

from delegate.export.pipelines import sentence_stack
from delegate.export.pipelines.parts import Options, Parts
from delegate.export.pipelines.sentence_modules import Features, LogitScore, activation
from delegate.export.pipelines.text import text_method
from delegate.export.pretrained import Pretrained
from delegate.schema.errors import UnsupportedError


class _Activate(nn.Module):
    def __init__(self, path: str | None) -> None:
        super().__init__()
        self.function = activation(path) if path else None

    def forward(self, features: Features) -> None:
        scores: Tensor = features["scores"]
        is_single = scores.shape[1] == 1
        if self.function is not None:
            scores = self.function(scores)
        elif is_single:
            scores = scores.sigmoid()
        features["scores"] = scores[:, 0] if is_single else scores


def fits(source: Pretrained) -> bool:
    """Also any classifier with one label, unless it was trained for regression."""
    config = source.config
    if sentence_stack.saved_as(source) == "CrossEncoder":
        return True
    has_one_score = config.num_labels == 1 and config.problem_type is None
    is_classifier = source.architecture.endswith("ForSequenceClassification")
    return is_classifier and (has_one_score or _activation_in(config) is not None)


def parts(source: Pretrained, options: Options) -> Parts:
    saved: dict[str, Any] = {}
    if sentence_stack.saved_as(source) == "CrossEncoder":
        saved = sentence_stack.model_settings(source)
        stack = sentence_stack.saved_stack(source, "scores")
    elif source.architecture.endswith("ForCausalLM"):
        yes, no = source.tokenizer.convert_tokens_to_ids(["yes", "no"])
        if yes == no or None in (yes, no):
            raise UnsupportedError(
                'the tokenizer lacks the tokens "yes" and "no", which are scored'
            )
        stack = sentence_stack.default_stack(
            source, "text-generation", [LogitScore(yes, no)], "scores"
        )
    else:
        stack = sentence_stack.default_stack(source, "sequence-classification", [], "scores")
    stack.after.append(_Activate(saved.get("activation_fn") or _activation_in(source.config)))
    reading, no_prompt = stack.reading._replace(takes_pairs=True), torch.zeros(1, dtype=torch.long)
    score, settings = text_method(
        stack, source.config, reading, stack.padding_sides, prompt_length=no_prompt
    )
    settings |= sentence_stack.prompt_settings(saved)
    return Parts(settings, {"score": score}, tokenizer=reading.tokenizer)


def _activation_in(config: Any) -> str | None:
    """Where releases of sentence-transformers before modules.json kept it."""
    newer = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
    return newer or getattr(config, "sbert_ce_default_activation_function", None)
