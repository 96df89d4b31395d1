"""A traced method: the graph of primitives, with its inputs, outputs and states."""

from dataclasses import dataclass, field
from typing import Any

from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import Tracing
from delegate.schema.graph import Method, Node


@dataclass(frozen=True)
class Fallback:
    node: Node
    reason: str


@dataclass
class Trace:
    tracing: Tracing
    inputs: list[tuple[str, Any]] = field(default_factory=list)  # tensors, numbers or fixed values
    input_symbols: int = 0
    outputs: list[Any] = field(default_factory=list)
    states: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # before and after a call
    fallbacks: list[Fallback] = field(default_factory=list)
    method: Method | None = None  # None for the block of a branch or a loop
