"""What sparsefn knows of the models of transformers. Nothing here imports that library.

Every function accepts any module, and gives a neutral answer for one that is not from transformers.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from sparsefn.base.layout import Layout

ATTENTION_MASKS = ("attention_mask", "decoder_attention_mask")
IGNORED_LABEL = -100
HEAD_COUNT = re.compile(r"(?!.*(dim|size|group|per))(.*heads?|nh|h)")
"""The names under which modules and configs store a number of attention heads."""

_CACHE_ARGUMENTS = ("cache", "past_key_values")
_STATES = ("cache_params", "state")  # of Mamba and of RWKV
_PLACEHOLDER = re.compile(r"(image|video|audio|vision|boi|eoi)\w*_token_(id|index)")


def is_pretrained_model(model: nn.Module) -> bool:
    """Whether the model is saved with a config that must describe it."""
    return hasattr(model, "save_pretrained")


def unsaved_names(model: nn.Module) -> list[str]:
    """The parameters that loading computes anew, as Marian's sinusoidal positions are."""
    return list(getattr(model, "_keys_to_ignore_on_save", None) or ())


def config_value(model: nn.Module, key: str, default: Any = None) -> Any:
    return getattr(getattr(model, "config", None), key, default)


def is_encoder_decoder(model: nn.Module) -> bool:
    return bool(config_value(model, "is_encoder_decoder"))


def can_generate(model: nn.Module) -> bool:
    return hasattr(model, "can_generate") and bool(model.can_generate())  # type: ignore[operator]


def is_causal_language_model(model: nn.Module) -> bool:
    return can_generate(model) and not is_encoder_decoder(model)


def without_cache(model: nn.Module, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """`kwargs` with the KV cache turned off, unless they ask for it."""
    if config_value(model, "use_cache") and "use_cache" in _arguments(model):
        return {"use_cache": False, **kwargs}
    return dict(kwargs)


def decoding_options(model: nn.Module) -> dict[str, Any]:
    """The keywords that make a language model return its KV cache and only the last logits."""
    options = {"use_cache": True, "logits_to_keep": 1}
    return {key: value for key, value in options.items() if key in _arguments(model)}


def cache_argument(model: nn.Module, out: Mapping[str, Any]) -> dict[str, Any]:
    """The KV cache or recurrent state in an output, under the keyword that the model takes it by."""
    key = cache_keyword(model) or next(filter(_arguments(model).__contains__, _STATES), None)
    return {key: out[key]} if key and key in out else {}


def cache_keyword(model: nn.Module) -> str | None:
    """The keyword by which the model takes a KV cache, if it takes one."""
    return next((key for key in _CACHE_ARGUMENTS if key in _arguments(model)), None)


def preallocate(cache: Any, length: int) -> None:
    """Makes a KV cache grow in place up to `length` tokens. It would copy itself for each one.

    Layers of other kinds, such as sliding or recurrent ones, stay as they are.
    """
    for layer in getattr(cache, "layers", ()):
        if type(layer).__name__ == "DynamicLayer" and getattr(layer.keys, "ndim", 0) == 4:
            held = layer.keys, layer.values
            rooms = [x.new_empty(*x.shape[:2], length, x.shape[3]) for x in held]
            layer.update = functools.partial(_append, weakref.proxy(layer), rooms)
            layer.keys = layer.keys[:, :, :0]
            layer.update(*held)


def _append(
    layer: Any, rooms: list[Tensor], keys: Tensor, values: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, Tensor]:
    start = layer.keys.shape[2]
    end = start + keys.shape[2]
    rooms[0][:, :, start:end], rooms[1][:, :, start:end] = keys, values
    layer.keys, layer.values = (room[:, :, :end] for room in rooms)
    return layer.keys, layer.values


def end_tokens(model: nn.Module) -> set[int]:
    """The tokens with which the model's configs say that a text ends."""
    configs = text_config(model), getattr(model, "generation_config", None)
    found = [getattr(config, "eos_token_id", None) for config in configs]
    return {t for one in found for t in (one if isinstance(one, list) else [one]) if t is not None}


def placeholder_tokens(model: nn.Module) -> set[int]:
    """The tokens that stand for a picture or a sound, or that mark its ends."""
    fields = vars(getattr(model, "config", model)).items()
    return {value for key, value in fields if _PLACEHOLDER.fullmatch(key) and type(value) is int}


def usable_length(model: nn.Module, length: int) -> int:
    """`length`, or the most tokens that the model takes if those are fewer."""
    config = text_config(model)
    most = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return min(length, most) if most and most > 1 else length


def text_config(model: Any) -> Any:
    """The config of a language model, or of the one inside a multimodal model."""
    return model.config.get_text_config()


def has_adapters(model: nn.Module) -> bool:
    """Whether PEFT has put adapters in the model."""
    return bool(getattr(model, "peft_config", None))


def unwrapped(model: nn.Module) -> nn.Module:
    """The model to which a wrapper of PEFT passes its keywords, or `model` itself."""
    return getattr(model, "get_base_model", lambda: model)()


def is_cache(value: Any) -> bool:
    return hasattr(value, "get_seq_length")


def head_parameters(path: str, module: nn.Module) -> list[Tensor]:
    """The parameters of the language-model head that `module` is, or that it declares."""
    found: list[Tensor] = []
    if path.rpartition(".")[2] == "lm_head":
        found += module.parameters(recurse=False)
    head = getattr(module, "get_output_embeddings", lambda: None)()
    return [*found, *head.parameters()] if isinstance(head, nn.Module) else found


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is GPT-2's linear layer, whose weight is `[in, out]`."""
    return type(module).__name__ == "Conv1D"


def is_experts(module: nn.Module) -> bool:
    """Whether this module holds a mixture's experts as stacks of matrices."""
    return type(module).__name__.endswith("Experts") and not isinstance(module, nn.ModuleList)


def experts_layout(module: nn.Module, leaf: Tensor) -> Layout | None:
    """The layout of `leaf` if it is a whole mixture of experts, stacked in one tensor."""
    kind = type(module).__name__
    if not is_experts(module) or leaf.ndim != 3:
        return None
    transposed = getattr(module, "is_transposed", kind == "Llama4TextExperts")  # [expert, in, out]
    return Layout(transposed, stack=len(leaf), stack_axis=True)


@contextlib.contextmanager
def traceable_experts(model: nn.Module) -> Iterator[None]:
    """Inside, a mixture runs its experts as one batched product, which ONNX has operators for."""
    experts = (module for module in model.modules() if is_experts(module))
    configs: dict[int, Any] = {
        id(one.config): one.config for one in experts if hasattr(one, "config")
    }
    before = {key: getattr(one, "_experts_implementation", None) for key, one in configs.items()}
    try:
        for config in configs.values():
            config._experts_implementation = "batched_mm"
        yield
    finally:
        for key, config in configs.items():
            config._experts_implementation = before[key]


def _arguments(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(model.forward).parameters
