"""Loads a transformers checkpoint, and warns of what a program made from it will lack."""

import inspect
import os
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export import ExportedProgram

from delegate.export.memory import storage_key
from delegate.export.messages import warn
from delegate.export.weights import read_tensors

ADAPTER_CONFIG = "adapter_config.json"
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
        from transformers import AutoConfig

        model, report = kind.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        tensors = model.state_dict()
        missing = {key: tensors[key] for key in sorted(report["missing_keys"]) if key in tensors}
        return cls(model, AutoConfig.from_pretrained(name, trust_remote_code=False), missing)

    def warn_of_gaps(self, program: ExportedProgram, inputs: set[str]) -> None:
        """`program` is the model's functional graph, and `inputs` the arguments that it passes."""
        name = type(self.model).__name__
        live = _live_nodes(program.graph)
        read = {
            storage_key(tensor)
            for node, _, tensor in read_tensors(program)
            if self.missing and node in live
        }
        if keys := [key for key, tensor in self.missing.items() if storage_key(tensor) in read]:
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


def is_gguf_or_adapter(name: str) -> bool:
    """These are language models, though they have no config.json to say so."""
    return is_gguf(name) or has_file(name, ADAPTER_CONFIG)


def is_gguf(name: str) -> bool:
    """By its suffix or, since Ollama's files have none, by its first bytes."""
    if name.lower().endswith(".gguf"):
        return not os.path.isdir(name)
    if not os.path.isfile(name):
        return False
    with open(name, "rb") as file:
        return file.read(4) == b"GGUF"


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
