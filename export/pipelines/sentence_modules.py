"""The modules that sentence-transformers puts after a transformer, rebuilt from their files.

Each takes the dict of features, and adds its result to it.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from delegate.export.pretrained import Pretrained, loading
from delegate.schema.errors import InputError, UnsupportedError

Features = dict[str, Tensor]

_SENTENCE = "sentence_embedding"
# Each pooling mode, with the flag that older files have for it.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


class Pooling(nn.Module):
    """For rows that are padded on the right."""

    def __init__(self, pooling_mode: Any = None, include_prompt: bool = True, **flags: Any) -> None:
        super().__init__()
        sizes = {"embedding_dimension", "word_embedding_dimension"}
        refuse_unknown("Pooling", flags, {*_MODES.values(), *sizes})
        modes = pooling_mode or [mode for mode, flag in _MODES.items() if flags.get(flag)] or "mean"
        self.modes = [modes] if isinstance(modes, str) else modes
        refuse_unknown("Pooling", dict.fromkeys(self.modes, True), _MODES)
        self.include_prompt = include_prompt

    def forward(self, features: Features) -> None:
        tokens, mask = features["token_embeddings"], features["attention_mask"] != 0
        if not self.include_prompt:
            mask = mask & (torch.arange(mask.shape[1]) >= features["prompt_length"])
        features[_SENTENCE] = torch.cat([_pooled(mode, tokens, mask) for mode in self.modes], -1)


def _pooled(mode: str, tokens: Tensor, mask: Tensor) -> Tensor:
    if mode == "max":
        return tokens.masked_fill(~mask[..., None], -torch.inf).amax(1)
    positions = torch.arange(1, mask.shape[1] + 1)
    if mode in ("cls", "lasttoken"):
        index = (mask.int() if mode == "cls" else mask * positions).argmax(1)
        picked = tokens.gather(1, index[:, None, None].expand(-1, 1, tokens.shape[2]))[:, 0]
        return picked if mode == "cls" else picked * mask.any(1, keepdim=True)
    weights = (mask * positions if mode == "weightedmean" else mask).float()[..., None]
    total = weights.sum(1).clamp(min=1)
    return (tokens * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class _OnFeature(nn.Module):
    """Computes one feature from another."""

    def __init__(
        self, module_input_name: str = _SENTENCE, module_output_name: str | None = None
    ) -> None:
        super().__init__()
        self.source, self.target = module_input_name, module_output_name or module_input_name

    def forward(self, features: Features) -> None:
        features[self.target] = self.compute(features[self.source])

    def compute(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class Normalize(_OnFeature):
    def compute(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


class LayerNorm(_OnFeature):
    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dimension)

    def compute(self, x: Tensor) -> Tensor:
        return self.norm(x)


class Dense(_OnFeature):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        activation_function: str = "torch.nn.Tanh",
        use_residual: bool = False,
        **names: str,
    ) -> None:
        super().__init__(**names)
        self.linear = nn.Linear(in_features, out_features, bias)
        self.activation_function = activation(activation_function)
        self.residual: nn.Module | None = nn.Identity() if use_residual else None
        if use_residual and in_features != out_features:
            self.residual = nn.Linear(in_features, out_features, bias=False)

    def compute(self, x: Tensor) -> Tensor:
        result = self.activation_function(self.linear(x))
        return result if self.residual is None else result + self.residual(x)


class LogitScore(_OnFeature):
    """How much likelier a language model finds "yes" than "no"."""

    def __init__(
        self,
        true_token_id: int,
        false_token_id: int | None = None,
        module_input_name: str = "causal_logits",
    ) -> None:
        super().__init__(module_input_name, "scores")
        self.yes, self.no = true_token_id, false_token_id

    def compute(self, x: Tensor) -> Tensor:
        score = x[:, -1, self.yes, None]
        return score if self.no is None else score - x[:, -1, self.no, None]


_MODULES: dict[str, Callable[..., nn.Module]] = {
    "Dense": Dense,
    "Dropout": nn.Identity,
    "LayerNorm": LayerNorm,
    "LogitScore": LogitScore,
    "Normalize": Normalize,
    "Pooling": Pooling,
}


def load_module(source: Pretrained, kind: str, folder: str) -> nn.Module:
    if kind not in _MODULES:
        raise UnsupportedError(f"the module {kind} of sentence-transformers is not supported")
    config = source.json(f"{folder}/config.json")
    if config is None and kind not in ("Normalize", "Dropout"):
        raise InputError(f"{source.name} lacks {folder}/config.json, for its module {kind}")
    try:
        module = _MODULES[kind](**config or {})
    except TypeError as error:
        raise UnsupportedError(f"{folder}/config.json is not supported: {error}") from None
    if module.state_dict():
        safe = source.file(f"{folder}/model.safetensors")
        pickled = None if safe else source.file(f"{folder}/pytorch_model.bin")
        if not (safe or pickled):
            raise InputError(f"{source.name} lacks {folder}/model.safetensors")
        with loading(f"{source.name}/{folder}"):
            module.load_state_dict(
                load_file(safe) if safe else torch.load(str(pickled), "cpu", weights_only=True)
            )
    return module


def activation(path: str) -> nn.Module:
    """By its class's full name. Only torch's own are built, so that a file runs no code."""
    kind = getattr(nn, path.rpartition(".")[2], None) if path.startswith("torch.nn.") else None
    if not (kind is nn.Identity or getattr(kind, "__module__", "") == nn.ReLU.__module__):
        raise UnsupportedError(f"the activation {path} is not supported")
    return kind()  # type: ignore[misc]


def refuse_unknown(owner: str, settings: dict[str, Any], known: Collection[str]) -> None:
    """A setting that is empty asks for nothing."""
    if unknown := [name for name, value in settings.items() if value and name not in known]:
        raise UnsupportedError(f"these settings of {owner} are not supported: {', '.join(unknown)}")
