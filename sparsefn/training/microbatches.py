"""Cutting a batch into micro-batches, and joining what they return."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sparsefn.core import trees
from sparsefn.core.trees import Tree

Batch = tuple[Any, ...]


def split(batch: Batch, parts: int) -> list[tuple[Batch, int]]:
    """At most `parts` micro-batches, each with its number of rows.

    An argument is cut along its first axis if all its tensors have as many rows as the batch.
    Others, such as buffers and scalars, go to every micro-batch whole.
    """
    lengths = [_rows(argument) for argument in batch]
    plain = [n for n, argument in zip(lengths, batch, strict=True) if isinstance(argument, Tensor)]
    rows = next((n for n in plain + lengths if n), None)
    if rows is None:
        raise ValueError("accumulate cuts the batch along its first axis, but no argument has one")
    parts = min(parts, rows)
    pieces = []
    for part in range(parts):
        cut = slice(rows * part // parts, rows * (part + 1) // parts)
        piece = tuple(
            trees.map_tensors(lambda leaf, cut=cut: leaf[cut], argument) if n == rows else argument  # type: ignore[misc]
            for n, argument in zip(lengths, batch, strict=True)
        )
        pieces.append((piece, cut.stop - cut.start))
    return pieces


def carry(batch: Batch, out: Tree) -> Batch:
    """`batch` with its buffers replaced by those that the last micro-batch returned."""
    return tuple(
        (_returned(argument, out) or argument) if _is_buffers(argument) else argument
        for argument in batch
    )


def join(outs: list[Tree], rows: list[int], batch: Batch) -> Tree:
    """Float scalars are averaged, integer scalars added, rows joined, and buffers are the last."""
    returned = [_returned(argument, outs[-1]) for argument in batch if _is_buffers(argument)]
    buffers = {leaf for found in returned for leaf in trees.tensors(found).values()}
    leaves = [trees.tensors(out) for out in outs]

    def joined(name: str, last: Any) -> Any:
        if not isinstance(last, Tensor) or last in buffers:
            return last
        parts = [found[name] for found in leaves]
        if last.ndim == 0 and last.is_floating_point():
            return sum(part * (n / sum(rows)) for part, n in zip(parts, rows, strict=True))
        if last.ndim == 0:
            return torch.stack(parts).sum()
        return torch.cat(parts) if [len(part) for part in parts] == rows else last

    return trees.map_named(joined, outs[-1])


def _rows(argument: Any) -> int | None:
    lengths = {len(leaf) if leaf.ndim else None for leaf in trees.tensors(argument).values()}
    return lengths.pop() if len(lengths) == 1 else None


def _is_buffers(argument: Any) -> bool:
    return isinstance(argument, Mapping) and bool(argument) and _rows(argument) is None


def _returned(buffers: Mapping[str, Any], out: Tree) -> Tree:
    """The mapping in `out` that has the keys of `buffers`, if there is one."""
    if isinstance(out, Mapping) and out.keys() == buffers.keys():
        return out
    children, _ = trees.open_node(out) or ([], None)
    return next(filter(None, (_returned(buffers, child) for _, child in children)), None)
