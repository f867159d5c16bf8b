"""The settings, in modules and in their configs, that count or number the layers of a stack."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from torch import nn

from sparsefn.torch_compat.modules import child_table

LAYER_INDEX = re.compile(r"(layer|block)_(idx|id|index|num|number)")
"""The names under which a layer knows its place."""

_DEPTH = re.compile(r"(n|num)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depth")
_FIRST_LAYERS = re.compile(r"first_k_\w+|max_window_layers|(n|num)_dense_\w*layers")
_PLACES = re.compile(r"(?=.*(layer|block|attn|attention)).*_(layers|ids|idxs?|indices|indexes)")
_UNRELATED = re.compile(r"^_|token|architectures|time_step|image|^out_")
_SIDES = ("encoder", "decoder")


def renumber(model: nn.Module, path: str, kept: Sequence[int]) -> None:
    """Makes all settings describe the stack at `path` with only its `kept` layers, in place.

    Call it before the others are removed.
    """
    layers, keys = list(child_table(model.get_submodule(path)).values()), path.split(".")
    around = [model.get_submodule(".".join(keys[:at])) for at in range(len(keys))]
    configs = {id(one.config): one.config for one in around if "config" in vars(one)}
    for holder in (*around, *configs.values()):
        _recount(holder, path, len(layers), kept)
    for new, old in enumerate(kept):
        for module in layers[old].modules():
            for key, value in vars(module).items():
                if LAYER_INDEX.fullmatch(key) and type(value) is int and value == old:
                    vars(module)[key] = new


def _recount(holder: Any, path: str, count: int, kept: Sequence[int]) -> None:
    fields = {k: v for k, v in getattr(holder, "__dict__", {}).items() if not _UNRELATED.search(k)}
    depths = _depth_keys(fields, path, count)
    # Some configs work their depth out from a list.
    is_derived = isinstance(getattr(type(holder), "num_hidden_layers", None), property)
    if depths or isinstance(holder, nn.Module) or (is_derived and _is_only_stack(holder, count)):
        overrides = _overrides(holder)
        changes = {key: _for_kept(key, value, count, kept) for key, value in fields.items()}
        for key, value in (changes | dict.fromkeys(depths, len(kept))).items():
            if value is not fields[key]:
                setattr(holder, key, value)
        if overrides:
            holder.per_layer_config = {
                new: overrides[old] for new, old in enumerate(kept) if old in overrides
            }
    elif stages := re.findall(r"\.(\d+)\.", f".{path}."):
        counts, stage = list(fields.get("depths") or ()), int(stages[-1])
        if counts[stage : stage + 1] == [count]:
            holder.depths = [*counts[:stage], len(kept), *counts[stage + 1 :]]


def _is_only_stack(config: Any, count: int) -> bool:
    return bool(config.num_hidden_layers == count) and not vars(config).get("is_encoder_decoder")


def _depth_keys(fields: dict[str, Any], path: str, count: int) -> list[str]:
    """Where an encoder and a decoder are equally deep, those of the side that `path` is on."""
    keys = [
        key
        for key, value in fields.items()
        if _DEPTH.fullmatch(key) and type(value) is int and value == count
    ]
    keys = [key for key in keys if not _FIRST_LAYERS.fullmatch(key)]
    own = [key for key in keys if any(side in key and side in path for side in _SIDES)]
    return own or [key for key in keys if not any(side in key for side in _SIDES)]


def _for_kept(key: str, value: Any, count: int, kept: Sequence[int]) -> Any:
    """A list with an entry for each layer, a list of places, or a number of first layers."""
    if _FIRST_LAYERS.fullmatch(key) and type(value) is int:
        return sum(old < value for old in kept)
    if type(value) not in (list, tuple):
        return value
    are_places = all(type(x) is int and 0 <= x < count for x in value)
    if _PLACES.fullmatch(key) and are_places and list(value) == sorted(set(value)):
        return type(value)(new for new, old in enumerate(kept) if old in value)
    return type(value)(value[old] for old in kept) if len(value) == count else value


def _overrides(holder: Any) -> dict[int, Any]:
    """The settings in which some layers of a config differ from the rest."""
    found = holder.to_dict()["per_layer_config"] if getattr(holder, "is_heterogeneous", 0) else {}
    return {int(place): settings for place, settings in found.items()}
