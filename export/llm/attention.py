"""Attention over a cache, as an implementation that transformers' models can be switched to.

The model is traced with no cache of its own, and with pure placeholder ops. That keeps
mutation out of torch's graph; `with_caches` then turns those ops into state.
"""

from __future__ import annotations

import contextvars
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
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
    "attend(Tensor q, Tensor keys, Tensor values, SymInt start, Tensor? mask, float dropout, "
    "bool is_causal, float? scale) -> Tensor"
)
_OPS.define("rotate(Tensor q, Tensor k, Tensor cos, Tensor sin, SymInt start) -> (Tensor, Tensor)")
_REMEMBER = "delegate_llm.remember.default"
STAND_INS = {
    _REMEMBER: "llama.update_cache.default",
    "delegate_llm.attend.default": "llama.custom_sdpa.default",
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


# Torch runs these ops only to find ranges, on a prompt at position 0: its rows are the whole cache.
@torch.library.impl(_OPS, "remember", "CPU")
def _first_rows(rows: Tensor, *rest: Any) -> Tensor:
    return rows.clone()


@torch.library.impl(_OPS, "attend", "CPU")
def _attend(q: Tensor, keys: Tensor, values: Tensor, *rest: Any) -> Tensor:
    _, mask, _, _, scale = rest
    length = q.shape[1]
    mask = Step(0, length, length).visible(length, None) if mask is None else mask[:, :length]
    q, keys, values = (x.transpose(1, 2) for x in (q, keys, values))
    attended = scaled_dot_product_attention(q, keys, values, mask, scale=scale, enable_gqa=True)
    return attended.transpose(1, 2).contiguous()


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
    caches: int = 0

    def remember(self, rows: Tensor) -> Tensor:
        """Adds rows [1, S, H, D] to the next cache, and returns that."""
        index, self.caches = self.caches, self.caches + 1
        if self.history is None:
            return torch.ops.delegate_llm.remember(rows, self.start, self.capacity)
        self.history[index : index + 1] = [torch.cat([*self.history[index : index + 1], rows], 1)]
        return self.history[index]

    def visible(self, keys: Any, window: int | None) -> Tensor:
        return _visible(torch.arange(self.length)[:, None] + self.start, torch.arange(keys), window)


STEP: contextvars.ContextVar[Step] = contextvars.ContextVar("step")


class _Mask(NamedTuple):
    """Passes through the model in place of a causal mask."""

    window: int | None


def _visible(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    return keys <= queries if window is None else (keys <= queries) & (keys > queries - window)


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> _Mask:
    step = STEP.get()
    window = local_size if local_size is not None and local_size < step.capacity else None
    if step.history is not None:
        queries = torch.linspace(0, step.capacity - 1, 67).long()[:, None]
        keys, first = torch.arange(step.capacity)[None], torch.tensor(0)
        if (mask_function(first, first, queries, keys) != _visible(queries, keys, window)).any():
            raise UnsupportedError("its attention mask is neither causal nor a sliding window")
    return _Mask(window)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _Mask):
        raise UnsupportedError(f"{type(module).__name__} makes an attention mask of its own")
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in _BOOKKEEPING:
            raise UnsupportedError(f"the `{name}` of {type(module).__name__} is not reproduced")
    step, window = STEP.get(), attention_mask.window
    q, keys, values = (
        query.transpose(1, 2),
        *(step.remember(x.transpose(1, 2)) for x in (key, value)),
    )
    scale = float(q.shape[3] ** -0.5 if scaling is None else scaling)
    if softcap is not None or step.history is not None:
        return _unfused_attention(step, q, keys, values, window, scale, softcap), None
    mask = None if window is None else step.visible(step.capacity, window)
    return torch.ops.delegate_llm.attend(q, keys, values, step.start, mask, 0.0, True, scale), None


def _unfused_attention(
    step: Step,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    window: int | None,
    scale: float,
    softcap: float | None,
) -> Tensor:
    filled = step.start + step.length
    keys, values = (x.narrow(1, 0, filled).transpose(1, 2) for x in (keys, values))
    grouped = q.transpose(1, 2).unflatten(1, (keys.shape[1], -1))
    scores = grouped @ keys.transpose(2, 3)[:, :, None] * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    weights = torch.where(step.visible(filled, window), scores, -torch.inf).softmax(-1)
    return (weights @ values[:, :, None]).flatten(1, 2).transpose(1, 2).contiguous()


def with_caches(method: Method) -> Method:
    """Replaces the placeholder ops by ExecuTorch's ops, over one state for each cache.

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
        elif node.name in STAND_INS:
            node = Node(STAND_INS[node.name], node.args, node.outputs)
        nodes.append(node)
    return dataclasses.replace(method, values=values, states=states, nodes=nodes)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
