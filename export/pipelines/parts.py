"""What a task's exporter is given, and what it hands back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from delegate.export.prepare import Prepared, prepare
from delegate.export.pretrained import Pretrained
from delegate.schema.graph import Method


class Options(NamedTuple):
    precision: Literal["fp32", "fp16"] = "fp32"
    weights: Literal["int8", "int4"] | None = None
    fallback: bool = True


@dataclass
class Parts:
    """What a task adds beside `forward`. The file stores equal weights once."""

    settings: dict[str, Any]  # as JSON; see `Pipeline._setting`
    graphs: dict[str, Prepared] = field(default_factory=dict)  # a buffer that they write is state
    methods: list[Method] = field(default_factory=list)  # those that the task lowers itself
    tokenizer: Any = None  # of transformers


class Task(NamedTuple):
    fits: Callable[[Pretrained], bool]  # whether this is the task to guess
    parts: Callable[[Pretrained, Options], Parts]  # an `UnsupportedError` names what we lack


def traced(module: torch.nn.Module, args: Sequence[Any], dynamic_shapes: Any = None) -> Prepared:
    """One method, checked against eager mode. fp16 finds its ranges on `args`."""
    return prepare(module.eval(), tuple(args), None, dynamic_shapes, check=True)["forward"]


def is_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether they differ by no more than reordered float32 arithmetic would."""
    if found.shape != expected.shape:
        return False
    return bool((found - expected).abs().max() <= 1e-4 * expected.abs().max())
