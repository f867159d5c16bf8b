"""A model's config as llama.cpp reads it: the metadata under the architecture's name."""

from __future__ import annotations

import copy
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsefn.base.optional_imports import import_optional
from sparsefn.storage.gguf.architectures import ARCHITECTURES, Sizes
from sparsefn.storage.gguf.container import Header

_COUNTS = {
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_REMOVABLE = {
    **_COUNTS,
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
}
_EPSILONS = {
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
}
_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")
_NO_CAP = 1e6  # Gemma 2 always has its caps in llama.cpp, and this one changes nothing
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_SLIDING, _FULL = "sliding_attention", "full_attention"


class Hyperparameters(NamedTuple):
    """The `values` by key, the `tensors` that scale rope, and `notes` on where llama.cpp differs."""

    values: dict[str, Any]
    tensors: dict[str, Tensor]
    notes: list[str]


def sizes_of(config: Any) -> Sizes:
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return Sizes(config.num_hidden_layers, heads, kv_heads, head_size)


def hyperparameters(config: Any, name: str) -> Hyperparameters:
    """What a file of the architecture `name` says, or an error if llama.cpp would compute otherwise."""
    architecture, sizes = ARCHITECTURES[name], sizes_of(config)
    for key, allowed in architecture.fixed.items():
        if (value := getattr(config, key, allowed[0])) not in allowed:
            raise _refusal(name, f"{key}={value!r}", f"It always computes {key}={allowed[0]!r}")
    inner = getattr(config, "intermediate_size", None) or getattr(config, "n_inner", None)
    values = {
        "block_count": sizes.blocks,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": inner or 4 * config.hidden_size,
        "vocab_size": config.vocab_size,
        "attention.head_count": sizes.heads,
        "attention.head_count_kv": sizes.kv_heads,
        "attention.key_length": sizes.head_size,
        "attention.value_length": sizes.head_size,
    }
    values |= {ours: getattr(config, key) for key, ours in _COUNTS.items() if hasattr(config, key)}
    for key in filter(vars(config).__contains__, _EPSILONS):
        values[_EPSILONS[key]] = float(getattr(config, key))
    for key in _CAPS if architecture.sliding else ():
        if getattr(config, key, None) or "attn_logit_softcapping" not in architecture.fixed:
            values[key] = float(getattr(config, key, None) or _NO_CAP)
    if hasattr(config, "use_parallel_residual"):
        values["use_parallel_residual"] = bool(config.use_parallel_residual)
    found = Hyperparameters(values, {}, [])
    _add_window(found, config, name)
    if getattr(config, "rope_parameters", None):
        _add_rope(found, config, name)
    return found._replace(values={f"{name}.{key}": value for key, value in values.items()})


def with_sizes_of(header: Header, config: Any) -> Any:
    """A copy of `config`, with as few layers, experts, heads and channels as the file says."""
    smaller = copy.deepcopy(config)
    text = smaller.get_text_config()
    if header.architecture not in ARCHITECTURES or not hasattr(text, "num_attention_heads"):
        return smaller
    head_size, keys = sizes_of(text).head_size, dict(_REMOVABLE)
    if hasattr(text, "n_inner"):
        text.n_inner, keys["n_inner"] = text.n_inner or 4 * text.hidden_size, "feed_forward_length"
    for key, ours in keys.items():
        size = header.metadata.get(f"{header.architecture}.{ours}")
        if type(size) is int and 0 < size < (getattr(text, key, None) or 0):
            setattr(text, key, size)
    if sizes_of(text).head_size != head_size:
        text.head_dim = head_size
    if isinstance(vars(text).get("layer_types"), list):  # they repeat, from the first layer on
        text.layer_types = text.layer_types[: text.num_hidden_layers]
    return smaller


def _refusal(name: str, setting: str, cause: str) -> ValueError:
    return ValueError(
        f"llama.cpp's {name} cannot run a model with {setting}. {cause}. Use sf.export.huggingface "
        "for this model."
    )


def _add_window(found: Hyperparameters, config: Any, name: str) -> None:
    window, sliding = getattr(config, "sliding_window", None), ARCHITECTURES[name].sliding
    kinds = list(getattr(config, "layer_types", None) or [_SLIDING])
    is_mixed = len(set(kinds)) > 1
    if sliding == "always" or (sliding and is_mixed):
        period = [*kinds, _FULL].index(_FULL) + 1
        if kinds != [_SLIDING if (at + 1) % period else _FULL for at in range(len(kinds))]:
            raise _refusal(name, f"layer_types={kinds}", "Its full layers come at even intervals")
        found.values["attention.sliding_window"] = window or config.max_position_embeddings
        if period != ARCHITECTURES[name].period:  # Ollama has another type for this key
            found.values["attention.sliding_window_pattern"] = period
        if not is_mixed:
            found.notes.append(f"llama.cpp's {name} may need both sliding and full layers to run")
    elif window and window < config.max_position_embeddings and _SLIDING in kinds:
        found.notes.append(
            f"llama.cpp has no sliding window here, so it differs after {window} tokens"
        )
    if name == "phi3":  # older builds require the key
        found.values["attention.sliding_window"] = window or 0


def _add_rope(found: Hyperparameters, config: Any, name: str) -> None:
    architecture, sizes, values = ARCHITECTURES[name], sizes_of(config), found.values
    rope, layer_type = config.rope_parameters, None
    if _FULL in rope or _SLIDING in rope:
        local = rope.get(_SLIDING) or rope[_FULL]
        if _SLIDING in config.layer_types and local["rope_type"] != "default":
            raise _refusal(name, f"rope_parameters={rope}", "It scales only the full layers")
        values["rope.freq_base_swa"] = float(local["rope_theta"])
        layer_type = _FULL if _FULL in config.layer_types else _SLIDING
        rope = rope[layer_type]
    share = rope.get("partial_rotary_factor", 1.0) if architecture.partial_rope else 1.0
    width = values["rope.dimension_count"] = int(sizes.head_size * share)
    base = values["rope.freq_base"] = float(rope["rope_theta"])
    kind, gain = rope["rope_type"], 1.0
    if kind not in ("default", "dynamic"):  # the latter begins where the context length ends
        if kind not in ("linear", "yarn", *architecture.rope):
            raise _refusal(name, f"rope_type={kind!r}", "It has no such scaling")
        functions = import_optional("transformers.modeling_rope_utils", "transformers")
        scaled, gain = functions.ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
        factors = base ** -(torch.arange(0, width, 2) / width) / scaled
        gain /= _add_scaling(found, rope, factors, name)
    if scalar := getattr(config, "query_pre_attn_scalar", None):
        # No key holds the scale of the scores, but rope can multiply both queries and keys.
        is_wide = sizes.blocks == architecture.wide_depth
        gain *= (
            (config.hidden_size // sizes.heads if is_wide else sizes.head_size) / scalar
        ) ** 0.25
    if not math.isclose(gain, 1):
        values["rope.scaling.attn_factor"] = float(gain)


def _add_scaling(found: Hyperparameters, rope: dict[str, Any], factors: Tensor, name: str) -> float:
    """Returns the gain that llama.cpp gives queries and keys by itself.

    `factors` are those by which the model slows each frequency.
    """
    kind, values = rope["rope_type"], found.values
    original = rope.get("original_max_position_embeddings")
    unusual = [key for key, x in _YARN_DEFAULTS.items() if rope.get(key) not in (None, x)]
    if kind == "longrope":
        values["rope.scaling.original_context_length"] = original
        values |= {"rope.scaling.type": kind} if name == "llama" else {}
        for span in ("long", "short"):
            given = torch.tensor(rope[f"{span}_factor"], dtype=torch.float32)
            found.tensors[f"rope_factors_{span}.weight"] = given
    elif kind == "llama3" or (unusual and "llama3" in ARCHITECTURES[name].rope):
        found.tensors["rope_freqs.weight"] = factors
    elif unusual:
        raise _refusal(name, f"YaRN's {unusual[0]}={rope[unusual[0]]}", "It has the usual value")
    else:
        factor = float(rope.get("factor") or values["context_length"] / original)
        values |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
        if kind == "yarn":
            values["rope.scaling.original_context_length"] = original
            return 1 + 0.1 * math.log(max(1, factor))
    return 1.0
