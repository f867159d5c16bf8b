"""Writing a folder that transformers loads, in the compressed-tensors format."""

from __future__ import annotations

import collections
import copy
import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from sparsefn.base import outputs
from sparsefn.base.outputs import PathLike
from sparsefn.base.table import Table
from sparsefn.base.trees import Leaves, Tree
from sparsefn.base.validation import describe_mismatch
from sparsefn.export.huggingface import tensors as layer_tensors
from sparsefn.export.layer_table import layer_of, layer_table, require_support
from sparsefn.formats.compressed import Compressed, dense, recipe_of
from sparsefn.models import state as model_state
from sparsefn.models.huggingface import has_adapters, is_pretrained_model
from sparsefn.storage.shards import RECIPE

# What `from_pretrained` reads. One of these from another model would be mixed into ours.
_ENTRY_POINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_MODEL_FILES = (
    *_ENTRY_POINTS,
    "model-*-of-*.safetensors",
    "pytorch_model-*-of-*.bin",
    "config.json",
    "adapter_config.json",
    RECIPE,  # which `sf.recipes.load` reads as the one that made the model
)
_GENERATION = "generation_config.json"
_SECONDS_AFTER_WEIGHTS = 10  # in which the first release wrote the rest of a folder
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


def huggingface(
    model: nn.Module,
    small: Tree,
    folder: PathLike,
    *,
    tokenizer: Any = None,
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
) -> None:
    """Writes a folder that `from_pretrained` loads, with compressed-tensors and without sparsefn.

    Quantized weights are packed. Pruned weights are stored as zeros, so pruning alone saves no
    space. The files of an earlier export in the folder are replaced or removed, and all other files
    are left alone. A `generation_config.json` of your own stays in place of the model's. Under
    `torch.distributed` only rank 0 writes, as with `save_pretrained`.

    Args:
        model: a transformers model, which gives the architecture and the config.
        small: its compressed weights, from `sf.finalize`. If they were trained apart from `model`,
            they must come with their buffers.
        folder: where to write. It is created if it does not exist.
        tokenizer: a tokenizer or a processor to save beside the model.
        max_shard_size: the most bytes in one weight file, as `save_pretrained` takes it.
        overwrite: replace a model that sparsefn did not write, or the one that `model` was loaded
            from.

    Raises:
        ValueError: if compressed-tensors cannot express a layer (`sf.export.support` lists them),
            or if the export would replace something of the user's.
        OSError: if the folder cannot be written.

    >>> import tempfile, transformers
    >>> config = transformers.LlamaConfig(
    ...     vocab_size=32, hidden_size=32, intermediate_size=32, num_hidden_layers=1,
    ...     num_attention_heads=2,
    ... )
    >>> model = transformers.LlamaForCausalLM(config)
    >>> tx = sf.quantize(sf.weights(model), sf.formats.integer(4, group=32))
    >>> small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     sf.export.huggingface(model, small, folder)
    ...     transformers.AutoConfig.from_pretrained(folder).quantization_config["format"]
    'pack-quantized'
    """
    model, small = model_state.without_parametrizations(model, small, keep_weight_norm=True)
    leaves = model_state.by_own_name(model, small)
    table = folder_support(model, leaves)
    require_support("compressed-tensors", table)
    _require_config_fits(model)
    inputs = [getattr(model.config, "name_or_path", "")]
    recipe = recipe_of(leaves)
    is_rank_zero = not dist.is_initialized() or dist.get_rank() == 0
    if is_rank_zero:
        check_destination(folder, tokenizer, recipe, overwrite=overwrite, inputs=inputs)
    kinds = table.column("kernel")
    tensors: Leaves = {}
    schemes: dict[str, list[str]] = collections.defaultdict(list)
    for name, leaf in leaves.items():
        if (kind := kinds.get(name, "dense")) != "dense":
            layer, stored = (
                name.rpartition(".")[0],
                layer_tensors.stored_tensors(leaf.moved("cpu"), kind),
            )
            tensors |= {f"{layer}.{key}": part for key, part in stored.items()}
            schemes[json.dumps(layer_tensors.quantization_scheme(leaf, kind))].append(layer)
        else:
            tensors[name] = dense(leaf).cpu() if isinstance(leaf, Compressed) else leaf.cpu()
    writer: Any = copy.copy(model)  # saving writes to the config
    writer.config = copy.deepcopy(model.config)
    if schemes:
        writer.config.quantization_config = _quantization_config(model, schemes)

    def write(draft: Path) -> None:
        writer.save_pretrained(draft, state_dict=tensors, max_shard_size=max_shard_size)
        if any("fp4" in json.loads(scheme)["format"] for scheme in schemes):
            writer.config.dtype = "bfloat16"  # the only dtype that the loader decodes FP4 to
            writer.config.save_pretrained(draft)
        _write_tokenizer_and_recipe(draft, tokenizer, recipe)

    if is_rank_zero:
        output = _folder_kind(Path(folder), tokenizer, recipe)
        with outputs.updating_folder(folder, output, overwrite=overwrite, inputs=inputs) as draft:
            write(draft)
    else:  # `save_pretrained` writes no weights here, but rank 0 may wait for this rank in it
        with tempfile.TemporaryDirectory() as discarded:
            write(Path(discarded))


