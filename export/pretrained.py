"""Exports a transformers model by name, on example inputs made from its configuration."""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch

from delegate.export.api import build
from delegate.export.checkpoints import Checkpoint
from delegate.export.prepare import prepare
from delegate.program import Program
from delegate.schema.errors import InputError, UnsupportedError

try:
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
except ModuleNotFoundError as missing:
    advice = "exporting this model needs transformers: install it with `pip install transformers`"
    raise ModuleNotFoundError(advice, name=missing.name) from None

_BATCH, _TOKENS, _ANSWER_TOKENS = 2, 16, 5
_IMAGE_SIZE, _SAMPLES = 224, 16000


def is_language_model(name: str) -> bool:
    return _architecture(name) in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()


def export_pretrained(name: str, **options: Any) -> Program:
    """With the head that it was saved with. `options` are `precision`, `weights` and `fallback`."""
    kind = getattr(transformers, _architecture(name), None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        kind = transformers.AutoModel
    with _loading(name):
        checkpoint = Checkpoint.load(kind, name)
    model = checkpoint.model.eval()
    kwargs, dynamic_shapes = _example(model)
    prepared = prepare(model, (), kwargs, dynamic_shapes, check=True)
    checkpoint.warn_of_gaps(prepared["forward"].functional, set(kwargs))
    return build(prepared, model, **options)


def _architecture(name: str) -> str:
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    return str((config.architectures or ["AutoModel"])[0])


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # files, networks and formats each have exceptions of their own
        raise InputError(f"transformers cannot load {name}: {error}") from error


def _example(model: Any) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """Keyword inputs, and their dynamic dims."""
    config, main = model.config, model.main_input_name
    accepted = inspect.signature(model.forward).parameters
    inputs: dict[str, tuple[torch.Tensor, tuple[int, ...]]] = {}

    def tokens(length: int = _TOKENS) -> tuple[torch.Tensor, tuple[int, ...]]:
        return torch.ones(_BATCH, length, dtype=torch.int64), (0, 1)

    if main == "input_ids" and "pixel_values" not in accepted:
        inputs[main] = tokens()
        if "attention_mask" in accepted:
            inputs["attention_mask"] = tokens()
        if "token_type_ids" in accepted and getattr(config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = tokens()
    elif main == "pixel_values":
        side = getattr(config, "image_size", None)
        sides = side if isinstance(side, list | tuple) else [side or _IMAGE_SIZE] * 2
        image = torch.zeros(_BATCH, getattr(config, "num_channels", 3), *sides)
        inputs[main] = image, (0,) if side else (0, 2, 3)
    elif main == "input_values":
        inputs[main] = torch.zeros(_BATCH, _SAMPLES), (0, 1)
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        frames = 2 * config.max_source_positions
        inputs[main] = torch.zeros(_BATCH, config.num_mel_bins, frames), (0,)
    else:
        raise UnsupportedError(
            f"the inputs of {type(model).__name__} cannot be guessed; "
            "call delegate.export.export from Python with example inputs"
        )
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = tokens(_ANSWER_TOKENS)
    auto = torch.export.Dim.AUTO
    shapes = {name: dict.fromkeys(dims, auto) for name, (_, dims) in inputs.items()}
    return {name: example for name, (example, _) in inputs.items()}, shapes
