"""Cutting a batch into micro-batches, and joining what they return."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from sparsefn.base import trees
from sparsefn.base.trees import Tree

Batch = tuple[Any, ...]


def whole_arguments(batch: Batch, shared: Collection[int]) -> set[int]:
    """The positions of the arguments that are not split: `shared`, and dicts of BatchNorm buffers."""
    norms = (
        at
        for at, argument in enumerate(batch)
        if isinstance(argument, Mapping)
        and any(str(key).endswith("running_mean") for key in argument)
    )
    return {*(at % len(batch) for at in shared), *norms}


def split(batch: Batch, parts: int, whole: set[int]) -> list[tuple[Batch, int]]:
    """Splits `batch` into at most `parts` pairs of a micro-batch and its number of rows.

    Scalars, and the arguments at the positions in `whole`, go to every micro-batch unchanged.
    """
    cuttable = {f"batch[{at}]": argument for at, argument in enumerate(batch) if at not in whole}
    lengths = {name: len(leaf) for name, leaf in trees.tensors(cuttable).items() if leaf.ndim}
    if len(set(lengths.values())) != 1:
        raise ValueError(
            f"accumulate cuts every tensor of the batch along its first axis, but their lengths are "
            f"{lengths}. Give the positions of arguments that must stay whole: shared=(0,)."
        )
    (rows,) = set(lengths.values())
    parts = min(parts, rows)
    cuts = [slice(rows * part // parts, rows * (part + 1) // parts) for part in range(parts)]
    return [
        (
            tuple(
                arg if at in whole else _slice_rows(arg, cut, rows) for at, arg in enumerate(batch)
            ),
            cut.stop - cut.start,
        )
        for cut in cuts
    ]


def carry(batch: Batch, out: Tree, whole: set[int]) -> Batch:
    """`batch` with its buffers replaced by those that the last micro-batch returned."""
    return tuple(
        (_find_buffers(arg, out) or arg) if at in whole else arg for at, arg in enumerate(batch)
    )


def join(outs: list[Tree], rows: list[int], batch: Batch, whole: set[int]) -> Tree:
    """Combines the outputs of the micro-batches into that of the whole batch.

    Float scalars are averaged, weighted by `rows`. Other scalars are added, and tensors with axes are
    concatenated. Buffers and values that are not tensors come from the last micro-batch.
    """
    buffers = {
        leaf for at in whole for leaf in trees.tensors(_find_buffers(batch[at], outs[-1])).values()
    }
    leaves = [trees.tensors(out) for out in outs]

    def joined(name: str, last: Any) -> Any:
        if not isinstance(last, Tensor) or last in buffers:
            return last
        parts = [found[name] for found in leaves]
        if last.ndim:
            return torch.cat(parts)
        if last.is_floating_point():
            return sum(part * (n / sum(rows)) for part, n in zip(parts, rows, strict=True))
        return torch.stack(parts).sum(dtype=last.dtype)

    return trees.map_named(joined, outs[-1])


def _slice_rows(tree: Tree, cut: slice, rows: int) -> Tree:
    if isinstance(tree, Tensor):
        return tree[cut] if tree.ndim else tree
    if type(tree) is list and len(tree) == rows and not trees.tensors(tree):  # a value for each row
        return tree[cut]
    node = trees.open_node(tree)
    return (
        tree if node is None else node[1]([_slice_rows(child, cut, rows) for _, child in node[0]])
    )


def _find_buffers(buffers: Any, out: Tree) -> Tree:
    """The mapping in `out` that has the keys of `buffers`, if there is one."""
    if isinstance(buffers, Mapping) and isinstance(out, Mapping) and out.keys() == buffers.keys():
        return out
    children, _ = trees.open_node(out) or ([], None)
    return next(filter(None, (_find_buffers(buffers, child) for _, child in children)), None)
