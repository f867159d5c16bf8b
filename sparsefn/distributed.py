"""Many processes: joining what they have computed, and checkpoints of sharded trees."""

from __future__ import annotations

import json
import os
import shutil
import warnings
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import hf_storage, state_dict_loader, state_dict_saver

from sparsefn.base import collectives, trees
from sparsefn.base.outputs import replacing_file
from sparsefn.base.sharding import local_shard
from sparsefn.base.trees import Leaves, Tree
from sparsefn.base.validation import describe_mismatch
from sparsefn.core.phases import Seen, merge_across_ranks
from sparsefn.core.transform import Transform

__all__ = ["all_reduce", "load", "save"]

_LATEST, _VERSION = "latest.json", 1


def all_reduce(
    tx: Transform, grads: Tree, seen: Seen | None = None, group: collectives.ProcessGroup = None
) -> tuple[Tree, Seen | None]:
    """For a hand-written step: the mean of the ranks' gradients, and all that they have observed."""
    leaves = trees.tensors(grads)
    device = next(iter(leaves.values())).device
    seen = None if seen is None else merge_across_ranks(tx.links, seen, group, device)
    return trees.replace(grads, collectives.all_reduce_mean(leaves, group)), seen


def save(folder: str | os.PathLike[str], tree: Tree) -> None:
    """Write a tree of tensors and DTensors, each rank its own shards. Every rank calls it.

    It becomes the folder's checkpoint only once all have finished. Until then the last one stays whole.
    """
    folder, leaves = Path(folder), _tensors(tree)
    earlier = _latest(folder)["folder"] if (folder / _LATEST).exists() else None
    name = "second" if earlier == "first" else "first"
    leads = not dist.is_initialized() or dist.get_rank() == 0
    if leads:
        shutil.rmtree(folder / name, ignore_errors=True)  # what a killed run left
    _meet()
    # This writer makes safetensors files, where the default one pickles.
    writer = hf_storage.HuggingFaceStorageWriter(str(folder / name), save_distributed=True)
    with warnings.catch_warnings(action="ignore"):  # one process is fine
        state_dict_saver.save(_apart(_filled(leaves)), storage_writer=writer)
    files = _checksums(folder / name)
    if leads:
        index = {
            "version": _VERSION,
            "folder": name,
            "files": files,
            "tensors": _outline(leaves),
            "values": {key: leaf for key, leaf in trees.named(tree).items() if key not in leaves},
        }
        with replacing_file(folder / _LATEST) as draft:
            draft.write_text(json.dumps(index))
        if earlier:
            shutil.rmtree(folder / earlier, ignore_errors=True)
    _meet()


def load(folder: str | os.PathLike[str], *, like: Tree) -> Tree:
    """Read what `save` wrote, on any number of ranks, sharded as `like` is. Every rank calls it."""
    latest = _latest(Path(folder))
    leaves = {key: leaf.detach().clone() for key, leaf in _tensors(like).items()}
    home, stored = Path(folder, latest["folder"]), latest["tensors"]
    problem = describe_mismatch({**stored, **latest["values"]}, dict.fromkeys(trees.named(like)))
    for key, kind in _outline(leaves).items():
        if not problem and stored.get(key) != kind:
            problem = f"has {key!r} as {stored.get(key, 'a value')}, not {kind}"
    if problem:
        raise ValueError(
            f"{folder} is from another model or chain than like=: it {problem}. Build like= as it was built."
        )
    found, wanted = _checksums(home), latest["files"]
    if damaged := [name for name in {**wanted, **found} if found.get(name) != wanted.get(name)]:
        raise ValueError(
            f"{home / damaged[0]} is missing, truncated or damaged. Copy the whole folder again."
        )
    reader = hf_storage.HuggingFaceStorageReader(str(home))
    with warnings.catch_warnings(action="ignore"):
        state_dict_loader.load(_filled(leaves), storage_reader=reader)
    return trees.replace(like, {**leaves, **latest["values"]})


def _checksums(home: Path) -> dict[str, int]:
    """Each file's CRC-32. The ranks share the reading."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    own = {}
    for path in sorted(home.glob("*.safetensors"))[rank::size]:
        with path.open("rb") as file:
            own[path.name] = 0
            while piece := file.read(2**24):
                own[path.name] = zlib.crc32(piece, own[path.name])
    parts = collectives.all_gather_text(json.dumps(own), None) if size > 1 else [json.dumps(own)]
    return {name: crc for part in parts for name, crc in json.loads(part).items()}


def _apart(leaves: Leaves) -> Leaves:
    """safetensors takes only contiguous tensors that share no memory."""
    owners: dict[int, str] = {}
    return {
        key: leaf
        if leaf.is_contiguous()
        and owners.setdefault(local_shard(leaf).untyped_storage().data_ptr(), key) == key
        else leaf.clone(memory_format=torch.contiguous_format)
        for key, leaf in leaves.items()
    }


def _filled(leaves: Leaves) -> Leaves:
    return {key: leaf for key, leaf in leaves.items() if leaf.numel()}


def _tensors(tree: Tree) -> Leaves:
    leaves = trees.tensors(tree)
    for name, leaf in trees.named(tree).items():
        if name not in leaves and not isinstance(leaf, str | int | float | None):
            raise TypeError(
                f"{name!r} is a {type(leaf).__name__}. Save tensors, strings, numbers and None."
            )
    return leaves


def _outline(leaves: Leaves) -> dict[str, str]:
    return {name: f"{leaf.dtype} {list(leaf.shape)}" for name, leaf in leaves.items()}


def _latest(folder: Path) -> dict[str, Any]:
    try:
        latest: dict[str, Any] = json.loads((folder / _LATEST).read_bytes())
        whole = latest["folder"] in ("first", "second") and all(
            isinstance(latest[k], dict) for k in ("files", "tensors", "values")
        )
        newer = latest["version"] > _VERSION
    except (ValueError, LookupError, TypeError, RecursionError):
        whole = newer = False
    if newer or not whole:
        fix = "is from a newer sparsefn. Upgrade it" if newer else "is damaged. Copy it again"
        raise ValueError(f"{folder / _LATEST} {fix}.")
    return latest


def _meet() -> None:
    if dist.is_initialized():
        dist.barrier()
