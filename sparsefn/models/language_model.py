"""The parts of a model of transformers that are treated apart: towers, routers, head and cache."""

from __future__ import annotations

from typing import Any

from torch import nn

from sparsefn.base.trees import child_name
from sparsefn.models import huggingface

_KEY_PROJECTIONS = ("k_proj", "v_proj", "qkv_proj", "kv_b_proj")


def tower_names(model: Any) -> set[str]:
    """The parameters of a multimodal language model that text alone never reaches."""
    config = getattr(model, "config", None)
    if config is None or not huggingface.is_causal_language_model(model):
        return set()
    text = config.get_text_config()
    if text is config or not getattr(config, "sub_configs", None):
        return set()
    bodies = (m for m in model.modules() if type(getattr(m, "config", None)) is type(text))
    if (body := next(bodies, model)) is model:
        return set()
    reached = {*body.parameters(), *head_layer(model, nn.Identity()).parameters()}
    return {name for name, leaf in model.named_parameters() if leaf not in reached}


def mixtures(model: nn.Module) -> dict[str, int]:
    """The number of experts in each block that holds some, by its path."""
    found = {}
    for path, block in model.named_modules():
        experts = getattr(block, "experts", None)
        if isinstance(experts, nn.Module) and (leaves := list(experts.parameters())):
            is_list = isinstance(experts, nn.ModuleList | nn.ModuleDict)
            found[path] = len(experts if is_list else leaves[0])  # type: ignore[arg-type]
    return found


def router_names(model: nn.Module) -> set[str]:
    """The matrices beside a mixture's experts that score them, or that weigh a shared expert."""
    found = set()
    for path, count in mixtures(model).items():
        for name, leaf in model.get_submodule(path).named_parameters():
            first = name.partition(".")[0]
            scores = leaf.ndim == 2 and len(leaf) == count and "expert" not in first
            if leaf.ndim == 2 and (scores or len(leaf) == 1 or "router" in first):
                found.add(child_name(path, name))
    return found


def head_layer(model: nn.Module, default: Any = None) -> Any:
    """The layer that gives the logits of a language model."""
    found = getattr(model, "get_output_embeddings", lambda: None)()
    return found if isinstance(found, nn.Module) else getattr(model, "lm_head", default)


def embedding_layer(model: Any) -> nn.Embedding | None:
    """The table that tokens are looked up in."""
    try:
        found = model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    return found if isinstance(found, nn.Embedding) else None


def cached_attention(model: nn.Module) -> dict[str, nn.Module]:
    """By path, the attention layers that compressed-tensors gives a scale for keys and for values."""
    return {
        path: layer
        for path, layer in model.named_modules()
        if "attention" in type(layer).__name__.lower()
        and any(hasattr(layer, name) for name in _KEY_PROJECTIONS)
        and huggingface.cache_keyword(layer)
    }


def is_recurrent(model: Any) -> bool:
    """Whether some layers keep another state than keys and values, as state-space ones do."""
    text, towers = model.config.get_text_config(), tower_names(model)
    convolutions = (path for path, one in model.named_modules() if isinstance(one, nn.Conv1d))
    return huggingface.is_causal_language_model(model) and (
        "linear_attention" in (getattr(text, "layer_types", None) or ())
        or any(f"{path}.weight" not in towers for path in convolutions)
    )
