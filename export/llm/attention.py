"""Attention over a cache, as an implementation that transformers' models can be switched to.

The model is traced with no cache of its own, and with pure placeholder ops. That keeps
mutation out of torch's graph; `with_caches` then turns those ops into state.
"""

from __future__ import annotations

import contextvars
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from delegate.schema.dtypes import DType
from delegate.schema.errors import UnsupportedError
from delegate.schema.graph import Method, Node, Ref, State, TensorInfo

IMPLEMENTATION = "delegate"
# Tensors that models pass to every attention implementation, and that affect no score.
_BOOKKEEPING = ("position_ids", "cache_position", "position_embeddings")

_OPS = torch.library.Library("delegate_llm", "DEF")
_OPS.define("remember(Tensor rows, SymInt start, int capacity) -> Tensor")
_OPS.define(
    "attend(Tensor q, Tensor keys, Tensor values, SymInt start, float scale, int? window, "
    "bool chunked, float? softcap, Tensor? sinks) -> Tensor"
)
_OPS.define("rotate(Tensor q, Tensor k, Tensor cos, Tensor sin, SymInt start) -> (Tensor, Tensor)")
_REMEMBER, _ATTEND = "delegate_llm.remember.default", "delegate_llm.attend.default"
STAND_INS = {
    _REMEMBER: "llama.update_cache.default",
    _ATTEND: "delegate.attend.default",
    "delegate_llm.rotate.default": "et_vk.apply_rotary_emb_hf.default",
}


@torch.library.register_fake("delegate_llm::remember")
def _whole_cache(rows: Tensor, start: int, capacity: int) -> Tensor:
    return rows.new_empty((1, capacity, *rows.shape[2:]))


@torch.library.register_fake("delegate_llm::attend")
def _attended(q: Tensor, keys: Tensor, values: Tensor, *rest: Any) -> Tensor:
    return q.new_empty((*q.shape[:3], values.shape[3]))


@torch.library.register_fake("delegate_llm::rotate")
def _rotated(q: Tensor, k: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(q), torch.empty_like(k)


# Torch runs this op only to find ranges, on a prompt at position 0: its rows are the whole cache.
@torch.library.impl(_OPS, "remember", "CPU")
def _first_rows(rows: Tensor, *rest: Any) -> Tensor:
    return rows.clone()


@torch.library.impl(_OPS, "attend", "CPU")
def _attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    start: int,
    scale: float,
    window: int | None,
    chunked: bool,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    length, filled = q.shape[1], keys.shape[1]
    keys, values = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (keys, values))
    scores = torch.einsum("bshd,blhd->bhsl", q, keys) * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    positions = torch.arange(start, start + length)[:, None]
    visible = _Mask(window, chunked).visible(positions, torch.arange(filled))
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(1, -1, length, 1)], -1)
    return torch.einsum("bhsl,blhd->bshd", scores.softmax(-1)[..., :filled], values).contiguous()


