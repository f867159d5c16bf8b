"""Writing a folder that transformers loads, in the compressed-tensors format."""

from __future__ import annotations

import contextlib
import copy
import itertools
import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch.distributed as dist
from torch import nn

from sparsefn.base import outputs
from sparsefn.base.optional_imports import import_optional
from sparsefn.base.outputs import PathLike
from sparsefn.base.table import Table
from sparsefn.base.trees import Tree
from sparsefn.export.huggingface import check as checks
from sparsefn.export.huggingface import ranges
from sparsefn.export.huggingface.plan import FolderPlan, Leaf, plan_folder, require_exportable
from sparsefn.export.huggingface.shards import published_tensors, write_shards
from sparsefn.formats.compressed import Compressed, recipe_of
from sparsefn.models import state as model_state
from sparsefn.models.batches import calls_of
from sparsefn.models.runner import Runner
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
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "*_preprocessor_config.json",
)
_VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "vocab.txt", "merges.txt")
_MOST_CALLS = 32  # which are plenty to find a range
_FIRST_RELEASE_KEYS = {"quant_method", "quantization_status", "format", "config_groups", "ignore"}


def huggingface(
    model: nn.Module,
    small: Tree,
    folder: PathLike,
    *,
    tokenizer: Any = None,
    kv_cache: Literal["fp8"] | None = None,
    batches: Iterable[Any] | None = None,
    check: Literal["run", "tensors"] | None = None,
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
) -> Table:
    """Writes a compressed-tensors folder, which transformers and vLLM load without sparsefn.

    Before the folder takes its name, transformers loads it, and its output is compared with that of
    `sf.apply`. Quantized weights are packed. Pruned weights are stored as zeros, so pruning alone saves
    no space. The files of an earlier export in the folder are replaced or removed, and all other files
    are left alone. A `generation_config.json` of your own stays in place of the model's. Under
    `torch.distributed` only rank 0 writes, as with `save_pretrained`.

    Args:
        model: a transformers model, which gives the architecture and the config. If it was loaded
            from a folder that has a processor, those files are copied.
        small: its compressed weights, from `sf.finalize` or `sf.load`. If they were trained apart from
            `model`, they must come with their buffers.
        folder: where to write. It is created if it does not exist.
        tokenizer: a tokenizer or a processor to save beside the model.
        kv_cache: "fp8" has the loaders keep keys and values in 8-bit floats.
        batches: a few inputs, as in `sf.oneshot`. They give the ranges of NVFP4 inputs and of the KV
            cache, which random tokens do otherwise. A model that takes no tokens is checked on them.
        check: "run" loads and runs the folder. "tensors" only reads each tensor back, and is the
            default where a second copy of the model would not fit in memory.
        max_shard_size: the most bytes in one weight file, as `save_pretrained` takes it.
        overwrite: replace a model that sparsefn did not write, or the one that `model` was loaded
            from.

    Returns:
        A row for each compressed weight, with its `kernel`, the loaders that it `loads_in`, and any
        `note`. The summary has `loads_in` for the whole folder, and how it was `checked`.

    Raises:
        ValueError: if compressed-tensors cannot express a layer (`sf.export.support` lists them), if
            the folder fails its check, or if the export would replace something of the user's.
        OSError: if the folder cannot be written.

    >>> import tempfile, transformers
    >>> config = transformers.LlamaConfig(
    ...     vocab_size=32, hidden_size=32, intermediate_size=32, num_hidden_layers=1,
    ...     num_attention_heads=2,
    ... )
    >>> model = transformers.LlamaForCausalLM(config)
    >>> tx = sf.export.scheme(model, "W4A16").tx
    >>> small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     sf.export.huggingface(model, small, folder).summary["loads_in"]
    'transformers and vLLM'
    """
    require_exportable(model)
    model, small = model_state.without_parametrizations(model, small, keep_weight_norm=True)
    return write_folder(
        model,
        model_state.by_own_name(model, small),
        folder,
        tokenizer=tokenizer,
        kv_cache=kv_cache,
        batches=batches,
        check=check,
        max_shard_size=max_shard_size,
        overwrite=overwrite,
    )


