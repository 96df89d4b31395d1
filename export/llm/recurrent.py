"""Recurrent and convolutional layers, by replacing the functions that they call for their kernels.

transformers gives every model its own copy of a few functions, which follow the interfaces of
causal-conv1d, flash-linear-attention and mamba-ssm. Each replacement keeps the state itself, so the
model's code runs as it does for the first tokens of a prompt.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus
from transformers.activations import ACT2FN

from delegate.export.llm import recurrent_ops as recurrent_ops  # defines the ops
from delegate.export.torch_compat.patches import Patch
from delegate.schema.errors import UnsupportedError

_L2_EPSILON = 1e-6  # flash-linear-attention's


class RecurrentLayers:
    """The replacements, for one call of the model from position `start`."""

    def __init__(self, start: Any, states: dict[int, Tensor] | None) -> None:
        """`states` lasts between eager calls. Without it, as in tracing, each op gets zeros."""
        self._start, self._states = start, {} if states is None else states
        self._count = 0

    def patches(self, model: nn.Module) -> list[Patch]:
        replacements: dict[str, Callable[..., Any]] = {
            "causal_conv1d_fn": self._causal_conv,
            "dynamic_causal_conv1d_fn": self._dynamic_conv,
            "torch_chunk_gated_delta_rule": self._gated_delta_rule,
            "chunk_kimi_delta_attention": self._gated_delta_rule,
            "mamba2_chunk_scan": self._mamba2_scan,
            "mamba_selective_scan": self._mamba_scan,
        }
        classes = {base for module in model.modules() for base in type(module).__mro__}
        functions = [
            Patch(source, name, _always(replacement))
            for source in {each.__module__ for each in classes}
            for name, replacement in replacements.items()
            if source.startswith("transformers.") and callable(vars(sys.modules[source]).get(name))
        ]
        methods = [
            Patch(f"{each.__module__}:{each.__name__}", "_rnn_scan", _always(self._griffin_scan))
            for each in classes
            if each.__module__.startswith("transformers.") and "_rnn_scan" in vars(each)
        ]
        return [*functions, *methods, Patch("torch.nn:Conv1d", "forward", self._conv_forward)]

    def _run(self, op: Any, shape: tuple[int, ...], *args: Any) -> tuple[Tensor, Tensor]:
        index, self._count = self._count, self._count + 1
        state = self._states[index] if index in self._states else torch.zeros(shape)
        y, self._states[index] = op(state, self._start, *args)
        return y, self._states[index]

    def _causal_conv(
        self,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **_: Any,
    ) -> Tensor:
        x, (channels, taps) = _only(hidden_states).t(), weight.shape
        if taps == 1:
            y = x * weight[:, 0]
        else:
            shape = (taps - 1) * dilation, channels
            y = self._run(torch.ops.delegate.causal_conv, shape, x, weight, dilation)[0]
        y = y if bias is None else y + bias
        return (y if activation is None else ACT2FN[activation](y)).t()[None]

    def _dynamic_conv(
        self, hidden_states: Tensor, static_weight: Tensor, dynamic_weights: Tensor, **_: Any
    ) -> Tensor:
        """Each token adds weights [heads, taps] of its own, so a fixed convolution only delays."""
        (taps, channels), heads = static_weight.shape, dynamic_weights.shape[2]
        delays = torch.eye(taps).flip(1).repeat_interleave(channels, 0)
        delayed = self._causal_conv(hidden_states.repeat(1, taps, 1), delays).mT
        weights = static_weight.view(taps, heads, -1) + dynamic_weights.mT[..., None]
        return (delayed.unflatten(2, (taps, heads, -1)) * weights).sum(2).flatten(2)

    def _conv_forward(self, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """For a depthwise layer that is padded so that its first S columns are causal. It gives
        only those."""

        def forward(conv: nn.Conv1d, x: Tensor) -> Tensor:
            reach = (conv.kernel_size[0] - 1) * conv.dilation[0]
            is_causal = (conv.padding, conv.padding_mode, conv.stride) == ((reach,), "zeros", (1,))
            if is_causal and conv.groups == conv.in_channels == conv.out_channels:
                return self._causal_conv(x, conv.weight[:, 0], conv.bias, None, conv.dilation[0])
            return original(conv, x)

        return forward

    def _griffin_scan(
        self, module: nn.Module, hidden_states: Tensor, recurrent_gate: Tensor, **_: Any
    ) -> tuple[Tensor, None]:
        """The RG-LRU has one number for each channel, and its own reset at position 0 is ours."""
        v, decay = _only(hidden_states)[:, None], _only(recurrent_gate)[:, None, :, None]
        ones = v.new_ones(v.shape[0], 1, 1)
        op, shape = torch.ops.delegate.gated_delta_rule, (1, v.shape[2], 1)
        return self._run(op, shape, ones, ones, v, decay, None, None)[0].transpose(0, 1), None

    def _gated_delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
        **_: Any,
    ) -> tuple[Tensor, Tensor]:
        q, k, v, g, beta = map(_only, (query, key, value, g, beta))
        decay = (g if g.dim() == 3 else g[..., None])[:, :, None].exp()
        epsilon = _L2_EPSILON if use_qk_l2norm_in_kernel else None
        op, shape = torch.ops.delegate.gated_delta_rule, (*v.shape[1:], k.shape[2])
        y, state = self._run(op, shape, q, k, v, decay, beta[..., None], epsilon)
        return y[None] * k.shape[2] ** -0.5, state

    def _mamba2_scan(
        self,
        hidden_states: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None = None,
        dt_bias: Tensor | None = None,
        dt_softplus: bool = False,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        return_final_states: bool = False,
        **_: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        x, dt, B, C = map(_only, (hidden_states, dt, B, C))
        dt = _time_steps(dt, dt_bias, dt_softplus).clamp(*dt_limit)
        op, shape = torch.ops.delegate.selective_scan, (*x.shape[1:], B.shape[2])
        y, state = self._run(op, shape, C, B, x, dt[..., None], A[:, None, None])
        y = (y if D is None else y + D[:, None] * x)[None]
        return (y, state) if return_final_states else y

    def _mamba_scan(
        self,
        hidden_states: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None = None,
        z: Tensor | None = None,
        delta_bias: Tensor | None = None,
        delta_softplus: bool = False,
        return_last_state: bool = False,
        **_: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """All channels are one head, whose rows each decay at their own rates."""
        x, dt, B, C = (_only(each).t() for each in (hidden_states, dt, B, C))
        rows = (each[:, None] for each in (C, B, x, _time_steps(dt, delta_bias, delta_softplus)))
        y, state = self._run(torch.ops.delegate.selective_scan, (1, *A.shape), *rows, A[None])
        y = y[:, 0] if D is None else y[:, 0] + D * x
        y = (y if z is None else y * silu(_only(z).t())).t()[None]
        return (y, state) if return_last_state else y


def _always(replacement: Callable[..., Any]) -> Callable[[Any], Any]:
    return lambda original: replacement


def _only(batch: Tensor) -> Tensor:
    if batch.shape[0] != 1:
        raise UnsupportedError("a recurrent layer runs several sequences for one prompt")
    return batch[0]


def _time_steps(dt: Tensor, bias: Tensor | None, applies_softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias
    return softplus(dt) if applies_softplus else dt