@torch.library.impl(_OPS, "rotate", "CPU")
def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, start: int) -> tuple[Tensor, Tensor]:
    def rotate(x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        rows = slice(start, start + x.shape[1])
        return x * cos[:, rows, None] + torch.cat([-high, low], -1) * sin[:, rows, None]

    return rotate(q), rotate(k)


@dataclasses.dataclass
class Step:
    """One call of the model, on `length` tokens from position `start`."""

    start: Any
    length: Any
    capacity: int
    # In an eager run: what each cache holds, in the order of use. Each is replaced as it is used.
    history: list[Tensor] | None = None
    # The cache of each tensor of keys or values. Layers that are given one tensor share its cache.
    _cache_of: dict[Tensor, Tensor] = dataclasses.field(default_factory=dict, init=False)

    @property
    def caches(self) -> int:
        return len(self._cache_of)

    def remember(self, heads: Tensor) -> Tensor:
        """Adds keys or values [1, H, S, D] to their cache [1, positions, H, D], and returns it."""
        if heads not in self._cache_of:
            index, rows = self.caches, heads.transpose(1, 2)
            if self.history is None:
                cache = torch.ops.delegate_llm.remember(rows, self.start, self.capacity)
            else:
                cache = torch.cat([*self.history[index : index + 1], rows], 1)
                self.history[index : index + 1] = [cache]
            self._cache_of[heads] = cache
        return self._cache_of[heads]


STEP: contextvars.ContextVar[Step] = contextvars.ContextVar("step")


class DropsQueries(UnsupportedError):
    """The model attends from only the tokens whose logits it is asked to keep."""


@dataclasses.dataclass(frozen=True)
class _Mask:
    """Passes through the model in place of a causal mask [1, 1, queries, keys]."""

    window: int | None
    chunked: bool  # whether the window is the query's own chunk, and so does not slide

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        if self.window is None:
            return keys <= queries
        first = queries - (queries % self.window if self.chunked else self.window - 1)
        return (first <= keys) & (keys <= queries)

    def __getitem__(self, index: Any) -> _Mask:
        parts = index if isinstance(index, tuple) else (index,)
        if any(part not in (..., slice(None), slice(0, None)) for part in parts):
            raise DropsQueries("it attends from only some of the tokens")
        return self


def _mask(
    mask_function: Callable[..., Tensor],
    local_size: int | None = None,
    config: Any = None,
    **_: Any,
) -> _Mask | None:
    """None for any other kind of mask, which is refused only if it reaches attention."""
    step = STEP.get()
    window = local_size if local_size is not None and local_size < step.capacity else None
    chunked = window is not None and window == getattr(config, "attention_chunk_size", None)
    mask = _Mask(window, chunked)
    if step.history is not None:
        queries = torch.linspace(0, step.capacity - 1, 67).long()[:, None]
        keys, first = torch.arange(step.capacity)[None], torch.tensor(0)
        if (mask_function(first, first, queries, keys) != mask.visible(queries, keys)).any():
            return None
    return mask


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # the sinks
    **options: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _Mask):
        kinds = "causal, a sliding window or chunks"
        raise UnsupportedError(f"the mask of {type(module).__name__} is not {kinds}")
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in _BOOKKEEPING:
            raise UnsupportedError(f"the `{name}` of {type(module).__name__} is not reproduced")
    step, q = STEP.get(), query.transpose(1, 2)
    caches = step.remember(key), step.remember(value)
    scale = float(q.shape[3] ** -0.5 if scaling is None else scaling)
    variant = attention_mask.window, attention_mask.chunked, softcap, s_aux
    return torch.ops.delegate_llm.attend(q, *caches, step.start, scale, *variant), None


def with_caches(method: Method) -> Method:
    """Replaces the placeholder ops by the runtime's ops, over one state for each cache.

    Under fp16 a cache holds float16, unless its rows lack the range.
    """
    values, states, nodes = list(method.values), list(method.states), []
    for node in method.nodes:
        if node.name == _REMEMBER:
            (rows, start, *_), (cache,) = node.args, node.outputs
            info = values[cache.id]
            if method.precision == "fp16" and isinstance(info, TensorInfo) and not info.wide:
                values[cache.id] = dataclasses.replace(info, dtype=DType.FLOAT16)
            states.append(State(f"cache_{len(states)}", cache, cache))
            values.append(TensorInfo(DType.FLOAT32, (1,)))
            unused = Ref(len(values) - 1)
            node = Node(STAND_INS[node.name], (rows, cache, start), (unused,))
        elif node.name == _ATTEND and not any(node.args[5:]):  # ExecuTorch has plain attention
            *operands, scale = node.args[:5]
            args = *operands, None, 0.0, True, scale
            node = Node("llama.custom_sdpa.default", args, node.outputs)
        elif node.name in STAND_INS:
            node = Node(STAND_INS[node.name], node.args, node.outputs)
        nodes.append(node)
    return dataclasses.replace(method, values=values, states=states, nodes=nodes)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
