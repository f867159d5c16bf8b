"""Reading and writing files: safetensors, with a version and a checksum, replaced atomically."""

from __future__ import annotations

import contextlib
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from sparsefn.base import trees
from sparsefn.base.donated import require_not_donated
from sparsefn.base.outputs import FileKind, PathLike, check_file, head, replacing_file
from sparsefn.base.progress import progress
from sparsefn.base.sharding import shard_like
from sparsefn.base.trees import Leaves, Tree
from sparsefn.base.validation import describe_mismatch
from sparsefn.formats.compressed import Compressed, recipe_of
from sparsefn.storage.compressed_tensors import CONFIG, LazyLeaves, read_folder
from sparsefn.storage.decoding import decode
from sparsefn.storage.encoding import encode
from sparsefn.storage.gguf.container import is_gguf
from sparsefn.storage.gguf.reading import read_gguf
from sparsefn.storage.migration import from_version_1
from sparsefn.storage.shards import INDEX, open_safetensors
from sparsefn.storage.templates import fitted_template

VERSION = 3
SAVED_TREE = FileKind(
    "a file that sf.save wrote",
    # From its first bytes alone, so that a truncated checkpoint can be saved over.
    lambda path: head(path)[8:].startswith(b'{"__metadata__":{"sparsefn":'),
    (".safetensors",),
)
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError)


def save(path: PathLike, tree: Tree, *, overwrite: bool = False) -> None:
    """Writes a pytree to one safetensors file, with a checksum and no pickle.

    Compressed leaves are packed, tied tensors are stored once, and equal trees give equal bytes.
    If writing fails or the process dies, an earlier file at `path` stays whole.

    Args:
        path: the file to write. Missing folders are created.
        tree: any pytree of tensors, compressed leaves, strings, numbers and None, such as the
            result of `sf.finalize` or the parameters and state of a training run.
        overwrite: replace a file that `sf.save` did not write.

    Raises:
        ValueError: if `path` holds something else, or its suffix names another format.
        OSError: if the file cannot be written.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     sf.save(f"{folder}/run.safetensors", {"w": torch.ones(2), "epoch": 3})
    ...     sf.load(f"{folder}/run.safetensors")
    {'w': tensor([1., 1.]), 'epoch': 3}
    """
    check_file(path, SAVED_TREE, overwrite=overwrite)
    outline, stored = encode(tree)  # first, as it refuses a tree that contains itself
    require_not_donated(tree)
    header = {"version": VERSION, "tree": outline}
    if recipe := recipe_of(tree):
        header["recipe"] = recipe
        header["recipe_crc32"] = _recipe_checksum(header)
    header["crc32"] = _checksum(header, stored)
    with replacing_file(path, SAVED_TREE, overwrite=overwrite) as draft:
        # One metadata entry: safetensors writes several in random order.
        save_file(stored, draft, {"sparsefn": _compact(header)})


def load(path: PathLike, *, like: Tree = None) -> Tree:
    """Reads what `sf.save` wrote, in any version of the format, and checks its checksum.

    It also reads a folder of transformers, in float or in the compressed-tensors format, whichever tool
    wrote it. That gives a dict under the model's own parameter names, with the codes and scales of
    each quantized weight in an `sf.Compressed` leaf. So does a GGUF file. Its tensors keep llama.cpp's
    names only if `sf.export.gguf` neither wrote it nor knows its architecture, and `like` is not given.

    Args:
        path: a file from `sf.save`, a folder from `sf.oneshot_checkpoint`, a model's folder, or a
            GGUF file.
        like: a tree built as the saved one was. Its names, shapes and dtypes must match the file's.
            The result takes its containers (named tuples, dataclasses), devices and sharding.

    Returns:
        The tree. Without `like`, tensors are on the CPU and records come back as dicts.

    Raises:
        ValueError: if the file is damaged, foreign or of a newer version, or does not match `like`.

    >>> import tempfile
    >>> tx, params = sf.prune("w", 0.5), {"w": torch.randn(4, 4)}
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     sf.save(f"{folder}/run.safetensors", (params, tx.init(params)))
    ...     params, state = sf.load(f"{folder}/run.safetensors", like=(params, tx.init(params)))
    """
    if Path(path).is_dir():
        tree = _read_folder(Path(path))
    elif is_gguf(path):
        tree = _all_of(read_gguf(path, None if like is None else trees.named(like)))
    else:
        tree = _read(path)
    return tree if like is None else _shaped_like(like, tree, path)


def is_ours(path: Path) -> bool:
    """Whether `load` is the function to read it with."""
    if path.is_dir():
        return (path / INDEX).exists()
    path.open("rb").close()
    with _as_damage(path), open_safetensors(path) as file:
        return "sparsefn" in (file.metadata() or {})


