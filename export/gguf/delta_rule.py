"""Undoes what llama.cpp's converter does to Qwen3.5's gated delta rule.

transformers groups the value heads by their key head. The file has each key head's first value
head, then each one's second, and so on.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from delegate.export.gguf.file import Stored

_BY_HEAD = ("ssm_a", "ssm_dt.bias", "ssm_alpha.weight", "ssm_beta.weight")
_BY_CHANNEL = ("attn_qkv.weight", "attn_gate.weight", "ssm_conv1d.weight")  # values come last


def restored(name: str, stored: Stored, config: Any) -> Tensor | None:
    """The weight as transformers has it, or None if it is no such layer's."""
    leaf = name.split(".", 2)[-1]
    if leaf not in (*_BY_HEAD, *_BY_CHANNEL):
        return stored.weight() if leaf == "ssm_norm.weight" else None
    width = 1 if leaf in _BY_HEAD else config.linear_value_head_dim
    rows, values = torch.arange(stored.shape[0]), config.linear_num_value_heads * width
    if len(rows) >= values:
        tiled = rows[-values:].view(-1, config.linear_num_key_heads, width)
        rows = torch.cat([rows[:-values], tiled.transpose(0, 1).flatten()])
    weight = stored.weight(rows)
    return weight.neg().log() if leaf == "ssm_a" else weight


def tile_output_heads(model: Any) -> None:
    """The output layer's columns cannot leave their blocks, so its input takes their order."""
    config = model.config
    if config.linear_num_value_heads > config.linear_num_key_heads:
        shape = config.linear_num_key_heads, -1, config.linear_value_head_dim
        for name, module in model.named_modules():
            if name.endswith("linear_attn.out_proj"):
                module.register_forward_pre_hook(functools.partial(_tiled, shape))


def _tiled(shape: tuple[int, ...], module: Any, args: tuple[Tensor, ...]) -> Tensor:
    return args[0].unflatten(-1, shape).transpose(-3, -2).flatten(-3)