def write_folder(
    model: Any,
    leaves: Mapping[str, Leaf],
    folder: PathLike,
    *,
    tokenizer: Any = None,
    kv_cache: str | None = None,
    batches: Iterable[Any] | None = None,
    check: str | None = None,
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
    source: PathLike | None = None,
    runner: Runner | None = None,
    recipe: str | None = None,
) -> Table:
    """`huggingface` for leaves by the model's own names, which may be read only when asked for.

    Args:
        source: the folder or hub name whose processor is copied. By default it is the model's own.
        runner: runs the compressed model, if ranges are needed. By default all leaves are decoded.
        recipe: the text to record, if no leaf carries one.
    """
    if check not in (None, "run", "tensors"):
        raise ValueError(f"check must be 'run', 'tensors' or None, not {check!r}")
    outline = {name: _outline(leaves[name]) for name in leaves}
    plan, recipe = plan_folder(model, outline, kv_cache), recipe_of(outline) or recipe
    if dist.is_initialized() and dist.get_rank() != 0:
        return plan.table
    source = source or model.config.name_or_path
    copied = _processor_files(source, with_tokenizer=tokenizer is None)
    check_destination(folder, tokenizer, recipe, overwrite=overwrite, inputs=[source])
    made_up = checks.made_up_calls(model)
    calls = made_up if batches is None else calls_of(model, batches)[:_MOST_CALLS]
    scales = {}
    if ranges.needs_ranges(plan):
        scales = ranges.range_tensors(plan, runner or Runner.of(model, dict(leaves)), calls)
    runs = check == "run" or (check is None and checks.can_run(model, plan))
    kind = _folder_kind(Path(folder), tokenizer, recipe, copied)
    with outputs.updating_folder(folder, kind, overwrite=overwrite, inputs=[source]) as draft:
        write_shards(
            itertools.chain(published_tensors(plan, leaves), scales.items()), draft, max_shard_size
        )
        _write_config(plan, model, draft)
        for name, file in copied.items():
            (draft / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, draft / name)
        _write_tokenizer_and_recipe(draft, tokenizer, recipe)
        if runs:
            # Not on calibration's own tokens, whose very rounding a solver may have learned.
            checks.check_by_running(plan, draft, model, leaves, made_up or calls)
        else:
            checks.check_tensors(plan, draft, leaves)
    how = "loaded and run" if runs and calls else "loaded" if runs else "tensor by tensor"
    return Table(plan.table, plan.table.title, {**plan.table.summary, "checked": how})


def _outline(leaf: Leaf) -> Leaf:
    """The leaf without its values. A tensor scale stays, as the plan compares those."""
    if not isinstance(leaf, Compressed):
        return leaf.to("meta")
    blank = leaf.moved("meta")
    blank.grid.update({key: part for key, part in leaf.grid.items() if key == "tensor_scale"})
    return blank


def _write_config(plan: FolderPlan, model: Any, draft: Path) -> None:
    config = copy.deepcopy(plan.model.config)
    if plan.quantization_config:
        config.quantization_config = plan.quantization_config
    if model._auto_class is not None:  # a class of the user's own, whose code goes with it
        modules = import_optional("transformers.dynamic_module_utils", "transformers")
        modules.custom_object_save(model, draft, config=config)
    config.save_pretrained(draft)
    if model.can_generate():
        model.generation_config.save_pretrained(draft)


def _processor_files(source: PathLike, with_tokenizer: bool) -> dict[str, Path]:
    """By name, the files of the processor that a folder, or the hub's cache of a model, has."""
    home = Path(source)
    if source and not home.is_dir():
        hub = import_optional("huggingface_hub", "transformers")
        with contextlib.suppress(ValueError):  # it is no name of the hub's
            cached = hub.try_to_load_from_cache(str(source), "config.json")
            home = Path(cached).parent if isinstance(cached, str) else home
    if not source or not any(any(home.glob(pattern)) for pattern in PROCESSOR_FILES):
        return {}
    templates = [pattern for pattern in _TOKENIZER_FILES if "chat_template" in pattern]
    others = (*_TOKENIZER_FILES, *_VOCABULARY_FILES) if with_tokenizer else templates
    files = (file for pattern in (*PROCESSOR_FILES, *others) for file in home.glob(pattern))
    return {file.relative_to(home).as_posix(): file for file in files}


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


def _folder_kind(
    folder: Path, tokenizer: Any, recipe: str | None, copied: Iterable[str] = ()
) -> outputs.FolderKind:
    unlisted = _is_export_without_manifest(folder)

    def recognises(file: Path) -> bool:
        if file.name == RECIPE and outputs.is_signed(file):  # `Recipe.save` wrote it
            return recipe is not None
        return unlisted and _came_with_weights(file, folder, recipe)

    # Files of the user's own stay in place of those that only come along with the model.
    replaced = () if tokenizer is None else _TOKENIZER_FILES
    defaults = [_GENERATION, *(name for name in copied if name not in replaced)]
    patterns = (*_MODEL_FILES, *defaults, *replaced)
    return outputs.FolderKind(patterns, _ENTRY_POINTS, recognises, _MODEL_FILES, defaults)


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
        return (
            set(found) == _FIRST_RELEASE_KEYS
            and found["quant_method"] == "compressed-tensors"
            and not (folder / outputs.MANIFEST).exists()
        )
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return False
