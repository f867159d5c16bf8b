"""Checking a folder before it takes its name: by running it, or tensor by tensor."""

from __future__ import annotations

import contextlib
import importlib.util
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sparsefn.base.memory import free_bytes
from sparsefn.base.optional_imports import import_optional
from sparsefn.base.progress import progress, spinner
from sparsefn.base.trees import Leaves, map_tensors, tensors
from sparsefn.base.validation import format_names
from sparsefn.export.huggingface.plan import FolderPlan, Leaf
from sparsefn.export.verify import Reference
from sparsefn.formats.compressed import Compressed
from sparsefn.models import huggingface, language_model
from sparsefn.models.batches import Call
from sparsefn.models.pretrained import missing_tensors
from sparsefn.storage.compressed_tensors import read_folder

_COPIES = 2  # of the float model, which a check by running adds at its peak
_FIX = "Nothing was written. Leave the layers to blame in float, or use sf.export.scheme"
_MOST_COLUMNS = 4096  # of an output: a sample of a vocabulary tells as much as all of it
_ROUNDING = 0.02  # of a weight's norm: the loader decodes in half precision


def can_run(model: Any, plan: FolderPlan) -> bool:
    """Whether there is a loader, and room for it beside `model`."""
    has_loader = not plan.quantization_config or importlib.util.find_spec("compressed_tensors")
    return bool(has_loader) and has_room_to_run(model)


def has_room_to_run(model: Any) -> bool:
    """Whether `model` has its weights, and the copies of them that a check makes fit in memory."""
    leaves = list(model.parameters())
    # With several ranks, a loader or a sharded model would wait for the others.
    if dist.is_initialized() or any(leaf.is_meta for leaf in leaves):
        return False
    needed = _COPIES * sum(leaf.nbytes for leaf in leaves)
    return all(needed < free_bytes(one) for one in {leaves[0].device, torch.device("cpu")})


def check_tensors(plan: FolderPlan, folder: Path, leaves: Mapping[str, Leaf]) -> None:
    """Reads each leaf back from the files, and raises unless it decodes to what was given."""
    found = read_folder(folder, plan.model)
    for name in progress([name for name in leaves if name in found], "Checking tensors"):
        _require_same(name, found[name], leaves[name], "the files")


def check_by_running(
    plan: FolderPlan, folder: Path, model: Any, leaves: Mapping[str, Leaf], calls: Sequence[Call]
) -> None:
    """Loads the folder with transformers, and raises unless it has the leaves and computes as they do."""
    with spinner("Loading the folder to check it"):
        # The reference first, so that its decoded weights are gone before the loader makes its own.
        references = [_reference(plan, model, leaves, call) for call in calls[:1]]
        loaded = _loaded(plan, folder, type(model))
        for name, weight in loaded.named_parameters():
            if name in leaves:
                _require_same(name, weight.detach(), leaves[name], "transformers")
        if not calls:
            return
        attention = language_model.cached_attention(loaded).values()
        if "kv_cache_scheme" in plan.quantization_config:
            outputs = first_outputs(loaded, calls[:1], loaded)
            if not all(x.isfinite().all() for x in outputs.values()):
                raise ValueError("the folder's outputs are not finite. Leave kv_cache out.")
            for layer in attention:  # `sf.apply` has no cache, so the bound is for the rest
                layer.quantization_enabled = False  # type: ignore[assignment]
        if references[0].excess(first_outputs(loaded, calls[:1], loaded)) > 1:
            # On few tokens, one that a router sends elsewhere outweighs all rounding.
            reference = _reference(plan, model, leaves, *calls)
            reference.require(first_outputs(loaded, calls, loaded), "the folder", _FIX)


