"""Many processes: joining what they have computed, and checkpoints of sharded trees."""

from __future__ import annotations

import contextlib
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import hf_storage, state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException

from sparsefn.base import collectives, outputs, trees
from sparsefn.base.outputs import PathLike
from sparsefn.base.sharding import local_shard
from sparsefn.base.trees import Leaves, Tree
from sparsefn.base.validation import describe_mismatch
from sparsefn.core.phases import Seen, merge_across_ranks
from sparsefn.core.transform import Transform
from sparsefn.storage.templates import fitted_template

__all__ = ["all_reduce", "load", "save"]

_LATEST, _VERSION = "latest.json", 2
_SUBFOLDERS = ("sparsefn-first", "sparsefn-second")
_VERSION_1_SUBFOLDERS = ("first", "second")
_SHARDS = "shard-*-model-*-of-*.safetensors"  # as torch names them
_INDEX = outputs.FileKind(
    "the index of a checkpoint that sparsefn wrote",
    lambda path: bool(
        re.match(rb'{"version": \d+, "folder": "[\w-]+", "files"', outputs.head(path))
    ),
)


def all_reduce(
    tx: Transform, grads: Tree, seen: Seen | None = None, group: collectives.ProcessGroup = None
) -> tuple[Tree, Seen | None]:
    """Averages gradients and merges observations over the ranks, for a hand-written step.

    Every rank calls it before `tx.update`, so that masks and scales stay the same on all of them.
    `sf.make_step(..., group=)` and `sf.attach` do this themselves.

    Args:
        tx: the chain, whose links know how to merge what they observe.
        grads: this rank's gradients.
        seen: what this rank's forward pass observed, such as activation ranges, if anything.
        group: the process group. By default all ranks.

    Returns:
        `(grads, seen)`, the same on every rank.

    >>> import torch.distributed as dist
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> sf.distributed.all_reduce(sf.sgd(0.1), {"w": torch.ones(2)})
    ({'w': tensor([1., 1.])}, None)
    >>> dist.destroy_process_group()
    """
    leaves = trees.tensors(grads)
    device = next(iter(leaves.values())).device
    seen = None if seen is None else merge_across_ranks(tx.links, seen, group, device)
    return trees.replace(grads, collectives.all_reduce_mean(leaves, group)), seen


def save(folder: PathLike, tree: Tree, *, overwrite: bool = False) -> None:
    """Writes a checkpoint of a sharded tree, each rank its own shards. Every rank calls it.

    It becomes the folder's checkpoint only once all ranks have finished. Until then the last one
    stays whole. Other files in the folder are left alone.

    Args:
        folder: where to write. All ranks must see the same folder.
        tree: any pytree of tensors, DTensors, strings, numbers and None. A leaf that is no DTensor
            is kept from one rank only.
        overwrite: replace a `latest.json` that is damaged or that sparsefn did not write.

    Raises:
        ValueError: if the folder has another program's `latest.json`.
        OSError: on every rank, if any of them cannot write.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     sf.distributed.save(folder, {"w": torch.ones(2), "epoch": 3})
    """
    folder, leaves = Path(folder), _tensors(tree)
    leads = not dist.is_initialized() or dist.get_rank() == 0
    with _together(folder):
        outputs.check_file(folder / _LATEST, _INDEX, overwrite=overwrite)
        earlier = _subfolder_in_force(folder, overwrite)
        subfolder = next(name for name in _SUBFOLDERS if name != earlier)
        if leads:
            _remove_shards(folder / subfolder)  # what a killed run left
    with _together(folder):
        _write_shards(folder / subfolder, leaves)
    files = _checksums(folder / subfolder)
    with _together(folder):
        if leads:
            index = {
                "version": _VERSION,
                "folder": subfolder,
                "files": files,
                "tensors": _outline(leaves),
                "values": {key: x for key, x in trees.named(tree).items() if key not in leaves},
            }
            with outputs.replacing_file(folder / _LATEST, _INDEX, overwrite=overwrite) as draft:
                draft.write_text(json.dumps(index))
            if earlier:
                _remove_shards(folder / earlier)


