"""The ONNX signature of a transformers decoder that takes and returns its KV cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.optional_imports import import_optional
from sparsefn.base.trees import Leaves
from sparsefn.export.onnx.signature import Signature, forward_signature
from sparsefn.models import huggingface
from sparsefn.models.isolation import run_in_eval_mode

_KINDS = ("key", "value")


def decoder_signature(model: Any, example: Any) -> Signature:
    """Names the keys and values as Optimum does."""
    keyword = huggingface.cache_keyword(model)
    tokens = forward_signature(model, example).inputs.get("input_ids")
    if keyword is None or tokens is None or huggingface.is_encoder_decoder(model):
        raise ValueError(
            "cache=True is for a causal language model of transformers, with input_ids in the "
            "example. Leave it out."
        )
    hf = import_optional("transformers", "transformers")

    def call(
        run: Callable[..., Any], ids: Tensor, mask: Tensor, positions: Tensor, *past: Tensor
    ) -> Leaves:
        cache = hf.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
            cache.layers[layer].keys, cache.layers[layer].values = keys, values  # with no copy
        given = {
            "input_ids": ids,
            "attention_mask": mask,
            "position_ids": positions,
            keyword: cache,
        }
        logits = run(**given, use_cache=True).logits
        pairs = [(layer.keys, layer.values) for layer in cache.layers]
        present = {
            f"present.{at}.{k}": x
            for at, p in enumerate(pairs)
            for k, x in zip(_KINDS, p, strict=True)
        }
        return {"logits": logits, **present}

    # Sizes that differ from each other and from 1, so that the trace ties none together.
    ids = tokens.flatten()[torch.arange(16) % tokens.numel()].view(2, 8)
    positions, mask = torch.arange(8).repeat(2, 1), torch.ones(2, 8, dtype=torch.int64)
    prompt = ids[:, :5], mask[:, :5], positions[:, :5]
    _, *past = run_in_eval_mode(model, lambda: call(model, *prompt)).items()
    cached = {name.replace("present", "past_key_values"): leaf for name, leaf in past}
    fresh = {
        "input_ids": ids[:, 5:].clone(),
        "attention_mask": mask,
        "position_ids": positions[:, 5:].clone(),
    }
    axes = {
        name: {0: "batch", 1: "total" if name == "attention_mask" else "sequence"} for name in fresh
    }
    return Signature(
        fresh | cached, axes | {name: {0: "batch", 2: "past"} for name in cached}, call
    )
