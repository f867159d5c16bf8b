"""A model's arguments and results, as the flat, named tensors of an ONNX graph."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsefn.base import trees
from sparsefn.base.optional_imports import import_optional
from sparsefn.base.trees import Leaves
from sparsefn.models.graph import batch_arguments, eval_mode, output_tensors

_KINDS = ("key", "value")


class Signature(NamedTuple):
    """Example inputs, the names of their free axes, and `call(run, *inputs) -> outputs by name`."""

    inputs: Leaves
    axes: dict[str, dict[int, str]]
    call: Callable[..., Leaves]


def plain(model: Any, example: Any) -> Signature:
    args, kwargs = batch_arguments(example)
    parameters = inspect.signature(model.forward).parameters
    positional = [p.name for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    keys = [positional[at] if at < len(positional) else f"input_{at}" for at in range(len(args))]
    given = {**dict(zip(keys, args, strict=True)), **kwargs}
    inputs = {n: leaf for n, leaf in trees.named(given).items() if isinstance(leaf, Tensor)}
    options = {"use_cache": False} if "use_cache" in parameters and "use_cache" not in given else {}

    def call(run: Callable[..., Any], *tensors: Tensor) -> Leaves:
        filled = trees.replace(given, dict(zip(inputs, tensors, strict=True)))
        leading = [filled.pop(key) for key in keys]
        out = output_tensors(run(*leading, **filled, **options))
        return {
            n if n[:1].isalpha() and n not in inputs else f"output{n and '_'}{n}": x
            for n, x in out.items()
        }

    def free(leaf: Tensor) -> dict[int, str]:
        image = leaf.ndim > 3 and leaf.is_floating_point()
        return dict(
            zip(range(1 if image else leaf.ndim), ("batch", "sequence", "length"), strict=False)
        )

    return Signature(inputs, {name: free(leaf) for name, leaf in inputs.items()}, call)


def with_cache(model: Any, example: Any) -> Signature:
    """A decoder that takes and returns its keys and values, named as Optimum names them."""
    takes = inspect.signature(model.forward).parameters
    keyword = next((key for key in ("cache", "past_key_values") if key in takes), None)
    tokens = plain(model, example).inputs.get("input_ids")
    if keyword is None or tokens is None or model.config.is_encoder_decoder:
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
    with eval_mode(model):
        _, *past = call(model, ids[:, :5], mask[:, :5], positions[:, :5]).items()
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