def load(folder: PathLike, *, like: Tree) -> Tree:
    """Reads what `sf.distributed.save` wrote, on any number of ranks. Every rank calls it.

    Args:
        folder: the checkpoint's folder.
        like: a tree built as the saved one was. Its names, shapes and dtypes must match.

    Returns:
        The saved values, with the containers, devices and sharding of `like`.

    Raises:
        ValueError: if the checkpoint is damaged or does not match `like`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     sf.distributed.save(folder, {"w": torch.ones(2), "epoch": 3})
    ...     sf.distributed.load(folder, like={"w": torch.zeros(2), "epoch": 0})
    {'w': tensor([1., 1.]), 'epoch': 3}
    """
    latest = _latest(Path(folder))
    home, stored = Path(folder, latest["folder"]), latest["tensors"]
    like = fitted_template(
        like, {n: json.loads(kind.partition(" ")[2]) for n, kind in stored.items()}
    )
    leaves = {key: leaf.detach().clone() for key, leaf in _tensors(like).items()}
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
        state_dict_loader.load(_nonempty(leaves), storage_reader=reader)
    return trees.replace(like, {**leaves, **latest["values"]})


def _write_shards(home: Path, leaves: Leaves) -> None:
    # This writer makes safetensors files, where the default one pickles.
    writer = hf_storage.HuggingFaceStorageWriter(str(home), save_distributed=True)
    try:
        with warnings.catch_warnings(action="ignore"):  # one process is fine
            state_dict_saver.save(_unshared(_nonempty(leaves)), storage_writer=writer)
    except CheckpointException as error:  # its text is every rank's traceback
        cause, _ = next(iter(error.failures.values()))
        raise cause from error


def _remove_shards(home: Path) -> None:
    for shard in home.glob(_SHARDS):
        shard.unlink()
    with contextlib.suppress(OSError):  # it is missing, or holds something of the user's
        home.rmdir()


def _subfolder_in_force(folder: Path, overwrite: bool) -> str | None:
    if outputs.holds_data(folder / _LATEST):
        with contextlib.suppress(ValueError) if overwrite else contextlib.nullcontext():
            return str(_latest(folder)["folder"])
    return None


def _checksums(home: Path) -> dict[str, int]:
    """Each file's CRC-32. The ranks share the reading."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    paths = sorted(home.glob("*.safetensors"))
    own = {path.name: outputs.crc32(path) for path in paths[rank::size]}
    parts = collectives.all_gather_text(json.dumps(own), None) if size > 1 else [json.dumps(own)]
    return {name: crc for part in parts for name, crc in json.loads(part).items()}


def _unshared(leaves: Leaves) -> Leaves:
    """safetensors takes only contiguous tensors that share no memory."""
    owners: dict[int, str] = {}
    return {
        key: leaf
        if leaf.is_contiguous()
        and owners.setdefault(local_shard(leaf).untyped_storage().data_ptr(), key) == key
        else leaf.clone(memory_format=torch.contiguous_format)
        for key, leaf in leaves.items()
    }


def _nonempty(leaves: Leaves) -> Leaves:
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
        whole = latest["folder"] in (*_SUBFOLDERS, *_VERSION_1_SUBFOLDERS) and all(
            isinstance(latest[k], dict) for k in ("files", "tensors", "values")
        )
        newer = latest["version"] > _VERSION
    except (ValueError, LookupError, TypeError, RecursionError):
        whole = newer = False
    if newer or not whole:
        fix = "is from a newer sparsefn. Upgrade it" if newer else "is damaged. Copy it again"
        raise ValueError(f"{folder / _LATEST} {fix}.")
    return latest


@contextlib.contextmanager
def _together(folder: Path) -> Iterator[None]:
    """Waits for all ranks after the block. If one could not write, or refused to, all raise."""
    failure = None
    try:
        with outputs.write_errors(folder):
            yield
    except (OSError, ValueError) as error:
        failure = error
    message = str(failure or "")
    messages = collectives.all_gather_text(message, None) if dist.is_initialized() else []
    if failure is not None:
        raise failure
    if any(messages):
        raise OSError(next(filter(None, messages)))