def made_up_calls(model: Any, count: int = 8, length: int = 64) -> list[Call]:
    """Calls on random tokens, or none if the model takes something else."""
    embedding = language_model.embedding_layer(model)
    if embedding is None or getattr(model, "main_input_name", None) != "input_ids":
        return []
    config = model.config.get_text_config()
    settings = {**vars(model.config), **vars(config)}
    marks = [x for key, x in settings.items() if "token" in key and type(x) is int]
    words = torch.arange(embedding.num_embeddings)
    ordinary = words[~torch.isin(words, torch.tensor(marks, dtype=words.dtype))]
    words = ordinary[: max(1, len(ordinary) * 9 // 10)]  # special and unused tokens come last
    longest = getattr(config, "max_position_embeddings", None) or 0
    length = min(length, max(1, longest - 2)) if longest > 0 else length
    generator = torch.Generator().manual_seed(0)
    ids = words[torch.randint(len(words), (count, 1, length), generator=generator)]
    if type(first := settings.get("bos_token_id")) is int and 0 <= first < embedding.num_embeddings:
        ids[:, :, 0] = first
    keys = ["input_ids", *(["decoder_input_ids"] if huggingface.is_encoder_decoder(model) else [])]
    return [((), dict.fromkeys(keys, row)) for row in ids]


def _reference(plan: FolderPlan, model: Any, leaves: Mapping[str, Leaf], *calls: Call) -> Reference:
    exact, applied = Reference.of(model, dict(leaves), lambda run: first_outputs(run, calls, model))
    dtype = plan.model.dtype  # the loader's, which sets how exact it can be
    return Reference(
        exact, {n: x.to(dtype) if x.is_floating_point() else x for n, x in applied.items()}
    )


def first_outputs(run: Callable[..., Any], calls: Sequence[Call], model: Any) -> Leaves:
    """The first output of each call, joined by rows."""
    found = []
    for call in calls:
        args, kwargs = map_tensors(lambda x: _placed(x, model), call)
        with torch.no_grad():
            out = tensors(run(*args, **huggingface.without_cache(model, kwargs)))
        name, first = next((n, x) for n, x in out.items() if x.ndim)
        rows = first.reshape(-1, first.shape[-1])
        found.append(rows[:, :: -(-rows.shape[1] // _MOST_COLUMNS)].to("cpu", copy=True))
    alike = [rows for rows in found if rows.shape[1] == found[0].shape[1]]
    return {name: torch.cat(alike)}


def _placed(leaf: Tensor, model: Any) -> Tensor:
    return leaf.to(model.device, model.dtype if leaf.is_floating_point() else None)


def _loaded(plan: FolderPlan, folder: Path, kind: Any) -> Any:
    with _quietly(), torch.random.fork_rng([]):
        try:
            loaded, report = kind.from_pretrained(folder, output_loading_info=True)
            compressor = getattr(getattr(loaded, "hf_quantizer", None), "compressor", None)
            if hasattr(loaded, "ct_decompress_hook") and compressor is not None:
                compressor.decompress_model(loaded)
        except (ValueError, RuntimeError, AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"transformers cannot load the folder: {error}. {_FIX}.") from error
    # Only a server rounds the inputs of experts.
    spare = [key for key in report["unexpected_keys"] if not _is_for_server(key)]
    missing = missing_tensors(plan.model, report)
    for cause, keys in (("misses", missing), ("has no use for", spare)):
        if keys:
            raise ValueError(f"transformers {cause} {format_names(sorted(keys))}. {_FIX}.")
    return loaded


def _is_for_server(key: str) -> bool:
    return key.endswith(
        ("input_scale", "input_global_scale", "input_zero_point", "k_scale", "v_scale")
    )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hides the loaders' progress bars and their report, which `_loaded` reads itself."""
    logging = import_optional("transformers", "transformers").logging
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.set_verbosity(level)


def _require_same(name: str, found: Leaf, given: Leaf, reader: str) -> None:
    ours, theirs = (x.dense() if isinstance(x, Compressed) else x for x in (given, found))
    if ours.shape == theirs.shape:
        ours, theirs = ours.cpu().flatten(), theirs.flatten()
        if torch.equal(ours.to(theirs.dtype), theirs):
            return
        error = size = 0.0
        for one, other in zip(ours.split(2**20), theirs.split(2**20), strict=True):
            error += float((one.float() - other.float()).square().sum())
            size += float(one.float().square().sum())
        if error <= _ROUNDING**2 * size:
            return
    raise ValueError(f"{name!r} does not come back from {reader} as it was written. {_FIX}.")
