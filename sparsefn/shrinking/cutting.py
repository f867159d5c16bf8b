"""Cutting channels out of a model's tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from sparsefn.base.trees import Leaves
from sparsefn.models import huggingface
from sparsefn.models import state as model_state
from sparsefn.pruning.channels import Coupled
from sparsefn.shrinking.resize import resize

M = TypeVar("M", bound=nn.Module)
_ALIGNED = 8  # values in 16 bytes, at 16 bits each


def cut_channels(model: M, leaves: Leaves, kept: Mapping[Coupled, Tensor]) -> M:
    """A copy of `model` on copies of `leaves`, with only the `kept` units of each group."""
    flags: dict[tuple[str, int], Tensor] = {}
    for group, units in kept.items():
        for cut in group.cuts:
            flags[cut.leaf, cut.axis] = cut.along(units, True) & flags.get(
                (cut.leaf, cut.axis), True
            )
    smaller = dict(leaves)
    # Rows go first, because they are cheaper to select.
    for (name, axis), along in sorted(flags.items(), key=lambda item: item[0][1]):
        smaller[name] = _index_select(
            smaller[name], axis, along.nonzero()[:, 0].to(leaves[name].device)
        )
    for name in {cut.leaf for group in kept for cut in group.cuts if cut.role == "gain"}:
        smaller[name] = smaller[name] * (leaves[name].numel() / smaller[name].numel())
    narrow = model_state.copy_with(
        model, {n: x.clone() if x is leaves[n] else x for n, x in smaller.items()}
    )
    resize(model, narrow, kept)
    return narrow


def runnable(model: nn.Module, group: Coupled, kept: Tensor) -> Tensor:
    """`kept`, and as many pruned units as the model needs in order to run.

    torch has no layer of width zero, and its kernel for stacks of experts takes only aligned rows.
    """
    kept = kept.clone()
    for cut in group.cuts:
        if not kept[own := cut.units[cut.units >= 0]].any():
            kept[own[0]] = True
    stacks = (cut.leaf.rpartition(".")[0] for cut in group.cuts if len(cut.shape) == 3)
    if any(huggingface.is_experts(model.get_submodule(path)) for path in stacks):
        kept[(~kept).nonzero()[: -int(kept.sum()) % _ALIGNED, 0]] = True
    return kept


def _index_select(leaf: Tensor, axis: int, index: Tensor) -> Tensor:
    if axis != 1 or leaf.ndim < 3:
        return leaf.index_select(axis, index)
    # torch is slow to gather short runs, and fast along the last axis of a matrix.
    run = leaf[0, 0].numel()
    columns = (index[:, None] * run + torch.arange(run, device=index.device)).flatten()
    return leaf.flatten(1).index_select(1, columns).view(len(leaf), -1, *leaf.shape[2:])
