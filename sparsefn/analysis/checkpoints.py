"""Sparsity, bits and bytes of any safetensors or GGUF checkpoint, with no model."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsefn.analysis.sizes import Row, size_row, size_summary, visible
from sparsefn.base.layout import Layout
from sparsefn.base.progress import progress
from sparsefn.base.table import Table
from sparsefn.base.trees import named
from sparsefn.formats.compressed import Compressed
from sparsefn.formats.packing import unpack
from sparsefn.storage.files import is_ours, load
from sparsefn.storage.gguf.container import is_gguf
from sparsefn.storage.gguf.reading import read_gguf, stored_leaves
from sparsefn.storage.shards import Checkpoint

_PARTS = ("_packed", "_scale", "_zero_point", "_shape", "_global_scale", "_g_idx")


def checkpoint(path: str | os.PathLike[str], *, block: tuple[int, int] = (4, 1)) -> Table:
    """Describes the tensors of a safetensors or GGUF checkpoint, with no model.

    Packed weights that `sf.save` or compressed-tensors wrote are decoded, and get one row each.

    Args:
        path: a safetensors file, a folder of them, or a GGUF file.
        block: the outputs and inputs of a block, for the share of blocks that are all zero.

    Returns:
        A table with each tensor's shape, parameters, format, sparsity, bits and bytes, and the same
        summary as `layers` gives.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     sf.save(f"{folder}/model.safetensors", {"w": torch.eye(4)})
    ...     sf.analysis.checkpoint(f"{folder}/model.safetensors")["w"]["sparsity"]
    0.75
    """
    if is_gguf(path):
        rows = dict(_gguf_rows(Path(path), block))
    elif is_ours(Path(path)):
        leaves = {n: x for n, x in named(load(path)).items() if isinstance(x, Tensor | Compressed)}
        # A tied leaf is stored once, so only its first name gets a row.
        first_name = {id(leaf): name for name, leaf in reversed(leaves.items())}
        rows = {
            n: size_row(x, x.layout if isinstance(x, Compressed) else Layout(), block)
            for n, x in leaves.items()
            if first_name[id(x)] == n
        }
    else:
        rows = dict(_rows(Checkpoint(Path(path)), block))
    return Table(
        {name: visible(row) for name, row in rows.items()}, str(path), size_summary(rows.values())
    )


def _gguf_rows(path: Path, block: tuple[int, int]) -> Iterator[tuple[str, Row]]:
    leaves = read_gguf(path)
    for name, stored in progress(stored_leaves(path).items(), "Reading"):
        leaf = leaves[name]
        row = size_row(leaf, leaf.layout if isinstance(leaf, Compressed) else Layout(), block)
        bits = 8 * stored.nbytes / row["parameters"]
        yield name, row | {"format": stored.type, "bits": bits, "bytes": stored.nbytes}


def _rows(tensors: Mapping[str, Tensor], block: tuple[int, int]) -> Iterator[tuple[str, Row]]:
    weights = {name.removesuffix("_scale") for name in tensors if name.endswith("weight_scale")}
    weights = {name for name in weights if name in tensors or f"{name}_packed" in tensors}
    owners = {name + part: name for name in weights for part in _PARTS}
    for name in progress(list(dict.fromkeys(owners.get(key, key) for key in tensors)), "Reading"):
        if name not in weights:
            yield name, size_row(tensors[name], Layout(), block)
            continue
        parts = {part: tensors[name + part] for part in ("", *_PARTS) if name + part in tensors}
        try:
            levels, format = _levels(parts)
        except (KeyError, RuntimeError, ValueError, ZeroDivisionError) as error:
            raise ValueError(
                f"{name!r} is not packed as compressed-tensors packs it ({error})"
            ) from error
        size, row = sum(part.nbytes for part in parts.values()), size_row(levels, Layout(), block)
        # No mask is stored. Rounding alone seldom leaves half of the weights at zero.
        blocks = row["_blocks"] if row["sparsity"] >= 0.5 else None
        row |= {"format": format, "bytes": size, "bits": 8 * size / levels.numel()}
        yield name, row | {"_blocks": blocks}


def _levels(parts: dict[str, Any]) -> tuple[Tensor, str]:
    """Returns the codes less their zero points, which are zero where the weight is, and the format."""
    zero, scale = parts.get("_zero_point"), parts["_scale"]
    if "" in parts:
        levels, format = parts[""].float(), str(parts[""].dtype).removeprefix("torch.")
    elif parts["_packed"].dtype == torch.uint8:
        return _unpacked(parts["_packed"], 4) & 7, "fp4"
    else:
        outputs, inputs = parts["_shape"].tolist()
        bits = min(8, parts["_packed"].shape[1] * 32 // inputs)
        levels = _unpacked(parts["_packed"], bits)[:, :inputs] - 2.0 ** (bits - 1)
        format = f"int{bits}"
        if zero is not None and zero.dtype == torch.int32:
            zero = _unpacked(zero.T, bits)[:, :outputs].T - 2.0 ** (bits - 1)
    if zero is not None and zero.numel() in (1, scale.numel()):
        zero = zero.float().reshape(scale.shape if scale.ndim == 2 else (-1, 1))
        rows, columns = (
            torch.arange(n) * m // n for n, m in zip(levels.shape, zero.shape, strict=True)
        )
        levels = levels - zero[rows][:, columns]
    return levels, format


def _unpacked(words: Tensor, bits: int) -> Tensor:
    rows = words.contiguous().view(torch.uint8)
    rows = F.pad(rows, (0, -rows.shape[1] % bits))
    return unpack(rows.flatten(), bits, rows.numel() * 8 // bits).view(len(rows), -1)
