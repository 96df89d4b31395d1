"""A transformers model by name: its weights, its other files, and the graph of its `forward`."""

import contextlib
import functools
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from delegate.export.checkpoints import Checkpoint
from delegate.export.example_inputs import trace_forward
from delegate.export.llm.copying import float32_copy
from delegate.export.position_buckets import tabulate_buckets
from delegate.export.prepare import Prepared
from delegate.schema.errors import InputError, UnsupportedError

try:
    import transformers
    from transformers.models.auto import modeling_auto
    from transformers.utils import cached_file

    from delegate.export.eos_classifiers import gather_last_eos
    from delegate.export.llm.sources import load_tokenizer
except ModuleNotFoundError as missing:
    advice = "exporting this model needs transformers: install it with `pip install transformers`"
    raise ModuleNotFoundError(advice, name=missing.name) from None


class Pretrained:
    """A model, with the head that it was saved with, and the files beside it."""

    def __init__(self, name: str, model: Any = None) -> None:
        """`name` is a folder or a hub name. It is empty for a `model` that was never saved."""
        self.name, self.given = name, model
        with loading(name):
            self.config = model.config if model is not None else _load_config(name)
        saved = (self.config.architectures or ["AutoModel"])[0]
        self.architecture: str = saved if model is None else type(model).__name__

    @property
    def is_language_model(self) -> bool:
        """Also if it is one with encoders around it, which transformers can load without them."""
        causal, kind = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, self.config.model_type
        with_encoders = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind)
        is_wrapped = kind in causal and self.architecture == with_encoders
        return is_wrapped or self.architecture in causal.values()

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
        prepared = trace_forward(self.model)
        self._checkpoint.warn_of_gaps(prepared.functional, set(prepared.captured.example_inputs[1]))
        return prepared

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint:
        kind = getattr(transformers, self.architecture, None)
        if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
            kind = transformers.AutoModel
        if self.given is not None:
            checkpoint = Checkpoint(float32_copy(self.given), self.config, {})
        else:
            with loading(self.name):
                checkpoint = Checkpoint.load(kind, self.name)
        gather_last_eos(checkpoint.model)
        tabulate_buckets(checkpoint.model)
        return checkpoint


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
        if isinstance(error, ImportError) and "the timm library" in str(error):
            advice = f"exporting {name} needs timm: install it with `pip install timm`"
            raise ModuleNotFoundError(advice, name="timm") from None
        raise InputError(f"transformers cannot load {name}: {error}") from error
