"""The `quantization_config` of a folder: which layer has which scheme, in names that both loaders find."""

from __future__ import annotations

import collections
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn

from sparsefn.models import language_model
from sparsefn.models.pretrained import PublishedNames, is_split_when_loaded
from sparsefn.models.weights import all_weights

Scheme = dict[str, Any]

_EXPERTS = r"re:.*\.experts(\..*)?$"
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor", "dynamic": False}
# transformers drops float experts that have a tensor each, unless it takes their scheme for FP8.
# They are in `ignore`, so this group quantizes nothing.
_FLOAT_EXPERTS = {"weights": _FP8, "input_activations": None, "format": "float-quantized"}
# transformers takes a group without weights, and vLLM raises. It matches no layer.
_NOT_FOR_VLLM = {"weights": None, "input_activations": None, "targets": ["NotForVllm"]}


def quantization_config(
    names: PublishedNames,
    layers: Mapping[str, Scheme],
    experts: Mapping[str, Scheme],
    *,
    kv_cache: bool,
    dequantize: bool,
    stops_vllm: bool,
) -> dict[str, Any]:
    """Describes a folder.

    Args:
        names: those of the model.
        layers: the scheme of each quantized layer, by its path.
        experts: the same for stacks of experts. They all have one scheme.
        kv_cache: keys and values are cached in FP8.
        dequantize: transformers must decode the weights while it reads them.
        stops_vllm: vLLM must refuse the folder, as it would misread it.
    """
    model = names.model
    head = language_model.head_layer(model)
    texts = {path: json.dumps(scheme) for path, scheme in layers.items()}
    # vLLM finds a head or an embedding only by name, and all the layers that it merges by class.
    by_class = {
        path: text
        for path, text in texts.items()
        if isinstance(layer := model.get_submodule(path), nn.Linear) and layer is not head
    }
    targets: dict[str, list[str]] = collections.defaultdict(list)
    of_experts = [json.dumps(scheme) for scheme in experts.values()][:1]
    usual = [text for text, _ in collections.Counter(by_class.values()).most_common(1)]
    if of_experts and {*of_experts, *texts.values()} != set(usual):
        targets[of_experts[0]].append(_EXPERTS)  # first, which is where transformers looks
    for text in usual:
        targets[text].append("Linear")
    for path, text in texts.items():
        if by_class.get(path) not in usual:
            targets[text] += _targets(names, path, layers)
    groups = [{**json.loads(text), "targets": own} for text, own in targets.items()]
    kinds = {group["format"] for group in groups} or {"dense"}
    if groups and not experts and any(_has_pieces(names)):
        groups.append({**_FLOAT_EXPERTS, "targets": [_EXPERTS]})
    if stops_vllm:
        groups.append(_NOT_FOR_VLLM)
    config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": kinds.pop() if len(kinds) == 1 else "mixed-precision",
        "config_groups": {f"group_{at}": group for at, group in enumerate(groups)},
        "ignore": list(dict.fromkeys(_ignored(names, {*layers, *experts}))),
    }
    if kv_cache:
        config["kv_cache_scheme"] = _FP8
    return {**config, "dequantize": True} if dequantize else config


def own_mxfp4_config(model: nn.Module, experts: Collection[str]) -> dict[str, Any]:
    """Describes a folder of the loaders' "mxfp4" method, in which only `experts` are quantized."""
    paths = (name.rpartition(".")[0] for name in all_weights(model))
    others = dict.fromkeys(path for path in paths if path not in experts)
    return {"quant_method": "mxfp4", "modules_to_not_convert": list(others)}


def published_layer(names: PublishedNames, path: str) -> str:
    return (names.renamed(f"{path}.weight") or f"{path}.weight").rpartition(".")[0]


def _targets(names: PublishedNames, path: str, quantized: Collection[str]) -> list[str]:
    published = published_layer(names, path)
    # In a multimodal model vLLM adds a prefix of its own, and maps only names that have a dot.
    if published == path and ("." in path or not language_model.tower_names(names.model)):
        return [path]
    common = os.path.commonprefix([name.split(".")[::-1] for name in (path, published)])  # noqa: RUF071
    suffix = ".".join(common[::-1])
    if common and sum(f".{other}".endswith(f".{suffix}") for other in quantized) == 1:
        return [rf"re:(.*\.)?{re.escape(suffix)}$"]
    return [path, published]


def _has_pieces(names: PublishedNames) -> Iterator[bool]:
    for name, layout in all_weights(names.model).items():
        if layout.stack_axis:
            experts = names.model.get_submodule(name.rpartition(".")[0])
            yield not is_split_when_loaded(experts) and bool(names.pieces(name, layout))


def _ignored(names: PublishedNames, quantized: Collection[str]) -> Iterator[str]:
    """Every layer in float that either loader could take for a linear one, by all its names."""
    model, layouts = names.model, all_weights(names.model)
    for name, leaf in model.named_parameters(remove_duplicate=False):
        path, _, key = name.rpartition(".")
        if path in quantized or leaf.ndim < 2:
            continue
        if (layout := layouts.layout_of(name)).stack_axis:
            published = [piece.layer.rsplit(".", 2)[0] for piece in names.pieces(name, layout)[:1]]
            yield from (rf"re:{re.escape(one)}(\..*)?$" for one in (path, *published))
        elif (key == "weight" and not layout.lookup) or isinstance(
            model.get_submodule(path), nn.Linear
        ):
            yield from (path, published_layer(names, path))
    # vLLM has names of its own inside a tower.
    towers = language_model.tower_names(model)
    others = [name for name, _ in model.named_parameters() if name not in towers]
    used = {part for name in (*others, *quantized) for part in name.split(".")}
    for name in sorted(towers):
        roots = [
            part for part in name.split(".")[:-1][:2] if part not in used and not part.isdigit()
        ]
        yield from (rf"re:(.*\.)?{re.escape(root)}(\..*)?$" for root in roots[:1])
