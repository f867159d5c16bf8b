"""torch runs attention as one call. These give the same results from parts that the tap can see."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    if is_causal:
        attn_mask = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = _additive(~attn_mask, query)
    return _attend(query, key, value, attn_mask, dropout_p, scale)[0]


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Any,
    in_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout: float,
    out_weight: Tensor,
    out_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    if options.get("static_k") is not None or options.get("static_v") is not None:
        raise ValueError("attention with static_k or static_v cannot be tapped. Leave it out.")
    if options.get("is_causal") and attn_mask is None:
        raise ValueError("is_causal is only a hint: pass the causal attn_mask too")
    separate, batched = options.get("use_separate_proj_weight"), query.ndim == 3
    together = query is key and key is value and not separate
    # Sites have the batch first, as everywhere else.
    query, key, value = (x.transpose(0, 1) if batched else x[None] for x in (query, key, value))
    if together:
        q, k, v = F.linear(query, in_weight, in_bias).chunk(3, -1)
    else:
        weights = [options[f"{r}_proj_weight"] for r in "qkv"] if separate else in_weight.chunk(3)
        biases = [None] * 3 if in_bias is None else in_bias.chunk(3)
        q, k, v = (F.linear(*x) for x in zip((query, key, value), weights, biases, strict=True))
    batch, keys = k.shape[:2]
    if bias_k is not None and bias_v is not None:
        k, v = (torch.cat([x, b.expand(batch, 1, -1)], 1) for x, b in ((k, bias_k), (v, bias_v)))
    if add_zero_attn:
        k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))

    mask = None if attn_mask is None else _additive(attn_mask, q)
    if mask is not None and mask.ndim == 3:
        mask = torch.unflatten(mask, 0, (batch, heads))
    if key_padding_mask is not None:
        padding = _additive(key_padding_mask, q).reshape(batch, 1, 1, keys)
        mask = padding if mask is None else mask + padding
    mask = None if mask is None else F.pad(mask, (0, k.shape[1] - keys))

    q, k, v = (torch.unflatten(x, 2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    dropout, shares = dropout if training else 0.0, None
    if need_weights:
        mixed, shares = _attend(q, k, v, mask, dropout, None)
        shares = shares.mean(1) if average_attn_weights else shares
        shares = shares if batched else shares[0]
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout)
    out = F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)
    return out.transpose(0, 1).contiguous() if batched else out[0], shares


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    scores = query @ key.transpose(-2, -1) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if mask is None:
        shares = scores.softmax(-1)
    else:  # a query that may look nowhere gets zeros
        blind = mask.isneginf().all(-1, keepdim=True)
        shares = (scores + mask.masked_fill(blind, 0)).softmax(-1).masked_fill(blind, 0)
    shares = F.dropout(shares.to(value.dtype), dropout)
    return shares @ value, shares


def _additive(hidden: Tensor, like: Tensor) -> Tensor:
    if hidden.dtype != torch.bool:
        return hidden
    return torch.zeros_like(hidden, dtype=like.dtype).masked_fill(hidden, -math.inf)
