"""What the two loaders of a folder, transformers and vLLM, can read of the format."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from sparsefn.export.huggingface.tensors import BYTES, MXFP4, NVFP4, PACKED, is_fp8
from sparsefn.formats.compressed import Compressed
from sparsefn.models import huggingface, language_model
from sparsefn.models.pretrained import blank_model

FAST_GROUPS = (128, 64, 32)
"""The group sizes of vLLM's Marlin kernel."""
FP8_BLOCK = 128
# The model types that vLLM 0.36 implements itself, of those that it cannot take from transformers.
_OWN_IN_VLLM = frozenset(
    """bloom canary cohere_asr falcon falcon_h1 glm5_next granitemoehybrid kimi_linear lfm2 lfm2_moe
    lfm3 mamba2 nemotron_h olmo_hybrid qwen2_audio qwen3_5 qwen3_5_moe qwen3_next qwen4_exp qwen4_moe
    stablelm whisper zamba2 zaya""".split()
)


def vllm_lacks(model: Any) -> bool:
    """Whether vLLM cannot run this architecture, whatever its formats.

    Where it has no code of its own it runs that of transformers, but only for a model whose layers
    keep no other state than a KV cache, and whose attention it can replace.
    """
    text = model.config.get_text_config()
    if _OWN_IN_VLLM & {model.config.model_type, text.model_type.removesuffix("_text")}:
        return False
    return (
        not model.is_backend_compatible()
        or huggingface.is_encoder_decoder(model)
        or language_model.is_recurrent(model)
    )


def loads_without_weights(model: Any, layers: Collection[str]) -> bool:
    """Whether the initialisation that loading runs works if `layers` are packed, and so lack `weight`."""
    blank = blank_model(model.config, type(model))
    for path, layer in blank.named_modules():
        vars(layer).pop("_is_hf_initialized", None)
        if path in layers:
            del layer.weight
    try:
        with torch.random.fork_rng([]):
            blank.initialize_weights()
    except AttributeError:
        return False
    return True


def unreadable_experts(leaf: Compressed) -> str | None:
    """Why transformers would decode these stacked experts wrongly, or not at all."""
    assert leaf.format is not None
    format = leaf.format
    if not format.symmetric:
        return "transformers reads experts without their zero points. Use symmetric=True"
    if is_fp8(format) and (format.group or format.outputs not in (1, None)):
        return "transformers reads FP8 experts only by output. Use sf.formats.fp8()"
    if format.outputs not in (1, None):
        return "the rows of experts are stored apart, so they cannot share scales. Use group="
    scale = leaf.grid.get("tensor_scale")
    if scale is not None and not scale.is_meta and scale != 1:
        return (
            "transformers reads NVFP4 experts without their tensor scale, so it must be 1. Quantize "
            "them again, or if their weights are mostly below 0.002, use integer(4, group=32)"
        )
    return None


def unreadable_conv1d(leaf: Compressed) -> str | None:
    """Why transformers cannot decode this `[in, out]` weight."""
    assert leaf.format is not None
    if leaf.format in (NVFP4, MXFP4) or not leaf.format.symmetric:
        return "a Conv1D is read only as symmetric integers or FP8. Use integer(4, group=64)"
    return None


def vllm_objection(layer: nn.Module, leaf: Compressed, scheme: Mapping[str, Any]) -> str | None:
    """Why vLLM has no fast kernel for this layer, or cannot load it at all."""
    weights, inputs, kind = scheme["weights"], scheme["input_activations"], scheme["format"]
    is_experts, strategy = leaf.layout.stack_axis, weights["strategy"]
    if leaf.layout.transposed and not is_experts:
        return "vLLM needs a Conv1D transposed, which transformers cannot read"
    if kind == BYTES:
        return "vLLM needs its integers packed, which transformers cannot read in this model"
    if isinstance(layer, nn.Embedding) and not (kind == PACKED and weights["symmetric"]):
        return "vLLM takes an embedding only as symmetric integers"
    if "fp4" in kind:
        return None
    if weights["type"] == "float":
        return _fp8_objection(weights, inputs, is_experts)
    if inputs is None:
        if weights["num_bits"] not in (4, 8):
            return "vLLM's fast kernels take 4 or 8 bits"
        if weights["num_bits"] == 8 and not weights["symmetric"]:
            return "vLLM's fast kernels take zero points only at 4 bits"
        if weights.get("group_size") not in (None, *FAST_GROUPS):
            return "vLLM's fast kernels take groups of 32, 64 or 128"
        if leaf.layout.features(leaf.shape)[1] * weights["num_bits"] % 32:
            return "vLLM needs the codes of each output to fill whole words"
        return None
    if kind == PACKED or not weights["symmetric"] or strategy not in ("channel", "tensor"):
        return "with integer inputs, vLLM's fast kernels take symmetric 8-bit weights by output"
    if inputs["dynamic"] and inputs["strategy"] != "token":
        return "vLLM scales integer inputs by token, or statically"
    return None


def bloom_objection(model: Any, name: str, scheme: Mapping[str, Any]) -> str | None:
    """vLLM reorders the rows of every tensor of BLOOM's joined projection, even of its stored shape."""
    if model.config.model_type != "bloom" or "query_key_value" not in name:
        return None
    has_rows = scheme["format"] != PACKED and scheme["weights"]["strategy"] in ("channel", "group")
    return None if has_rows else "vLLM reads this layer of BLOOM only as W8A8, FP8_DYNAMIC or MXFP4"


def _fp8_objection(weights: Mapping[str, Any], inputs: Any, is_experts: bool) -> str | None:
    strategy = weights["strategy"]
    if strategy == "group" or weights.get("block_structure") not in (None, [FP8_BLOCK] * 2):
        return "vLLM takes FP8 by tensor, by output or in blocks of 128 by 128"
    given = inputs and (inputs["strategy"], inputs.get("group_size"))
    if given and (given == ("group", FP8_BLOCK)) != (strategy == "block"):
        return "vLLM takes FP8 blocks and inputs in groups of 128 only together"
    if is_experts and not (given and (strategy, given[0]) in _FP8_EXPERTS):
        return "vLLM takes FP8 experts only with FP8 inputs, by token or both by tensor"
    return None


_FP8_EXPERTS = (("channel", "token"), ("tensor", "tensor"))
