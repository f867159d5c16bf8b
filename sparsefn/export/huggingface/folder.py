"""Writing a folder that transformers loads, in the compressed-tensors format."""

from __future__ import annotations

import collections
import copy
import json
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sparsefn.base.outputs import replacing_folder
from sparsefn.base.table import Table
from sparsefn.base.trees import Leaves, Tree
from sparsefn.base.validation import describe_mismatch
from sparsefn.export.huggingface import tensors as layer_tensors
from sparsefn.export.refusals import listed, require_support
from sparsefn.formats.compressed import Compressed, dense, recipe_of
from sparsefn.models import state as model_state
from sparsefn.storage.shards import RECIPE

_WEIGHT_FILE = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")


def huggingface(
    model: nn.Module,
    small: Tree,
    folder: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    max_shard_size: int | str = "5GB",
) -> None:
    """Write a folder that `from_pretrained` loads, with compressed-tensors and without sparsefn.

    Zeros travel in the codes. Other files in an earlier folder stay, and its weights go.

    Args:
        tokenizer: a tokenizer or a processor to save beside the model.
    """
    leaves = model_state.by_own_name(model, small)
    planned = plan(model, leaves)
    require_support("compressed-tensors", planned)
    _require_config_fits(model)
    kinds = planned.column("kernel")
    tensors: Leaves = {}
    schemes: dict[str, list[str]] = collections.defaultdict(list)
    for name, leaf in leaves.items():
        if (kind := kinds.get(name, "dense")) != "dense":
            layer, stored = name.rpartition(".")[0], layer_tensors.stored(leaf.moved("cpu"), kind)
            tensors |= {f"{layer}.{key}": part for key, part in stored.items()}
            schemes[json.dumps(layer_tensors.scheme(leaf, kind))].append(layer)
        else:
            tensors[name] = dense(leaf).cpu() if isinstance(leaf, Compressed) else leaf.cpu()
    writer: Any = copy.copy(model)  # saving writes to the config
    writer.config = copy.deepcopy(model.config)
    if schemes:
        writer.config.quantization_config = _config(model, schemes)
    with replacing_folder(
        Path(folder), lambda name: name == RECIPE or bool(_WEIGHT_FILE.fullmatch(name))
    ) as draft:
        writer.save_pretrained(draft, state_dict=tensors, max_shard_size=max_shard_size)
        if any("fp4" in json.loads(scheme)["format"] for scheme in schemes):
            writer.config.dtype = "bfloat16"  # the only dtype that the loader decodes FP4 to
            writer.config.save_pretrained(draft)
        if recipe := recipe_of(leaves):
            (draft / RECIPE).write_text(recipe, "utf-8")
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)


def plan(model: nn.Module, leaves: dict[str, Any]) -> Table:
    uses = collections.Counter(leaf for _, leaf in model.named_parameters(remove_duplicate=False))
    quantized = [n for n, leaf in leaves.items() if isinstance(leaf, Compressed) and leaf.format]
    tables = {
        n for n in quantized if isinstance(model.get_submodule(n.rpartition(".")[0]), nn.Embedding)
    }
    options: Any = quantized, [name for name in quantized if name not in tables], []
    packed = set(next((names for names in options if _loads_without(model, names)), ()))

    def judge(name: str, leaf: Compressed) -> tuple[str, str | None]:
        kind, layer = (
            layer_tensors.container(leaf, name in packed),
            model.get_submodule(name.rpartition(".")[0]),
        )
        without = f"Leave it in float: sf.weights(model, exclude={name!r})"
        if kind != "dense" and not isinstance(layer, nn.Linear | nn.Embedding):
            return (
                kind,
                f"a {type(layer).__name__} cannot be quantized. {without}, or export to ONNX",
            )
        if kind != "dense" and uses[model.get_parameter(name)] > 1:
            return kind, f"a tied weight cannot be quantized. {without}"
        if "fp4" in kind and name not in packed:
            return kind, f"{type(model).__name__} cannot load it packed. Use integers or FP8"
        return kind, layer_tensors.refusal(leaf)

    return listed(model, leaves, judge)


def _config(model: nn.Module, schemes: dict[str, list[str]]) -> dict[str, Any]:
    linear = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    groups = [{**json.loads(scheme), "targets": layers} for scheme, layers in schemes.items()]
    quantized = {layer for layers in schemes.values() for layer in layers}
    if len(groups) == 1 and quantized <= set(linear):
        groups[0]["targets"] = ["Linear"]  # which also finds the layers that a runtime has merged
    kinds = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": kinds.pop() if len(kinds) == 1 else "mixed-precision",
        "config_groups": {f"group_{at}": group for at, group in enumerate(groups)},
        "ignore": [name for name in linear if name not in quantized],
    }


def _described(model: Any) -> Any:
    """What the config alone builds."""
    with torch.device("meta"):
        return type(model)(copy.deepcopy(model.config))


def _loads_without(model: nn.Module, names: list[str]) -> bool:
    """Loading runs the model's own initialisation. Some, as T5's, fail on a layer with no `weight`."""
    if not hasattr(model, "save_pretrained"):
        raise TypeError(f"{type(model).__name__} is no model of transformers. Use sf.save.")
    blank = _described(model)
    for name, layer in blank.named_modules():
        if f"{name}.weight" in names:
            del layer.weight
    try:
        blank.initialize_weights()
    except AttributeError:
        return False
    return True


def _require_config_fits(model: nn.Module) -> None:
    if problem := describe_mismatch(model.state_dict(), _described(model).state_dict()):
        raise ValueError(
            f"its config does not describe this model: it {problem}. If sf.shrink made it, prune "
            "every layer alike, and only what the config has a size for, such as "
            "sf.channels(model, example, include='*mlp*')."
        )