def recipe_in(path: Path) -> str:
    """The text of the recipe that made a file, with none of its tensors read."""
    with _as_damage(path), open_safetensors(path) as file:
        header = json.loads((file.metadata() or {}).get("sparsefn", "{}"))
        recipe = header.get("recipe")
        if _recipe_checksum(header) != header.get("recipe_crc32"):
            raise ValueError("the checksum of its recipe does not match")
    if not isinstance(recipe, str):
        raise ValueError(f"{path} was not made by a recipe, so it holds none")
    return recipe


def _all_of(leaves: LazyLeaves) -> Tree:
    return {name: leaves[name] for name in progress(leaves, "Reading")}


def _read_folder(folder: Path) -> Tree:
    if not (folder / INDEX).exists():
        if (folder / CONFIG).is_file():
            return _all_of(read_folder(folder))
        raise IsADirectoryError(
            f"{folder} is a folder with no {INDEX} and no {CONFIG}. Name a file in it, or if "
            "sf.oneshot_checkpoint was interrupted, call that again."
        )
    index, found = _read(folder / INDEX), {}
    with _as_damage(folder):
        for shard in dict.fromkeys(Path(name).name for name in index["shards"]):
            found.update(_read(folder / shard))
        return {name: found[name] for name in index["order"]}


def _read(path: PathLike) -> Tree:
    Path(path).open("rb").close()  # a missing file gets Python's own error
    try:
        with open_safetensors(path) as file:
            text = (file.metadata() or {}).get("sparsefn")
            if text is None:
                raise ValueError(
                    f"{path} is a safetensors file, but sf.save did not write it. "
                    "Read it with safetensors.torch.load_file."
                )
            stored = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, RuntimeError) as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a safetensors file ({error}). Copy it again, or "
            "use an earlier one. sf.load reads only what sf.save wrote, and never a pickle."
        ) from error
    with _as_damage(path):
        header = json.loads(text)
        newer = header["version"] > VERSION
    if newer:
        raise ValueError(
            f"{path} has format version {header['version']}, which is newer than this sparsefn "
            f"reads (version {VERSION}). Upgrade sparsefn."
        )
    with _as_damage(path):
        if header["version"] < 1 or _checksum(header, stored) != header["crc32"]:
            raise ValueError("its checksum does not match")
        tree = decode(header["tree"], stored, header.get("recipe"))
        return from_version_1(tree) if header["version"] == 1 else tree


@contextlib.contextmanager
def _as_damage(path: object) -> Iterator[None]:
    try:
        yield
    except (*_MALFORMED, SafetensorError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"{path} is damaged: {cause}. Copy it again, or use an earlier one."
        ) from error


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _recipe_checksum(header: dict[str, Any]) -> str | None:
    """The recipe has one of its own as well, so that it can be checked with no tensor read."""
    if "recipe" not in header or header["version"] < 3:
        return None
    return f"{zlib.crc32(_compact(header['recipe']).encode()):08x}"


def _checksum(header: dict[str, Any], stored: Leaves) -> str:
    # Since version 3 it covers the version too, so a file that claims an earlier one fails it.
    whole = {key: value for key, value in header.items() if key != "crc32"}
    crc = zlib.crc32(_compact(whole if header["version"] >= 3 else header["tree"]).encode())
    for key in sorted(stored):
        tensor = stored[key]
        sizes = ",".join(map(str, tensor.shape))
        crc = zlib.crc32(f"{key}|{tensor.dtype}|{sizes}".encode(), crc)
        if tensor.numel():
            raw = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
            crc = zlib.crc32(raw.numpy().data, crc)
    return f"{crc:08x}"


def _shaped_like(like: Tree, tree: Tree, path: object) -> Tree:
    found = trees.named(tree)
    like = fitted_template(like, {n: x.shape for n, x in found.items() if isinstance(x, Tensor)})

    def refuse(problem: str) -> ValueError:
        return ValueError(
            f"{path} is from another model or chain than like=: it {problem}. "
            "Build like= as the saved tree was built, or leave it out."
        )

    def adopt(name: str, wanted: Any) -> Any:
        leaf = found[name]
        if _kind(leaf) != _kind(wanted):
            raise refuse(f"has {name!r} as {_kind(leaf)} where {_kind(wanted)} is expected")
        if not isinstance(leaf, Tensor) or wanted.is_meta:
            return leaf
        return shard_like(leaf.to(wanted.device), wanted)

    if problem := describe_mismatch(found, trees.named(like)):
        raise refuse(problem)
    return trees.map_named(adopt, like)


def _kind(leaf: Any) -> str:
    return str(leaf.dtype) if isinstance(leaf, (Tensor, Compressed)) else "a plain value"
