"""The table of architectures: what llama.cpp calls their tensors, and what it assumes of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sparsefn.storage.gguf.placement import Placement, grouped_qkv, rotary_pairs

HEAD = "lm_head.weight"


class Sizes(NamedTuple):
    """The sizes that the places of a model's leaves depend on."""

    blocks: int
    heads: int
    kv_heads: int
    head_size: int


@dataclass(frozen=True)
class Architecture:
    """What is known of one architecture of llama.cpp.

    Attributes:
        model_types: those of transformers that it runs.
        body: the path of the module that holds all but the head.
        outer: the layers of the body that are in no block, the embedding first, with their names in a file.
        blocks: the name of the body's list of blocks.
        inner: the layers of a block, each with its name in a file. With two, each has half the rows.
        fixed: settings of the config that a file cannot hold, with the values that llama.cpp computes.
        rope: the kinds of rope scaling that it runs, beside linear and YaRN.
        partial_rope: rope may turn only a part of each head.
        rotary_pairs: it rotates neighbouring rows of queries and keys, and transformers halves.
        interleaved_qkv: transformers has the query, key and value of each head together.
        transposed: the matrices of a block are `[in, out]`.
        shifted_norms: the norms multiply by one plus their weight.
        sliding: it has layers with a sliding window among its full ones "always", or as an "option".
        period: by default, every so many layers have full attention.
        head: the head is "optional" and else tied, "required" even if tied, or always "tied".
        wide_depth: with this many blocks, scores are scaled by the model's width for each head.
    """

    model_types: tuple[str, ...]
    inner: Mapping[str, str]
    fixed: Mapping[str, tuple[Any, ...]]
    body: str = "model"
    outer: Mapping[str, str] = field(
        default_factory=lambda: {"embed_tokens": "token_embd", "norm": "output_norm"}
    )
    blocks: str = "layers"
    rope: tuple[str, ...] = ()
    partial_rope: bool = False
    rotary_pairs: bool = False
    interleaved_qkv: bool = False
    transposed: bool = False
    shifted_norms: bool = False
    sliding: str | None = None
    period: int = 1
    head: str = "optional"
    wide_depth: int | None = None

    def body_among(self, names: Iterable[str]) -> str:
        """The path of the body in a model with these leaves. A multimodal one has it deeper."""
        ending = f".{next(iter(self.outer))}.weight"
        return next((n.removesuffix(ending) for n in names if n.endswith(ending)), self.body)

    def placements(self, sizes: Sizes, body: str) -> Iterator[Placement]:
        """The place of every leaf that such a model may have. `body` is the path of its body."""
        yield Placement(HEAD, ["output.weight"])
        for path, role in self.outer.items():
            yield from self._layer(f"{body}.{path}", "", role, sizes)
        for at in range(sizes.blocks):
            for path, roles in self.inner.items():
                yield from self._layer(
                    f"{body}.{self.blocks}.{at}.{path}", f"blk.{at}.", roles, sizes
                )

    def _layer(self, path: str, block: str, roles: str, sizes: Sizes) -> Iterator[Placement]:
        weights = [f"{block}{role}.weight" for role in roles.split()]
        if roles.endswith("_exps"):  # a stack of experts is a parameter, not a layer
            yield Placement(path, weights)
            return
        swap, heads = None, {"attn_q": sizes.heads, "attn_k": sizes.kv_heads}.get(roles)
        if heads and self.rotary_pairs:
            swap = rotary_pairs(heads * sizes.head_size, heads)
        elif roles == "attn_qkv" and self.interleaved_qkv:
            swap = grouped_qkv(sizes.heads)
        is_norm = roles.endswith("norm")
        transposed = self.transposed and bool(block) and not is_norm
        change = "plus one" if self.shifted_norms and is_norm else "none"
        yield Placement(f"{path}.weight", weights, transposed, swap, change)
        yield Placement(f"{path}.bias", [f"{block}{roles}.bias"], swap=swap)


_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
_GEMMA_NORMS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_QK_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
_ATTENTION = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
}
_MLP = {"mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down"}
_EXPERTS = {
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_exps ffn_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
}
_GELU = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")  # within 0.0005 of one another
_SILU = {"hidden_act": ("silu", "swish")}
_NO_BIAS = {"attention_bias": (False,)}
_GEMMA = {**_NO_BIAS, "hidden_activation": _GELU, "use_bidirectional_attention": (False, None)}

ARCHITECTURES = {
    "llama": Architecture(
        ("llama", "mistral", "mixtral"),
        _NORMS | _ATTENTION | _MLP | _EXPERTS,
        _SILU,
        rope=("llama3", "longrope"),
        rotary_pairs=True,
    ),
    "qwen2": Architecture(("qwen2",), _NORMS | _ATTENTION | _MLP, _SILU),
    "qwen3": Architecture(("qwen3",), _NORMS | _ATTENTION | _QK_NORMS | _MLP, _SILU | _NO_BIAS),
    "qwen3moe": Architecture(
        ("qwen3_moe",),
        _NORMS | _ATTENTION | _QK_NORMS | _EXPERTS,
        {**_SILU, **_NO_BIAS, "norm_topk_prob": (True,)},
    ),
    "gemma2": Architecture(
        ("gemma2",),
        _GEMMA_NORMS | _ATTENTION | _MLP,
        _GEMMA,
        shifted_norms=True,
        sliding="always",
        period=2,
        head="tied",
        wide_depth=46,
    ),
    "gemma3": Architecture(
        ("gemma3_text",),
        _GEMMA_NORMS | _ATTENTION | _QK_NORMS | _MLP,
        {**_GEMMA, "attn_logit_softcapping": (None,)},
        shifted_norms=True,
        sliding="option",
        period=6,
        wide_depth=62,
    ),
    "phi3": Architecture(
        ("phi3",),
        {
            **_NORMS,
            "self_attn.qkv_proj": "attn_qkv",
            "self_attn.o_proj": "attn_output",
            "mlp.gate_up_proj": "ffn_up",
            "mlp.down_proj": "ffn_down",
        },
        _SILU,
        rope=("longrope",),
        partial_rope=True,
    ),
    "gpt2": Architecture(
        ("gpt2",),
        {
            "ln_1": "attn_norm",
            "attn.c_attn": "attn_qkv",
            "attn.c_proj": "attn_output",
            "ln_2": "ffn_norm",
            "mlp.c_fc": "ffn_up",
            "mlp.c_proj": "ffn_down",
        },
        {
            "activation_function": _GELU,
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
        },
        body="transformer",
        outer={"wte": "token_embd", "wpe": "position_embd", "ln_f": "output_norm"},
        blocks="h",
        transposed=True,
    ),
    "gptneox": Architecture(
        ("gpt_neox",),
        {
            **_NORMS,
            "attention.query_key_value": "attn_qkv",
            "attention.dense": "attn_output",
            "mlp.dense_h_to_4h": "ffn_up",
            "mlp.dense_4h_to_h": "ffn_down",
        },
        {"hidden_act": _GELU, "attention_bias": (True,)},
        body="gpt_neox",
        outer={"embed_in": "token_embd", "final_layer_norm": "output_norm"},
        partial_rope=True,
        interleaved_qkv=True,
        head="required",
    ),
}
"""By the name that a file has in `general.architecture`."""
