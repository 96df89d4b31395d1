"""Loads a transformers checkpoint, and warns of what a program made from it will lack."""

import inspect
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export import ExportedProgram

from delegate.export.memory import storage_key
from delegate.export.messages import warn
from delegate.export.weights import read_tensors
from delegate.schema.errors import UnsupportedError
from delegate.schema.recognise import is_gguf

ADAPTER_CONFIG = "adapter_config.json"
_FOREIGN = {"gptq": "GPTQ", "awq": "AWQ", "mlx": "MLX", "exl2": "EXL2", "exl3": "EXL3"}
_NO_BAR = {"disable": True}
_LISTED = 5
# For each encoder: its part of the configuration, and the inputs that reach it.
_TOWERS = {
    "vision": ("vision_config", {"pixel_values", "image_patches"}),
    "audio": ("audio_config", {"input_features", "input_values"}),
}


class Checkpoint(NamedTuple):
    model: Any
    config: Any  # as saved: the model may be only its text part
    missing: dict[str, torch.Tensor]  # the weights that transformers had to initialize

    @classmethod
    def load(cls, kind: Any, name: str) -> "Checkpoint":
        """With `kind.from_pretrained`, in float32. Code that comes with it is never run."""
        return _loaded(kind, name, read_config(name))

    def warn_of_gaps(self, program: ExportedProgram, inputs: set[str]) -> None:
        """`program` is the model's functional graph, and `inputs` the arguments that it passes."""
        name = type(self.model).__name__
        live = _live_nodes(program.graph)
        read = {
            storage_key(tensor)
            for node, _, tensor in read_tensors(program)
            if self.missing and node in live
        }
        # What the model no longer holds has been merged or rearranged into weights that it reads.
        held = {storage_key(tensor) for tensor in self.model.state_dict().values()}
        unread = held - read
        if keys := [key for key, x in self.missing.items() if storage_key(x) not in unread]:
            more = f" and {len(keys) - _LISTED} more" if len(keys) > _LISTED else ""
            warn(
                f"the checkpoint is missing weights that {name} uses, so they are newly "
                f"initialized and the results are not the trained model's: "
                f"{', '.join(keys[:_LISTED])}{more}"
            )
        accepted = inspect.signature(self.model.forward).parameters
        for tower, (section, arguments) in _TOWERS.items():
            is_there = getattr(self.config, section, None) or arguments & accepted.keys()
            if is_there and not arguments & inputs:
                warn(
                    f"the {tower} tower of the checkpoint is dropped: the file takes no such input"
                )


def _loaded(kind: Any, name: str | None, saved: Any, **options: Any) -> Checkpoint:
    model, report = kind.from_pretrained(
        name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, **options
    )
    tensors = model.state_dict()
    missing = {key: tensors[key] for key in sorted(report["missing_keys"]) if key in tensors}
    return Checkpoint(model, saved, missing)


def model_with(auto: Any, config: Any, weights: dict[str, torch.Tensor]) -> Checkpoint:
    """The model that the class `auto` picks for `config`, with these weights of a checkpoint."""
    from transformers import logging

    kind = auto._model_mapping[type(config)]
    text = config.get_text_config()
    own = text if kind.config_class is type(text) else config
    if getattr(config, "tie_word_embeddings", False):  # the text part's may not say so
        own.tie_word_embeddings = True
    # The weights are not read yet, so a bar of their loading would mislead.
    hook = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | _NO_BAR))
    try:
        return _loaded(kind, None, config, config=own, state_dict=weights)
    finally:
        logging.set_tqdm_hook(hook)


def read_config(name: str) -> Any:
    """Refuses a checkpoint whose weights only another library's kernels can read."""
    from transformers import AutoConfig, PreTrainedConfig

    refuse_foreign_weights(name, PreTrainedConfig.get_config_dict(name)[0])
    return AutoConfig.from_pretrained(name, trust_remote_code=False)


def refuse_foreign_weights(name: str, config: dict[str, Any]) -> None:
    settings = config.get("quantization_config") or config.get("quantization")
    if not isinstance(settings, dict):
        return
    method = settings.get("quant_method") or ("mlx" if "bits" in settings else None)
    if not isinstance(method, str):
        return
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    # transformers would load the weights of a method that it does not know without their scales.
    if (method := method.lower()) in _FOREIGN or method not in AUTO_QUANTIZATION_CONFIG_MAPPING:
        raise foreign_weights(name, _FOREIGN.get(method, method[:40]))


def foreign_weights(name: str, method: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} is quantized with {method}, which is not read: export the unquantized model, or "
        "a GGUF file of it, instead"
    )


def is_gguf_or_adapter(name: str) -> bool:
    """These are language models, though they have no config.json to say so."""
    return is_gguf(name) or has_file(name, ADAPTER_CONFIG) or bool(gguf_files_in(name))


def gguf_files_in(name: str) -> list[Path]:
    """Those of a folder that holds no transformers model."""
    return [] if Path(name, "config.json").exists() else sorted(Path(name).glob("*.gguf"))


def has_file(source: str, name: str) -> bool:
    """Whether a folder, or a repository on the hub, has that file."""
    if os.path.exists(source):
        return os.path.isfile(os.path.join(source, name))
    from transformers.utils import cached_file

    try:
        return bool(cached_file(source, name))
    except (OSError, ValueError):
        return False


def _live_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Those that an output depends on."""
    live = {graph.output_node()}
    for node in reversed(graph.nodes):
        live.update(node.all_input_nodes if node in live else ())
    return live
