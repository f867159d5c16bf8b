"""`shrink`: a copy of a model without the channels that were pruned."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparsefn.base.trees import Leaves, Tree
from sparsefn.base.validation import describe_mismatch, format_names
from sparsefn.formats.compressed import Compressed, dense
from sparsefn.models import runner
from sparsefn.models import state as model_state
from sparsefn.models.batches import call_of
from sparsefn.models.isolation import run_in_eval_mode
from sparsefn.models.outputs import output_tensors
from sparsefn.models.sites import activation_hooks
from sparsefn.pruning.channels import Channels, Coupled
from sparsefn.shrinking.resize import resize

M = TypeVar("M", bound=nn.Module)


def shrink(model: M, small: Tree, groups: Channels) -> M:
    """Returns a copy of `model` without the channels that were pruned.

    The copy computes what `model` computes with the leaves of `small`, which is checked on the example
    that `sf.channels` was given. Sizes such as `in_features` and `num_heads` are updated, and so is a
    transformers config. A channel is removed if every weight that reads it is pruned.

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
    kept = {group: _units_in_use(group, given) for group in groups.groups.values()}
    if all(flags.all() for flags in kept.values()):
        raise ValueError("no whole channel is zero. Prune with the groups: sf.prune(groups, 0.5).")
    narrow = cut_channels(model, leaves, {g: flags for g, flags in kept.items() if not flags.all()})
    if problem := describe_difference(model, leaves, narrow, groups.example):
        raise ValueError(
            f"the smaller model does not match the pruned one: {problem}. Its code depends on a "
            "number of channels. Leave that layer out, with sf.channels(..., exclude=...)."
        )
    return narrow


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
    narrow = model_state.copy_with(
        model, {n: x.clone() if x is leaves[n] else x for n, x in smaller.items()}
    )
    resize(model, narrow, kept)
    return narrow


def describe_difference(
    model: nn.Module, leaves: Leaves, narrow: nn.Module, example: Any
) -> str | None:
    """Describes how the output of `narrow` differs from that of `model` on `leaves`, or gives None."""

    def outputs(module: nn.Module, leaves: Leaves) -> Leaves:
        # Not by a Runner, whose own attention lacks the checks of sizes that torch's makes.
        args, kwargs = runner.copy_call(call_of(model, example))
        out, _ = run_in_eval_mode(module, lambda: runner.call(module, leaves, {}, *args, **kwargs))
        return output_tensors(out)

    expected = outputs(model, leaves)
    if all(x.numel() and x.isnan().all() for x in expected.values()):
        raise ValueError(
            "the model's output on the example is all NaN, so a smaller model cannot be checked "
            "against it. Give sf.channels a batch of real data."
        )
    try:
        found = outputs(narrow, {})
    except (RuntimeError, AssertionError, ValueError, IndexError) as error:
        return str(error).partition("\n")[0][:100]
    if describe_mismatch(found, expected):
        return "its output has another shape"
    has_floats = any(wanted.is_floating_point() for wanted in expected.values())
    for name, wanted in expected.items():
        if wanted.is_floating_point():
            ours, theirs = (x.double().nan_to_num(0, 0, 0) for x in (found[name], wanted))
            rough = wanted.itemsize < 4 or wanted.is_cuda  # where convolutions default to TF32
            differs = (ours - theirs).norm() > (0.05 if rough else 1e-3) * theirs.norm() + 1e-6
        else:  # such as predicted classes, of which rounding may flip a few
            differs = (found[name] != wanted).sum() > 0.05 * wanted.numel()
        # Scores with ties may order their indices differently, so those count only on their own.
        if differs and (wanted.is_floating_point() or not has_floats):
            return "its output differs"
    return None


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
    alive = counts[1:] > 0
    alive[0] |= ~alive.any()  # torch has no layer of width zero
    return alive


def _index_select(leaf: Tensor, axis: int, index: Tensor) -> Tensor:
    if axis != 1 or leaf.ndim < 3:
        return leaf.index_select(axis, index)
    # torch is slow to gather short runs, and fast along the last axis of a matrix.
    run = leaf[0, 0].numel()
    columns = (index[:, None] * run + torch.arange(run, device=index.device)).flatten()
    return leaf.flatten(1).index_select(1, columns).view(len(leaf), -1, *leaf.shape[2:])
