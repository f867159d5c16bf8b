"""`shrink`: a copy of a model without the channels that were pruned."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparsefn.base.trees import Tree
from sparsefn.base.validation import format_names
from sparsefn.formats.compressed import Compressed, dense
from sparsefn.models import huggingface
from sparsefn.models import state as model_state
from sparsefn.models.sites import activation_hooks
from sparsefn.pruning.channels import Channels, Coupled
from sparsefn.shrinking.cutting import cut_channels, runnable
from sparsefn.shrinking.stock import make_stock
from sparsefn.shrinking.trials import Trial

M = TypeVar("M", bound=nn.Module)


def shrink(model: M, small: Tree, groups: Channels) -> M:
    """Returns a copy of `model` without the channels that were pruned.

    The copy computes what `model` computes with the leaves of `small`, which is checked on the example
    that `sf.channels` was given. Sizes such as `in_features` and `num_heads` are updated, and so is a
    transformers config. A channel is removed if every weight that reads it is pruned.

    There is one exception. If a transformers config can describe the copy, it is the model that the
    config builds, and a LayerNorm of that takes its mean over the remaining channels alone.

    Args:
        model: the module that supplies the code. It is not changed.
        small: what `sf.finalize` returned, or pruned parameters. Quantized weights become floats.
            After training a model with BatchNorm, it must hold the trained buffers.
        groups: what `sf.channels` returned for this model.

    Returns:
        A new module of the same class, with smaller tensors.

    Raises:
        ValueError: if no whole channel is pruned, if `small` compresses activations, or if the copy
            computes something else.

    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    >>> groups = sf.channels(model, torch.randn(1, 4))
    >>> tx = sf.prune(groups, 0.5)
    >>> sf.shrink(model, sf.finalize(tx, *sf.oneshot(tx, sf.params(model))), groups)[0]
    Linear(in_features=4, out_features=4, bias=True)
    """
    if not isinstance(groups, Channels):
        raise TypeError(f"groups must come from sf.channels(model, example), not {groups!r}")
    given = model_state.by_own_name(model, small)
    if rounded := activation_hooks(given):
        raise ValueError(
            f"a plain module cannot hold the activations of {format_names(rounded)}. Shrink first, and "
            "then quantize the smaller model."
        )
    leaves = dict(model.named_buffers()) | {name: _as_tensor(x) for name, x in given.items()}
    cuts = [cut for group in groups.groups.values() for cut in group.cuts]
    if unfit := [c.leaf for c in cuts if c.leaf not in leaves or leaves[c.leaf].shape != c.shape]:
        raise ValueError(f"the groups do not fit {format_names(unfit)}. Take them from this model.")
    in_use = {n: runnable(model, g, _units_in_use(g, given)) for n, g in groups.groups.items()}
    if not (kept := {name: flags for name, flags in in_use.items() if not flags.all()}):
        raise ValueError("no whole channel is zero. Prune with the groups: sf.prune(groups, 0.5).")
    by_group = {groups.groups[name]: flags for name, flags in kept.items()}
    narrow = cut_channels(model, leaves, by_group)
    trial = Trial(model, leaves, groups.example, groups.groups, kept)
    if problem := trial.difference(narrow):
        blamed = list(trial.culprits(list(kept)) or kept)
        raise ValueError(
            f"the smaller model does not match the pruned one: {problem}. Its code depends on the "
            f"number of channels that come from {format_names(blamed)}. Leave those alone, with "
            f"sf.channels(model, example, exclude={blamed!r})."
        )
    if huggingface.is_pretrained_model(model):
        make_stock(model, narrow, by_group, groups.example)
    return narrow


def _as_tensor(leaf: Tensor | Compressed) -> Tensor:
    """Like `dense`, without the copy of a leaf that is only pruned."""
    if isinstance(leaf, Tensor):
        return leaf.detach()
    return leaf.dense() if leaf.format else leaf.values


def _units_in_use(group: Coupled, leaves: dict[str, Any]) -> Tensor:
    counts = torch.zeros(group.number + 1)
    for cut in group.cuts:
        if cut.role == "reads" or (group.normed and cut.role != "buffer"):
            leaf = leaves[cut.leaf]
            kept = dense(leaf) != 0 if isinstance(leaf, Tensor) or leaf.mask is None else leaf.mask
            used = cut.rows(kept.view(torch.uint8)).amax(0).amax(1)
            counts.index_add_(0, cut.units + 1, used.cpu().float())
    return counts[1:] > 0