def check_destination(
    folder: PathLike,
    tokenizer: Any = None,
    recipe: str | None = None,
    *,
    overwrite: bool,
    inputs: Iterable[PathLike],
) -> None:
    """Raises what exporting into `folder` would, so that callers can ask before their long work.

    `recipe` is None if the model has none, and empty if its text is not known yet.
    """
    new = {}
    with outputs.write_errors(folder):
        if Path(folder).is_dir():  # only writing them shows which files a tokenizer has
            with outputs.scratch_folder(Path(folder)) as rehearsal:
                _write_tokenizer_and_recipe(rehearsal, tokenizer, recipe)
                new = outputs.checksums(rehearsal)
    kind = _folder_kind(Path(folder), tokenizer, recipe)
    outputs.check_folder(folder, kind, overwrite=overwrite, inputs=inputs, new=new)


def _write_tokenizer_and_recipe(draft: Path, tokenizer: Any, recipe: str | None) -> None:
    if recipe:
        (draft / RECIPE).write_text(outputs.signed(recipe), "utf-8")
    if tokenizer is not None:
        tokenizer.save_pretrained(draft)


def _folder_kind(folder: Path, tokenizer: Any, recipe: str | None) -> outputs.FolderKind:
    unlisted = _is_export_without_manifest(folder)

    def recognises(file: Path) -> bool:
        if file.name == RECIPE and outputs.is_signed(file):  # `Recipe.save` wrote it
            return recipe is not None
        return unlisted and _came_with_weights(file, folder, recipe)

    patterns = (*_MODEL_FILES, _GENERATION, *(() if tokenizer is None else _TOKENIZER_FILES))
    return outputs.FolderKind(patterns, _ENTRY_POINTS, recognises, _MODEL_FILES, [_GENERATION])


def _came_with_weights(file: Path, folder: Path, recipe: str | None) -> bool:
    """Whether the first release wrote `file` as it is now. With no manifest, its age must tell.

    The generation config was written before the weights, and the recipe and tokenizer just after.
    """
    if file.name == RECIPE and recipe != "":  # copying resets times, so look at the text too
        text = file.read_text("utf-8", "replace")
        if text != recipe and (not text.startswith("sparsefn: 1\n") or "#" in text):
            return False
    weights = [*folder.glob("model.safetensors"), *folder.glob("model-*-of-*.safetensors")]
    written = max((one.stat().st_mtime for one in weights), default=0)
    delay = file.stat().st_mtime - written
    if file.name == _GENERATION:
        return delay <= 0
    if file.name == "config.json" or file.name.startswith("model"):
        return delay <= _SECONDS_AFTER_WEIGHTS
    return abs(delay) <= _SECONDS_AFTER_WEIGHTS and not file.name.startswith("adapter")


def _is_export_without_manifest(folder: Path) -> bool:
    """The first release wrote no manifest. Other tools put more keys in their config."""
    try:
        found = json.loads((folder / "config.json").read_bytes())["quantization_config"]
        ours = _quantization_config(nn.Module(), {})
        return (
            set(found) == set(ours)
            and found["quant_method"] == ours["quant_method"]
            and not (folder / outputs.MANIFEST).exists()
        )
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return False


def folder_support(model: nn.Module, leaves: dict[str, Any]) -> Table:
    """The storage format of each compressed layer, or why it is refused."""
    if has_adapters(model):
        raise ValueError(
            f"this {type(model).__name__} has PEFT adapters, which a compressed-tensors folder "
            "cannot hold. Merge them with merge_and_unload() before you compress."
        )
    if not is_pretrained_model(model):
        raise TypeError(f"{type(model).__name__} is no model of transformers. Use sf.save.")
    uses = collections.Counter(leaf for _, leaf in model.named_parameters(remove_duplicate=False))
    quantized = [n for n, leaf in leaves.items() if isinstance(leaf, Compressed) and leaf.format]
    linear = [name for name in quantized if not isinstance(layer_of(model, name), nn.Embedding)]
    # A packed layer has no `weight`. Pack as many as the model can be loaded without.
    packed = set(next((n for n in (quantized, linear) if _loads_without_weights(model, n)), ()))

    def choose(name: str, leaf: Compressed) -> tuple[str, str | None]:
        kind, layer = layer_tensors.storage_format(leaf, name in packed), layer_of(model, name)
        fix = f"Leave it in float: sf.weights(model, exclude={name!r})"
        if kind != "dense" and not isinstance(layer, nn.Linear | nn.Embedding):
            return kind, f"a {type(layer).__name__} cannot be quantized. {fix}, or export to ONNX"
        if kind != "dense" and uses[model.get_parameter(name)] > 1:
            return kind, f"a tied weight cannot be quantized. {fix}"
        if "fp4" in kind and name not in packed:
            return kind, f"{type(model).__name__} cannot load it packed. Use integers or FP8"
        return kind, layer_tensors.unsupported_reason(leaf)

    return layer_table(model, leaves, choose)


def _quantization_config(model: nn.Module, schemes: dict[str, list[str]]) -> dict[str, Any]:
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


def _model_from_config(model: Any) -> Any:
    """The model that the config alone builds, on the meta device."""
    with torch.device("meta"):
        return type(model)(copy.deepcopy(model.config))


def _loads_without_weights(model: nn.Module, names: list[str]) -> bool:
    """Whether the initialisation that loading runs works without the weights `names`. T5's fails."""
    blank = _model_from_config(model)
    for name, layer in blank.named_modules():
        if f"{name}.weight" in names:
            del layer.weight
    try:
        blank.initialize_weights()
    except AttributeError:
        return False
    return True


def _require_config_fits(model: nn.Module) -> None:
    if problem := describe_mismatch(model.state_dict(), _model_from_config(model).state_dict()):
        raise ValueError(
            f"its config does not describe this model: it {problem}. If sf.shrink made it, prune "
            "every layer alike, and only what the config has a size for, such as "
            "sf.channels(model, example, include='*mlp*'). If you added a parametrization, such as "
            "weight norm, remove it before you compress."
        )
