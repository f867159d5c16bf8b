"""Writing the weight files of a folder, with one of them in memory at a time."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from sparsefn.base.optional_imports import import_optional
from sparsefn.base.progress import progress
from sparsefn.base.trees import Leaves
from sparsefn.export.huggingface.plan import FolderPlan, Leaf


def published_tensors(plan: FolderPlan, leaves: Mapping[str, Leaf]) -> Iterator[tuple[str, Tensor]]:
    """Each tensor of the files. A leaf is read once, and kept only if it is joined with others."""
    joined: Leaves = {}
    unsaved = getattr(plan.model, "_keys_to_ignore_on_save", None) or ()
    for name in progress([name for name in leaves if name not in unsaved], "Writing"):
        leaf = leaves[name]
        if (found := plan.tensors(name, leaf)) is None:
            joined[name] = (leaf if isinstance(leaf, Tensor) else leaf.dense()).cpu()
        else:
            yield from found.items()
    yield from plan.names.converted(joined).items()


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, size: int | str) -> None:
    """Writes files of at most `size` bytes, with an index if there are several."""
    limit = import_optional("transformers.utils.hub", "transformers").convert_file_size_to_int(size)
    shard: Leaves = {}
    storages: set[int] = set()
    keys: list[list[str]] = []
    total = filled = 0

    def close() -> None:
        save_file(shard, folder / f"{len(keys)}.part", {"format": "pt"})
        keys.append(list(shard))
        shard.clear()
        storages.clear()

    for key, tensor in tensors:
        if shard and filled + tensor.nbytes > limit:
            close()
            filled = 0
        tensor = tensor.detach().contiguous()
        is_shared = tensor.untyped_storage().data_ptr() in storages  # which safetensors refuses
        shard[key] = tensor.clone() if is_shared else tensor
        storages.add(tensor.untyped_storage().data_ptr())
        total, filled = total + tensor.nbytes, filled + tensor.nbytes
    close()
    files = [f"model-{at:05}-of-{len(keys):05}.safetensors" for at in range(1, len(keys) + 1)]
    for at, file in enumerate(files):
        (folder / f"{at}.part").rename(folder / (file if keys[1:] else "model.safetensors"))
    if keys[1:]:
        places = {key: file for file, own in zip(files, keys, strict=True) for key in own}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        text = json.dumps(index, indent=2, sort_keys=True)
        (folder / "model.safetensors.index.json").write_text(text + "\n", "utf-8")
