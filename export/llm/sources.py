"""Gets a model and its tokenizer from transformers, and what generation needs to know of them."""

import contextlib
import errno
import json
import os
import tempfile
from codecs import BOM_UTF8
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer, PreTrainedModel

from delegate.export.checkpoints import Checkpoint, has_file, refuse_foreign_weights
from delegate.export.llm.adapters import is_adapted, merged
from delegate.export.llm.copying import lazy_copy
from delegate.export.llm.folders import load_folder
from delegate.schema.errors import DelegateError, InputError
from delegate.schema.recognise import is_gguf

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
_TOKENIZER_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken")


class Origin(NamedTuple):
    checkpoint: Checkpoint  # its model is our own copy
    tokenizer: Any
    is_gguf: bool = False


def load(source: Any, tokenizer: Any) -> Origin:
    """The model that `export_llm` was given, and the given tokenizer, or its own, or None."""
    if not isinstance(source, str | os.PathLike):
        model = _copy_of(source)
        return Origin(Checkpoint(model, model.config, {}), load_tokenizer(tokenizer, model))
    if is_gguf(name := os.fspath(source)):
        from delegate.export.gguf.file import GgufFile
        from delegate.export.gguf.model import model_of
        from delegate.export.gguf.tokenizer import tokenizer_of

        model = model_of(file := GgufFile(name))
        tokenizer = tokenizer_of(file) if tokenizer is None else load_tokenizer(tokenizer, model)
        return Origin(Checkpoint(model, model.config, {}), tokenizer, is_gguf=True)
    try:
        checkpoint = load_folder(name)
    except (DelegateError, ImportError, MemoryError, Warning):
        raise
    except Exception as error:  # files, networks and formats each have exceptions of their own
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise
        raise InputError(f"model: cannot load {name!r}: {error}") from error
    if _has_tokenizer(name):  # an adapter's goes before its base model's
        checkpoint.model.name_or_path = name
    return Origin(checkpoint, load_tokenizer(tokenizer, checkpoint.model))


def _copy_of(given: Any) -> Any:
    model = given.get_base_model() if is_adapted(given) else given
    is_model = isinstance(model, PreTrainedModel)
    if not (is_model and model.can_generate()) or model.config.is_encoder_decoder:
        raise InputError(
            "model: expected a causal language model of transformers, or its folder or hub name, "
            f"or a GGUF file, found {type(model).__name__}"
        )
    if any(weight.is_meta for weight in given.parameters()):
        raise InputError("model: some weights are on the meta device and have no data")
    refuse_foreign_weights(type(model).__name__, model.config.to_dict())
    return lazy_copy(model) if given is model else merged(given)


def load_tokenizer(given: Any, model: Any) -> Any:
    """The given tokenizer, or else the model's own, or None."""
    if given is None and not _has_tokenizer(model.name_or_path):
        return None
    tokenizer = model.name_or_path if given is None else given
    if isinstance(tokenizer, str | os.PathLike):
        try:
            with _without_byte_order_marks(os.fspath(tokenizer)) as source:
                tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(f"tokenizer: cannot load {tokenizer!r}: {error}") from error
    return tokenizer if given is not None or hasattr(tokenizer, "backend_tokenizer") else None


@contextlib.contextmanager
def _without_byte_order_marks(source: str) -> Iterator[str]:
    """The folder, or a clean copy if an editor has marked a file, which transformers refuses."""
    files = [path for path in Path(source).glob("*") if path.suffix in _TOKENIZER_SUFFIXES]
    contents = {path.name: path.read_bytes() for path in files if path.is_file()}
    if not any(content.startswith(BOM_UTF8) for content in contents.values()):
        yield source
        return
    with tempfile.TemporaryDirectory() as copy:
        for name, content in contents.items():
            Path(copy, name).write_bytes(content.removeprefix(BOM_UTF8))
        yield copy


def _has_tokenizer(source: str) -> bool:
    """Asked of a folder without one, transformers makes up an empty tokenizer."""
    return bool(source) and any(has_file(source, name) for name in _TOKENIZER_FILES)


def stop_ids(model: Any, tokenizer: Any) -> list[int]:
    found = [model.generation_config.eos_token_id, getattr(tokenizer, "eos_token_id", None)]
    lists = [ids if isinstance(ids, list | tuple) else [ids] for ids in found if ids is not None]
    return sorted({int(token) for ids in lists for token in ids})


def generation_settings(model: Any) -> str:
    """JSON with what the model's own generation config sets, such as its temperature."""
    settings = json.loads(model.generation_config.to_json_string(ignore_metadata=True))
    kept = (key for key in settings if key != "use_cache" and not key.startswith("output_"))
    return json.dumps({key: settings[key] for key in kept if settings[key] is not None})
