"""The ONNX signatures of a transformers model that takes and returns its KV cache.

Keys and values are named as Optimum names them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.optional_imports import import_optional
from sparsefn.base.trees import Leaves
from sparsefn.export.onnx.signature import Signature, forward_signature
from sparsefn.models import huggingface, language_model
from sparsefn.models.isolation import run_in_eval_mode

_KINDS = ("key", "value")
# (batch, past, new) for the trace, and for the checks at other sizes. The first differ from each other
# and from 1, so that the trace ties none together.
_SIZES = ((2, 5, 3), (1, 7, 1), (3, 0, 4))


def cached_signatures(model: Any, example: Any) -> dict[str, Signature]:
    """The decoder's signature under "", and under "encoder" that of any encoder."""
    keyword, inputs = huggingface.cache_keyword(model), forward_signature(model, example).inputs
    has_encoder = huggingface.is_encoder_decoder(model)
    needed = "decoder_input_ids" if has_encoder else "input_ids"
    if keyword is None or needed not in inputs or not huggingface.can_generate(model):
        raise ValueError(
            f"cache=True is for a model of transformers that generates text, with {needed} in the "
            "example. Leave it out."
        )
    refusal = (
        f"{type(model).__name__} keeps another state than keys and values, which cache=True has no "
        "inputs for. Leave it out."
    )
    if language_model.is_recurrent(model):
        raise ValueError(refusal)
    try:
        if not has_encoder:
            return {"": _decoder(model, keyword, inputs[needed])}
        encoder = _encoder(model, keyword, inputs)
        return {"": _cross_decoder(model, keyword, inputs[needed], encoder), "encoder": encoder}
    except (AttributeError, IndexError, TypeError) as error:
        raise ValueError(refusal) from error


def _decoder(model: Any, keyword: str, tokens: Tensor) -> Signature:
    def call(
        run: Callable[..., Any], ids: Tensor, mask: Tensor, positions: Tensor, *past: Tensor
    ) -> Leaves:
        cache = _cache_of(past)
        given = {
            "input_ids": ids,
            "attention_mask": mask,
            "position_ids": positions,
            keyword: cache,
        }
        logits = run(**given, use_cache=True).logits
        return {"logits": logits, **_present(cache, "")}

    def inputs_of(batch: int, past: int, new: int) -> Leaves:
        ids = _repeated(tokens, batch, past + new)
        positions, mask = torch.arange(past + new).repeat(batch, 1), torch.ones_like(ids)
        _, *present = _run(model, call, ids, mask, positions).items()
        fresh = {
            "input_ids": ids[:, past:].clone(),
            "attention_mask": mask,
            "position_ids": positions[:, past:].clone(),
        }
        return fresh | _as_past(dict(present), past)

    return _signature(call, inputs_of)


def _encoder(model: Any, keyword: str, example: Leaves) -> Signature:
    """It returns the keys and values that the decoder's cross-attention reads."""
    inputs = {n: x for n, x in example.items() if not n.startswith("decoder_") and n != "labels"}

    def call(run: Callable[..., Any], *tensors: Tensor) -> Leaves:
        cache, given = _both_caches((), ()), dict(zip(inputs, tensors, strict=True))
        ids = torch.zeros(tensors[0].shape[0], 1, dtype=torch.int64)
        run(**given, decoder_input_ids=ids, **{keyword: cache}, use_cache=True)
        return _present(cache.cross_attention_cache, "encoder.")

    return forward_signature(model, inputs)._replace(call=call)


def _cross_decoder(model: Any, keyword: str, tokens: Tensor, encoder: Signature) -> Signature:
    encoded = _run(model, encoder.call, *encoder.inputs.values())
    source = next(iter(encoded.values())).shape[2]
    # A speech model's mask is over frames, which its encoder has merged.
    mask = encoder.inputs.get("attention_mask") if "input_ids" in encoder.inputs else None
    width = model.config.hidden_size

    def call(run: Callable[..., Any], ids: Tensor, *rest: Tensor) -> Leaves:
        given: dict[str, Any] = {} if mask is None else {"attention_mask": rest[0]}
        cross, past = rest[len(given) :][: len(encoded)], rest[len(given) + len(encoded) :]
        cache = _both_caches(past, cross)
        # With its keys and values cached, only the shape of the encoder's output is read.
        unread = cross[0].new_zeros(ids.shape[0], cross[0].shape[2], width)
        given |= {"decoder_input_ids": ids, "encoder_outputs": (unread,), keyword: cache}
        logits = run(**given, use_cache=True).logits
        return {"logits": logits, **_present(cache.self_attention_cache, "decoder.")}

    def inputs_of(batch: int, past: int, new: int) -> Leaves:
        ids, rows = _repeated(tokens, batch, past + new), torch.arange(batch)
        # The source's length too must differ from the other sizes.
        columns = torch.arange(source + 10 * (source < 10) + (past == 0)) % source
        context = (
            {} if mask is None else {"encoder_attention_mask": mask[rows % len(mask)][:, columns]}
        )
        context |= _as_past({n: x[rows % len(x)][:, :, columns] for n, x in encoded.items()}, None)
        _, *present = _run(model, call, ids, *context.values()).items()
        return {"input_ids": ids[:, past:].clone(), **context, **_as_past(dict(present), past)}

    return _signature(call, inputs_of)


def _signature(call: Callable[..., Leaves], inputs_of: Callable[..., Leaves]) -> Signature:
    def axes(name: str) -> dict[int, str]:
        if name.startswith("past_key_values"):
            return {0: "batch", 2: "source" if ".encoder." in name else "past"}
        masks = {"attention_mask": "total", "encoder_attention_mask": "source"}
        return {0: "batch", 1: masks.get(name, "sequence")}

    inputs, *others = (inputs_of(*sizes) for sizes in _SIZES)
    return Signature(inputs, {name: axes(name) for name in inputs}, call, True, others)


def _cache_of(tensors: Sequence[Tensor]) -> Any:
    """A cache that holds these keys and values, in turn, with no copy."""
    cache = import_optional("transformers", "transformers").DynamicCache()
    for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys, values, layer)
        cache.layers[layer].keys, cache.layers[layer].values = keys, values
    return cache


def _both_caches(own: Sequence[Tensor], cross: Sequence[Tensor]) -> Any:
    hf = import_optional("transformers", "transformers")
    return hf.EncoderDecoderCache(_cache_of(own), _cache_of(cross))


def _present(cache: Any, part: str) -> Leaves:
    return {
        f"present.{at}.{part}{kind}": tensor
        for at, layer in enumerate(cache.layers)
        for kind, tensor in zip(_KINDS, (layer.keys, layer.values), strict=True)
    }


def _as_past(present: Leaves, length: int | None) -> Leaves:
    return {
        n.replace("present", "past_key_values"): x[:, :, :length].clone()
        for n, x in present.items()
    }


def _repeated(tokens: Tensor, batch: int, length: int) -> Tensor:
    return tokens.flatten()[torch.arange(batch * length) % tokens.numel()].view(batch, length)


@torch.no_grad()
def _run(model: Any, call: Callable[..., Leaves], *inputs: Tensor) -> Leaves:
    return run_in_eval_mode(model, lambda: call(model, *inputs))
