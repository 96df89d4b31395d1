"""Python versions of two of ExecuTorch's compiled `llama` ops, with the same schemas."""

import torch
import torch.nn.functional as F


@torch.library.custom_op("llama::update_cache", mutates_args=("cache",))
def update_cache(value: torch.Tensor, cache: torch.Tensor, start_pos: int) -> torch.Tensor:
    cache[:, start_pos : start_pos + value.shape[1]] = value
    return value.new_zeros(1)


@torch.library.custom_op("llama::custom_sdpa", mutates_args=())
def custom_sdpa(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    start_pos: int,
    attn_mask: torch.Tensor | None = None,
    drpout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> torch.Tensor:
    assert is_causal and attn_mask is None
    visible = torch.ones(query.shape[1], key.shape[1], dtype=torch.bool).tril(start_pos)
    heads = (x.transpose(1, 2) for x in (query, key, value))
    result = F.scaled_dot_product_attention(*heads, visible, scale=scale, enable_gqa=True)
    return result.transpose(1, 2).contiguous()


update_cache.register_fake(lambda value, *_: value.new_empty(1))
custom_sdpa.register_fake(lambda query, *_: torch.empty_like(query))
