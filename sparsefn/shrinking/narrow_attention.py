"""`nn.MultiheadAttention` whose heads need not add up to the width of its input."""

from __future__ import annotations

from torch import Tensor, nn

from sparsefn.models.attention import multi_head_attention_forward
from sparsefn.torch_compat.modules import turn_off_fused_layers


class NarrowAttention(nn.MultiheadAttention):
    """It has the parameters and the arguments of its base class, which insists on square weights."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        transposed = self.batch_first and query.ndim == 3
        if transposed:  # one tensor stays one, so that self-attention needs a single product
            flipped = {id(x): x.transpose(0, 1) for x in (query, key, value)}
            query, key, value = (flipped[id(x)] for x in (query, key, value))
        out, weights = multi_head_attention_forward(
            query,
            key,
            value,
            width=self.embed_dim,
            heads=self.num_heads,
            in_weight=self.in_proj_weight,
            in_bias=self.in_proj_bias,
            bias_k=self.bias_k,
            bias_v=self.bias_v,
            add_zero_attn=self.add_zero_attn,
            dropout=self.dropout,
            out_weight=self.out_proj.weight,
            out_bias=self.out_proj.bias,
            training=self.training,
            key_padding_mask=key_padding_mask,
            need_weights=need_weights,
            attn_mask=attn_mask,
            average_attn_weights=average_attn_weights,
            is_causal=is_causal,
            use_separate_proj_weight=self.in_proj_weight is None,
            q_proj_weight=self.q_proj_weight,
            k_proj_weight=self.k_proj_weight,
            v_proj_weight=self.v_proj_weight,
        )
        return out.transpose(0, 1) if transposed else out, weights


def is_torch_attention(module: nn.Module) -> bool:
    """False for a user's subclass, whose code is its own."""
    return type(module) in (nn.MultiheadAttention, NarrowAttention)


def projections(attention: nn.MultiheadAttention) -> list[Tensor]:
    """The weights that make the queries, the keys and the values. They may be one packed weight."""
    if attention.in_proj_weight is not None:
        return [attention.in_proj_weight] * 3
    return [attention.q_proj_weight, attention.k_proj_weight, attention.v_proj_weight]


def resize_attention(model: nn.Module, narrow: nn.Module) -> None:
    """Makes a `NarrowAttention` of each attention in `narrow` that has lost heads or channels."""
    changed = False
    for old, new in zip(model.modules(), narrow.modules(), strict=True):
        pairs = zip(old.parameters(), new.parameters(), strict=True)
        if is_torch_attention(old) and any(a.shape != b.shape for a, b in pairs):
            assert isinstance(new, nn.MultiheadAttention)
            new.__class__ = NarrowAttention
            new.embed_dim, new.kdim, new.vdim = (weight.shape[1] for weight in projections(new))
            new.num_heads = new.out_proj.weight.shape[1] // new.head_dim
            changed = True
    if changed:
        turn_off_fused_layers(narrow)
