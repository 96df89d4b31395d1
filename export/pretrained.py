"""A transformers model by name: its weights, its other files, and the graph of its `forward`."""

import contextlib
import functools
import inspect
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from delegate.export.checkpoints import Checkpoint
from delegate.export.llm.copying import float32_copy
from delegate.export.prepare import Prepared, prepare
from delegate.schema.errors import InputError, UnsupportedError

try:
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from transformers.utils import cached_file

    from delegate.export.llm.sources import load_tokenizer
except ModuleNotFoundError as missing:
    advice = "exporting this model needs transformers: install it with `pip install transformers`"
    raise ModuleNotFoundError(advice, name=missing.name) from None

_BATCH, _TOKENS, _ANSWER_TOKENS = 2, 16, 5
_IMAGE_SIZE, _SAMPLES = 224, 16000


class Pretrained:
    """A model, with the head that it was saved with, and the files beside it."""

    def __init__(self, name: str, model: Any = None) -> None:
        """`name` is a folder or a hub name. It is empty for a `model` that was never saved."""
        self.name, self._given = name, model
        with loading(name):
            self.config = model.config if model is not None else _load_config(name)
        saved = (self.config.architectures or ["AutoModel"])[0]
        self.architecture: str = saved if model is None else type(model).__name__

    @property
    def is_language_model(self) -> bool:
        return self.architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()

    @property
    def model(self) -> Any:
        """In float32 and in eval mode. It is never the caller's own object."""
        return self._checkpoint.model

    @functools.cached_property
    def tokenizer(self) -> Any:
        tokenizer = load_tokenizer(None, self.model)
        if tokenizer is None:
            raise UnsupportedError("the model has no tokenizer that can be saved as tokenizer.json")
        return tokenizer

    def file(self, path: str) -> str | None:
        """Where one of the model's files is, once downloaded; None if it has no such file."""
        if not self.name:
            return None
        with loading(self.name):
            return cached_file(self.name, path, _raise_exceptions_for_missing_entries=False)

    def json(self, path: str) -> Any:
        found = self.file(path)
        with loading(f"{self.name}/{path}"):
            return json.loads(Path(found).read_text("utf-8-sig")) if found else None

    def trace_forward(self) -> Prepared:
        """On example inputs made from the configuration."""
        kwargs, dynamic_shapes = _example(self.model)
        prepared = prepare(self.model, (), kwargs, dynamic_shapes, check=True)["forward"]
        self._checkpoint.warn_of_gaps(prepared.functional, set(kwargs))
        return prepared

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint:
        if self._given is not None:
            return Checkpoint(float32_copy(self._given), self.config, {})
        kind = getattr(transformers, self.architecture, None)
        if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
            kind = transformers.AutoModel
        with loading(self.name):
            return Checkpoint.load(kind, self.name)


@contextlib.contextmanager
def opened(model: Any) -> Iterator[Pretrained]:
    """From a folder, a hub name, or a model of transformers or of sentence-transformers."""
    if isinstance(model, str | os.PathLike):
        yield Pretrained(os.fspath(model))
    elif isinstance(model, transformers.PreTrainedModel):
        yield Pretrained(model.name_or_path, model)
    elif any(kind.__module__.startswith("sentence_transformers") for kind in type(model).__mro__):
        with tempfile.TemporaryDirectory() as folder:
            model.save(folder, create_model_card=False)
            yield Pretrained(folder)
    else:
        raise InputError(
            "model: expected a folder, a hub name, or a model of transformers or of "
            f"sentence-transformers, found {type(model).__name__}"
        )


def _load_config(name: str) -> Any:
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    """Around a call of transformers that reads the model's files."""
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
