"""The ops of `ops/native/recurrent.py` for torch, and the pass that gives them lasting state."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d

from delegate.schema.dtypes import DType
from delegate.schema.graph import Method, Node, Ref, State, TensorInfo

_OPS = torch.library.Library("delegate", "FRAGMENT")
_ARGUMENTS = {
    "causal_conv": "Tensor x, Tensor weight, int dilation",
    "gated_delta_rule": "Tensor q, Tensor k, Tensor v, Tensor decay, Tensor? beta, float? epsilon",
    "selective_scan": "Tensor q, Tensor k, Tensor v, Tensor dt, Tensor rates",
}
for _name, _arguments in _ARGUMENTS.items():
    _OPS.define(f"{_name}(Tensor state, SymInt start, {_arguments}) -> (Tensor, Tensor)")
_NAMES = {f"delegate.{name}.default" for name in _ARGUMENTS}


@torch.library.register_fake("delegate::causal_conv")
def _convolved(state: Tensor, start: int, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), state.new_empty(state.shape)


@torch.library.register_fake("delegate::gated_delta_rule")
@torch.library.register_fake("delegate::selective_scan")
def _scanned(
    state: Tensor, start: int, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    return v.new_empty(v.shape), state.new_empty(state.shape)


@torch.library.impl(_OPS, "causal_conv", "CPU")
def _causal_conv(
    state: Tensor, start: int, x: Tensor, weight: Tensor, dilation: int
) -> tuple[Tensor, Tensor]:
    rows = torch.cat([state if start else torch.zeros_like(state), x])
    y = conv1d(rows.t(), weight[:, None], dilation=dilation, groups=len(weight))
    return y.t().contiguous(), rows[len(x) :].clone()


@torch.library.impl(_OPS, "gated_delta_rule", "CPU")
def _gated_delta_rule(
    state: Tensor,
    start: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor | None,
    epsilon: float | None,
) -> tuple[Tensor, Tensor]:
    if epsilon is not None:
        q, k = (x * (x.square().sum(-1, keepdim=True) + epsilon).rsqrt() for x in (q, k))
    strength = torch.ones_like(v) if beta is None else beta
    return _scan(state, start, q, k, v, decay, strength, corrects=beta is not None)


@torch.library.impl(_OPS, "selective_scan", "CPU")
def _selective_scan(
    state: Tensor, start: int, q: Tensor, k: Tensor, v: Tensor, dt: Tensor, rates: Tensor
) -> tuple[Tensor, Tensor]:
    return _scan(state, start, q, k, v, (dt[..., None] * rates).exp(), dt, corrects=False)


def _scan(
    state: Tensor, start: int, q: Tensor, k: Tensor, *rest: Tensor, corrects: bool
) -> tuple[Tensor, Tensor]:
    state, results = state if start else torch.zeros_like(state), []
    q, k = (x.repeat_interleave(len(state) // x.shape[1], 1)[:, :, None] for x in (q, k))
    for query, key, value, decay, beta in zip(q, k, *rest):
        state = state * decay
        written = beta * (value - (state * key).sum(-1) if corrects else value)
        state = state + written[..., None] * key
        results.append((state * query).sum(-1))
    return torch.stack(results), state


def with_recurrent_states(method: Method) -> Method:
    """Gives each recurrent op a state of its own, in place of the zeros that it was traced on."""
    values, states, nodes = list(method.values), list(method.states), list(method.nodes)

    def new(info: Any) -> Ref:
        values.append(info)
        return Ref(len(values) - 1)

    places = [place for place, node in enumerate(nodes) if node.name in _NAMES]
    for number, place in enumerate(places):
        node = nodes[place]
        (_, start, *rest), (_, updated) = node.args, node.outputs
        states.append(State(f"recurrent_{number}", new(values[updated.id]), updated))
        nodes[place] = Node(node.name, (states[-1].value, start, *rest), node.outputs)
    if places:
        before, after = (new(TensorInfo(DType.INT32, (1,))) for _ in range(2))
        states.append(State("position", before, after))
        args = before, nodes[places[0]].args[1], method.inputs[0].value
        nodes.insert(places[0], Node("delegate.advance.default", args, (after,)))
    return dataclasses.replace(method, values=values, states=states, nodes=nodes)
